"""The one operator behind all elementwise work, copies and row writes, and how several merge."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Writer
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.splitting import bisected, widest_axis
from anygpu._compiler.terms import Input, Output, Result, Term
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.layout import Layout, Shape, merge_axes
from anygpu._core.operator import Operator, apply
from anygpu._integers import ceil_div
from anygpu._ops.map.transposing import tiled_command
from anygpu._ops.sizing import simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel, device_of
from anygpu._runtime.storage import Storage
from anygpu.lang import Const, global_id, group_id, i32, local_id, workgroup_size
from anygpu.lang._target import MAX_BUFFERS

_LONGEST_TERM = 96
_FEW_ELEMENTS = 256  # for so few, compiling a kernel that fits their layout never pays
_TURNS_ON_CPU = 128  # keeps the cost of starting a workgroup small


@Kernel
def _elementwise(out: Writer, rows: i32, runs: i32, width: Const[int], turns: Const[int]) -> None:
    row = global_id(1)
    if row < rows:
        first = group_id(0) * turns * workgroup_size(0)
        if turns == 1:
            if first + local_id(0) < runs:
                out.store_run(row, (first + local_id(0)) * width, width, (), ())
        else:
            lanes = workgroup_size(0)
            count = min(runs - first, turns * lanes)
            end = first + count // lanes * lanes
            for start in range(first, end, lanes):  # whole turns need no mask
                out.store_run(row, (start + local_id(0)) * width, width, (), ())
            if local_id(0) < count % lanes:
                out.store_run(row, (end + local_id(0)) * width, width, (), ())


@dataclass(eq=False)
class Elementwise(Operator):
    output: Output

    def reads(self) -> Iterable[Storage]:
        return self.output.reads()

    def writes(self) -> Iterable[Storage]:
        return [self.output.array._storage]

    def commands(self) -> Iterable[Command]:
        return [_command(part) for part in _bindable(self.output) if 0 not in part.shape]

    @staticmethod
    def starts_with_numbers(command: Command) -> bool:
        """Whether the term's numbers are the first words of one of its commands."""
        return command.program.name == _elementwise.function.name


def strided_arrays(output: Output) -> list[Array]:
    """Its inputs, and its destination unless that is reached through row indices."""
    own = [output.array] if output.rows is None else []
    return own + [leaf.array for leaf in terms.inputs(output.term)]


def _bindable(output: Output) -> Iterator[Output]:
    """Halve the work until each array fits in a binding."""
    axis = widest_axis(strided_arrays(output)) if output.rows is None else None
    if axis is None:
        yield output
        return
    for key in bisected(output.shape, axis):
        yield from _bindable(Output(output.array[key], terms.indexed(output.term, key)))


def _tiled(output: Output) -> Command | None:
    """Tiles hold no complex numbers, but a plain copy can move one as a long integer."""
    array, term = output.array, output.term
    if array.dtype == dtypes.complex64 and isinstance(term, Input) and array.device.target.int64:
        array, source = (Array(x._storage, dtypes.uint64, x._layout) for x in (array, term.array))
        output = replace(output, array=array, term=replace(term, array=source))
    return None if dtypes.is_complex(array.dtype) else tiled_command(output)


def _command(output: Output) -> Command:
    if (tiled := _tiled(output)) is not None:
        return tiled
    shape, device = output.shape, output.array.device
    count = math.prod(shape)
    few = count <= _FEW_ELEMENTS and output.rows is None and not terms.has_swaps(output.term)
    if few and (general := fused_io.general_writer(output)) is not None:
        return _elementwise(general, count, 1, 1, 1, threads=(1, count), workgroup=(1, 32))
    split = 1
    if output.rows is None:
        extents, _ = merge_axes(shape, [array._layout.strides for array in strided_arrays(output)])
        split = fused_io.row_axes(shape, math.prod(extents[:-1])) or 0
    rows, columns = math.prod(shape[:split]), math.prod(shape[split:])
    writer = fused_io.writer(output, split)
    work = rows * columns * (8 + len(writer.formula.steps))
    lanes = simd_lanes(device)
    if lanes and columns >= lanes // 2:
        groups = (ceil_div(columns, lanes * _TURNS_ON_CPU), rows)
        return _elementwise(
            writer, rows, columns, 1, _TURNS_ON_CPU, groups=groups, workgroup=lanes, work=work
        )
    width = 1 if lanes else math.gcd(columns, writer.formula.width)
    runs = columns // width
    return _elementwise(writer, rows, runs, width, 1, threads=(runs, rows), work=work)


def _overlaps(leaf: Input, output: Output) -> bool:
    """Whether one invocation could overwrite what another has yet to read."""
    source, target = leaf.array._binding(), output.array._binding()
    if source.storage is not target.storage:
        return False
    in_place = leaf.array._identity() == output.array._identity() and output.rows is None
    apart = max(source.offset, target.offset) >= min(
        source.offset + source.size, target.offset + target.size
    )
    return not apart and not (in_place and not leaf.swapped)


def write(name: str, output: Output) -> None:
    """Run an expression, as if its inputs had been copied first."""
    array = output.array
    device_of(name, [array._storage, *output.reads()])
    if array._layout.repeats:
        raise ValueError(f"{name}: a broadcast view is read-only")
    if any(_overlaps(leaf, output) for leaf in terms.inputs(output.term)):
        output = replace(
            output, term=Input(evaluate(name, output.term, output.shape, array.device))
        )
    apply(Elementwise(replace(output, term=terms.converted(output.term, array.dtype))))


def evaluate(name: str, term: Term, shape: Shape, device: Device) -> Array:
    result = allocate(shape, terms.dtype_of(term), device)
    output = Output(result, term)
    device_of(name, [result._storage, *output.reads()])
    apply(Elementwise(output))
    return result


def _seen_as(made: Output, view: Array) -> Term | None:
    """The term that filled a storage, as it appears through some view of that storage."""
    layout = view._layout
    if not made.fills_storage or view.dtype != made.array.dtype:
        return None
    if view.size == made.array.size and layout.is_dense:
        return terms.reshaped(made.term, layout.shape)
    # A transposed view: reshape to the order in memory, then permute back.
    order = sorted(range(view.ndim), key=lambda axis: -layout.strides[axis])
    in_memory = layout.permuted(order)
    if view.size != made.array.size or not in_memory.is_dense or terms.has_swaps(made.term):
        return None
    back = [order.index(axis) for axis in range(view.ndim)]

    def change(own: Layout) -> Layout | None:
        flat = own.reshaped(in_memory.shape)
        return None if flat is None else flat.permuted(back)

    return terms.relaid(made.term, change)


def inline_producer(graph: Graph, reader: Operator, term: Term, spare: int) -> Term | None:
    """`term` with one of its inputs computed in place, using at most `spare` more buffers."""
    leaves = list(terms.inputs(term))
    for storage in dict.fromkeys(leaf.array._storage for leaf in leaves):
        producer = graph.producer(storage, reader)
        if not isinstance(producer, Elementwise):
            continue
        made = producer.output
        # Several readers would each repeat the work, which pays only if it reads no more.
        parts = terms.nodes(made.term)
        if len(graph.readers(storage)) > 1 and (
            len(parts) > 3
            or terms.buffer_count(made.term) > 1
            or _narrows(made)
            or (isinstance(reader, Elementwise) and _belongs_in_epilogue(graph, producer))
        ):
            continue

        def change(
            leaf: Input | Result, storage: Storage = storage, made: Output = made
        ) -> Term | None:
            if isinstance(leaf, Result) or leaf.array._storage is not storage:
                return leaf
            return None if leaf.swapped else _seen_as(made, leaf.array)

        fused = terms.substituted(term, change)
        if (
            fused is not None
            and terms.buffer_count(fused) - terms.buffer_count(term) <= spare
            and len(terms.nodes(fused)) <= _LONGEST_TERM
        ):
            return fused
    return None


def _belongs_in_epilogue(graph: Graph, operator: Elementwise) -> bool:
    """Its result is stored anyway, and a second reader of its input would undo that fusion."""
    readers = graph.readers(operator.output.array._storage)
    sources = (graph.sole_producer(storage, operator) for storage in operator.reads())
    return not all(isinstance(reader, Elementwise) for reader in readers) and any(
        source is not None and not isinstance(source, Elementwise) for source in sources
    )


def _narrows(output: Output) -> bool:
    sizes = [leaf.array.dtype.itemsize for leaf in terms.inputs(output.term)]
    return max(sizes, default=0) > output.array.dtype.itemsize


@rule(Elementwise, Stage.INLINE)
def _merge_elementwise(graph: Graph, operator: Elementwise) -> bool:
    output = operator.output
    term = inline_producer(graph, operator, output.term, MAX_BUFFERS - output.buffer_count())
    if term is None or any(_overlaps(leaf, output) for leaf in terms.inputs(term)):
        return False
    graph.replace(operator, Elementwise(replace(output, term=term)))
    return True
