"""The one operator behind all draws. An element depends only on its stream and its flat index."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Reader, Writer, as_buffer
from anygpu._compiler.splitting import bisected, widest_axis
from anygpu._compiler.terms import Output, Term
from anygpu._core.array import Array, allocate, scalar_if_lone
from anygpu._core.dtypes import ELEMENT, DType, float64
from anygpu._core.layout import Shape, merge_axes
from anygpu._core.operator import apply
from anygpu._integers import ceil_div
from anygpu._ops.launch_cache import cached_call
from anygpu._ops.map.creation import as_term
from anygpu._ops.map.fusion import Fusable
from anygpu._runtime.launcher import Command, Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    global_id,
    group_id,
    i32,
    local_id,
    struct,
    u32,
    workgroup_size,
)
from anygpu.random._counter import Counter, Ticket, advanced
from anygpu.random._philox import WORDS, Bits, Stream

_TURNS_ON_CPU = 64  # keeps the cost of starting a workgroup small
_TURNS_ON_GPU = 8  # shares the wait for the counter, and the key schedule
_BUSY_GPU = 1 << 18  # invocations
_WORTH_A_TAIL = 1 << 14  # elements, from which the last few get a launch of their own


class Sampler(NamedTuple):
    """`function(bits, *parameters)` gives one element. With a table, that comes first."""

    function: Callable[..., Any]
    loops: bool = False  # one that does is not worth repeating for neighbouring elements


@struct
class _Source:
    function: Const[Callable[..., Any]]
    words: Const[int]
    element: Const[Any]
    key: tuple[u32, ...]
    before: Buffer[u32]
    offset: u32
    table: Buffer[Any] | None
    parameters: tuple[Reader, ...]

    def stream(self) -> Stream:
        return Stream(self.key, advanced(self.before, self.offset))

    def values(self, stream: Stream, index: int, row: int, column: int, count: int) -> Vector[Any]:
        sharers = WORDS // self.words
        shared = stream.block(index // sharers, 0)
        table = [] if self.table is None else [self.table]
        loaded = [parameter.load(row, column, count) for parameter in self.parameters]
        values = []
        for i in range(count):
            slot = i if count == sharers else (index + i) % sharers
            bits = Bits(stream, index + i, self.words, shared, slot)
            values.append(self.element(self.function(bits, *table, *(run[i] for run in loaded))))
        return Vector(values)


@Kernel
def _draw(
    out: Writer,
    sources: tuple[_Source, ...],
    first: i32,
    rows: i32,
    columns: i32,
    start: i32,
    runs: i32,
    turns: i32,
    width: Const[int],
) -> None:
    row, step = global_id(1), workgroup_size(0)
    if row < rows:
        streams = [(source, source.stream()) for source in sources]
        base = group_id(0) * turns * step
        for run in range(base, base + min(runs - base, turns * step), step):
            if run + local_id(0) < runs:
                column = (start + run + local_id(0)) * width
                index = u32(first + row * columns + column)
                results = [s.values(stream, index, row, column, width) for s, stream in streams]
                out.store(row, column, *results)


class Drawn(NamedTuple):
    """One distribution's part in an operator. Its parameters have `shape`."""

    sampler: Sampler
    words: int
    dtype: DType
    ticket: Ticket
    table: Array | None
    parameters: tuple[Term, ...]
    shape: Shape

    @property
    def width(self) -> int:
        return 1 if self.sampler.loops else WORDS // self.words

    def arrays(self) -> list[Array]:
        return [leaf.array for term in self.parameters for leaf in terms.inputs(term)]

    def storages(self) -> list[Storage]:
        own = [self.ticket.before] + ([] if self.table is None else [self.table])
        return [array._storage for array in own + self.arrays()]

    def indexed(self, key: tuple[slice, ...], shape: Shape) -> Drawn:
        parameters = tuple(terms.indexed(term, key) for term in self.parameters)
        return self._replace(parameters=parameters, shape=shape)

    def source(self, split: int) -> _Source:
        key, before, offset = self.ticket
        readers = tuple(fused_io.reader(term, self.shape, split) for term in self.parameters)
        what = self.sampler.function, self.words, ELEMENT[self.dtype]
        return _Source(*what, key, as_buffer(before), offset, as_buffer(self.table), readers)


@dataclass(eq=False)
class Draw(Fusable):
    """Under `jit`, draws that meet in one expression share a launch with it."""

    parts: tuple[Drawn, ...]
    first: int = 0  # the flat index of the output's first element
    is_random = True

    @property
    def rows(self) -> int:
        return 1

    def operands(self) -> list[Storage]:
        return [storage for part in self.parts for storage in part.storages()]

    def joined(self, other: Fusable) -> Self | None:
        return replace(self, parts=self.parts + other.parts) if isinstance(other, Draw) else None

    def _arrays(self) -> list[Array] | None:
        """All that it indexes, if they have one shape: `jit` may have reshaped the output."""
        output = self.output
        arrays = [output.array, *(leaf.array for leaf in terms.inputs(output.term))]
        arrays += [array for part in self.parts for array in part.arrays()]
        alike = output.rows is None and all(array.shape == output.shape for array in arrays)
        return arrays if alike else None

    def _halves(self) -> Iterator[Draw]:
        first, output = self.first, self.output
        axis = next(axis for axis, extent in enumerate(output.shape) if extent > 1)
        for key in bisected(output.shape, axis):
            half = Output(output.array[key], terms.indexed(output.term, key))
            parts = tuple(part.indexed(key, half.shape) for part in self.parts)
            yield replace(self, output=half, parts=parts, first=first)
            first += half.array.size

    def commands(self) -> Iterable[Command]:
        shape, arrays = self.output.shape, self._arrays()
        if arrays and widest_axis(arrays) is not None:
            return [command for half in self._halves() for command in half.commands()]
        size, split = math.prod(shape), 0
        if arrays:
            extents, _ = merge_axes(shape, [array._layout.strides for array in arrays])
            split = fused_io.row_axes(shape, math.prod(extents[:-1])) or 0
        columns = math.prod(shape[split:])
        width = math.gcd(self.first, *(part.width for part in self.parts))
        if columns % width == 0:
            return [self._command(split, 0, columns // width, width)]
        if size < _WORTH_A_TAIL:
            return [self._command(split, 0, columns, 1)]
        runs, rest = divmod(size, width)
        tail = [self._command(0, size - rest, rest, 1)] if rest else []
        return [self._command(0, 0, runs, width), *tail]

    def _command(self, split: int, start: int, runs: int, width: int) -> Command:
        shape, device = self.output.shape, self.output.array.device
        rows, columns = math.prod(shape[:split]), math.prod(shape[split:])
        if device.capabilities.simd_registers:
            turns = min(_TURNS_ON_CPU, runs // 256)
        else:
            turns = min(_TURNS_ON_GPU, runs // 256, rows * runs // _BUSY_GPU)
        turns = max(turns, 1)
        sources = tuple(part.source(split) for part in self.parts)
        cost = sum(1000 if part.sampler.loops else 200 for part in self.parts)
        grid = self.first, rows, columns, start, runs, turns, width
        writer, threads = fused_io.writer(self.output, split), (ceil_div(runs, turns), rows)
        return _draw(writer, sources, *grid, threads=threads, work=rows * runs * cost)


def _new_draw(
    counter: Counter,
    sampler: Sampler,
    shape: Shape,
    dtype: DType,
    parameters: Sequence[tuple[Any, DType]],
    table: Array | None,
) -> Array:
    given = tuple(as_term(value, shape, seen, counter.device) for value, seen in parameters)
    result = allocate(shape, dtype, counter.device)
    words = 2 if dtype == float64 else 1
    part = Drawn(sampler, words, dtype, counter.ticket(), table, given, shape)
    if result.size:
        apply(Draw(Output.plain(result), (part,)))
    return result


def draw(
    counter: Counter,
    sampler: Sampler,
    shape: Shape,
    dtype: DType,
    parameters: Sequence[tuple[Any, DType]] = (),
    table: Array | None = None,
) -> Array:
    """Each parameter, a number or an array, comes with the dtype that the sampler sees."""
    arrays, known = [counter.count, table], [sampler, counter.key, shape, dtype]
    for value, seen in parameters:
        is_number = isinstance(value, int | float)
        known += [value if is_number else None, seen]
        arrays.append(None if is_number else value)
    call = counter, sampler, shape, dtype, parameters, table
    return scalar_if_lone(cached_call(tuple(known), arrays, _new_draw, *call))
