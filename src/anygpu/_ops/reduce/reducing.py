"""The reduction operator: which passes it takes on a device, and what it fuses with."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygpu._autodiff.adjoints import spread
from anygpu._autodiff.elementwise import needed, restored
from anygpu._autodiff.tape import Context, Differentiable, Gradients
from anygpu._compiler import fused_io, terms
from anygpu._compiler.formula import Lowering
from anygpu._compiler.inlining import follows_large_kernel, overlaps
from anygpu._compiler.nodes import Fused, Map, Nest, Sweep
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.strided import as_buffer
from anygpu._compiler.terms import Call, Folded, Input, Number, Output, Result, Term
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import DType
from anygpu._core.layout import Layout, Shape, merge_axes
from anygpu._core.operator import Operator, apply
from anygpu._integers import ceil_div
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.elementwise import Elementwise, evaluate, term_gradients
from anygpu._ops.map.fusion import Fusable, inline_operand
from anygpu._ops.reduce.reduction_kernels import (
    Ending,
    Fold,
    FoldKind,
    Pass,
    reduce_columns,
    reduce_rows,
)
from anygpu._ops.reduce.staged import fits_one_team, staged_rows
from anygpu._ops.sizing import power_of_two, simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage
from anygpu.lang._target import MAX_BUFFERS

_MOST_TURNS = 1024  # for one invocation: keeps sums accurate, and loops within any driver's limit
_MOST_UNROLLED = 8
_MOST_SIBLINGS = 4
_WIDEST_TEAM = 128  # down a column
_LONG_FORMULA = 48  # steps that keep enough loads in flight without unrolling
_NARROWEST_COLUMNS = 16
_ROWS_STREAMED_ON_CPU = 16  # as many as its prefetchers follow at once


class _Source(NamedTuple):
    """Terms with their axes in the order of a pass: outer, length, inner."""

    shape: Shape
    sweep: Sweep
    roots: Sequence[Term]
    stores: Sequence[Output] = ()

    def columns(self) -> int:
        """The extent of the last axes, which every array steps through evenly."""
        outer, _, inner = self.sweep
        if inner > 1:
            return inner
        layouts = terms.layouts(*self.roots, *(store.term for store in self.stores))
        layouts += [store.array._layout for store in self.stores]
        first = fused_io.row_axes(self.shape, outer) or 0
        return _even_run(layouts, self.shape, range(first, len(self.shape)))


def _even_run(layouts: list[Layout], shape: Shape, axes: Sequence[int]) -> int:
    strides = [layout.permuted(axes).strides for layout in layouts]
    extents, _ = merge_axes(tuple(shape[axis] for axis in axes), strides)
    return extents[-1] if extents else 1


def _arrange(term: Term, shape: Shape, axes: tuple[int, ...], in_order: bool) -> _Source:
    """Put last whichever axes are closest together in the largest input."""
    largest = max(
        terms.inputs(term), key=lambda leaf: terms.reach(leaf)._binding().size, default=None
    )
    steps = (
        [abs(s) or math.inf for s in largest.array._layout.strides]
        if largest is not None
        else [0] * len(shape)
    )
    reduced = list(axes) if in_order else sorted(axes, key=lambda axis: -steps[axis])
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    length, results = (math.prod(shape[axis] for axis in group) for group in (reduced, kept))
    last_kept, last_reduced = (
        next((steps[axis] for axis in reversed(group) if shape[axis] > 1), math.inf)
        for group in (kept, reduced)
    )
    inner = _even_run(terms.layouts(term), shape, kept)
    if inner >= _NARROWEST_COLUMNS and last_kept < last_reduced:
        cut = fused_io.row_axes(tuple(shape[axis] for axis in kept), results // inner)
        order = kept[:cut] + reduced + kept[cut:]
    else:
        order, inner = kept + reduced, 1
    permuted = terms.viewed(term, lambda layout: layout.permuted(order))
    sweep = Sweep(results // inner, length, inner)
    return _Source(tuple(shape[axis] for axis in order), sweep, [permuted])


class _Splits(NamedTuple):
    team: int  # invocations that share a split
    width: int  # values in a run
    span: int  # steps in a split: runs along a row, or rows down a column
    number: int


def _split(source: Sweep, columns: int, device: Device) -> _Splits:
    lanes = simd_lanes(device)
    width = 1 if lanes or columns % fused_io.WIDEST else fused_io.WIDEST
    filling = device.capabilities.compute_units * (4 * lanes or 2048)  # invocations
    fewest, most = (256 if lanes else 4), _MOST_TURNS
    if source.inner > 1:
        steps, team, teams = source.length, 1, source.outer * source.inner // width
        fewest, most = (_ROWS_STREAMED_ON_CPU,) * 2 if lanes else (8, most)
        # Neighbours on different rows load less well, which pays for so little by saving a pass.
        if not lanes and 1 < steps / (4 * fewest) <= _WIDEST_TEAM and steps * teams <= 4 * filling:
            team = min(power_of_two(ceil_div(steps, fewest)), _WIDEST_TEAM)
    else:
        steps, teams = source.length // width, source.outer
        if lanes:
            team = lanes if steps >= lanes // 2 else 1
        elif steps <= 32 or (steps <= 512 and 32 * teams >= filling):
            few = steps <= 32 or (steps <= 64 and 8 * teams >= filling)
            team = 1 if steps <= 4 else 8 if few else 32
        else:
            team = 32 if steps <= 128 else _workgroup(device)
    turns = ceil_div(steps, team)
    if turns > 4 * fewest:  # or else another launch would cost more than it saves
        # Rounded up, since a few splits too many would run alone after all the others.
        turns = min(most, max(fewest, ceil_div(turns, max(1, filling // (teams * team)))))
    return _Splits(team, width, turns * team, ceil_div(steps, turns * team))


def _workgroup(device: Device) -> int:
    return simd_lanes(device) or min(256, device.target.max_workgroup)


def _command(job: Pass, columns: int, splits: _Splits, device: Device) -> Command:
    (team, width, _, count), steps = splits, len(job.source.steps)
    is_long = steps > _LONG_FORMULA or job.source.is_emulated(device.target)
    slots, at_once = job.outer * count, 1 if is_long else 4 if width == 1 else 2
    work = job.outer * job.length * job.inner * (8 + steps)
    if job.inner > 1:
        threads, shape = (job.inner // width * team, slots), _WIDEST_TEAM if team > 1 else None
        return reduce_columns(
            job, team, width, at_once, threads=threads, workgroup=shape, work=work
        )
    segment = None if columns == job.length else columns // width
    workgroup = _workgroup(device)
    grid: dict[str, Any] = {"groups": ceil_div(slots * team, workgroup), "workgroup": workgroup}
    return reduce_rows(job, segment, team, width, at_once, work=work, **grid)


def _passes(source: _Source, reductions: Sequence[Reduction]) -> Iterator[Command]:
    device = reductions[0].output.array.device
    earlier_positions: list[Array | None] = [None] * len(reductions)
    while True:
        columns = source.columns()
        splits = _split(source.sweep, columns, device)
        sweep = source.sweep._replace(length=splits.number)
        shape, endings, partials = tuple(sweep), [], []
        for at, reduction in enumerate(reductions):
            fold, earlier = reduction.fold, as_buffer(earlier_positions[at])
            if splits.number == 1:
                across = reduction.columns if reduction.columns > 1 else None
                ending = Ending(fold, reduction.writer(), across, reduction.divisor, earlier, None)
            else:
                partials.append(allocate(shape, fold.dtype, device))
                positions = allocate(shape, dtypes.int32, device) if fold.locates else None
                out = fused_io.writer(Output.plain(partials[-1]), 3)
                ending = Ending(fold, out, None, None, earlier, as_buffer(positions))
                earlier_positions[at] = positions
            endings.append(ending)
        rows = fused_io.row_axes(source.shape, math.prod(source.shape) // columns)
        assert rows is not None
        formula, _ = Lowering(source.shape, source.roots, source.stores).formula(rows)
        job = Pass(formula, tuple(endings), *source.sweep, splits.number, splits.span)
        yield _command(job, columns, splits, device)
        if not partials:
            return
        source = _Source(shape, sweep, [Input(partial) for partial in partials])


def _verified(
    device: Device, folds: Iterable[Fold], commands: Callable[[], Iterable[Command]]
) -> list[Command]:
    with ExitStack() as probes:
        for kind in sorted({"extremes" if fold.is_extreme else "totals" for fold in folds}):
            probes.enter_context(_probe.verified(device, kind))
        return list(commands())


@dataclass(eq=False)
class Reduction(Fusable, Differentiable):
    """Folds `axes` of a term that is not empty. The other axes, in order, fill the output."""

    fold: Fold
    term: Term
    shape: Shape
    axes: tuple[int, ...]
    divisor: int | None = None
    columns: int = 1  # as the epilogue sees the output

    @property
    def rows(self) -> int:
        return math.prod(self.output.shape) // self.columns

    def operands(self) -> list[Storage]:
        return terms.storages(self.term)

    def reserved_buffers(self) -> int:
        return 3 * self.fold.locates

    def _source(self) -> _Source:
        term = terms.converted(self.term, self.fold.dtype)
        return _arrange(term, self.shape, self.axes, in_order=self.fold.locates)

    def commands(self) -> Iterable[Command]:
        device = self.output.array.device
        return _verified(device, [self.fold], lambda: _passes(self._source(), [self]))

    def expanded(self) -> Iterable[Operator]:
        """Sums of short vectors, such as forces, become a reduction for each coordinate. Those
        then fuse again with a tuple of state, and share the work that the coordinates have in
        common."""
        last, output = len(self.shape) - 1, self.output
        if (
            last - 1 not in self.axes
            or last in self.axes
            or self.fold.locates
            or not 1 < self.shape[last] <= _MOST_SIBLINGS
            or self.shape[last - 1] <= _MOST_UNROLLED
            or output.shape[-1:] != self.shape[last:]
            or not isinstance(output.term, Result)
            or self.columns > 1
        ):
            return [self]
        return [
            replace(
                self,
                output=Output(
                    output.array._view(output.array._layout.indexed((..., at))), output.term
                ),
                term=terms.indexed(self.term, (..., at)),
                shape=self.shape[:last],
            )
            for at in range(self.shape[last])
        ]

    def needs(self) -> Iterable[Array]:
        if self.fold.kind == "sum":
            return needed(self.term)
        return [leaf.array for leaf in terms.inputs(self.term)]

    def backward(self, gradient: Array, context: Context) -> Gradients:
        kept = tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))
        gradient = gradient.reshape(kept).astype(self.fold.dtype, copy=False)
        if self.divisor is not None:
            gradient = gradient / self.divisor
        if self.fold.kind != "sum":
            term = terms.converted(restored(self.term, context), self.fold.dtype)
            values = evaluate(context.name, term, self.shape, gradient.device)
            rule = _to_extremes if self.fold.is_extreme else _to_factors
            gradient = rule(self, values, gradient)
        return term_gradients(self.term, spread(gradient, self.shape), context)

    def loop_term(self) -> Term:
        return self.term

    def finished(self, folded: Term) -> Output | None:
        """Its output in the shape of the other axes, where `folded` is the fold's result."""
        shape = tuple(n for axis, n in enumerate(self.shape) if axis not in self.axes)
        term, layout = terms.reshaped(self.output.term, shape), self.output.array._layout
        if term is None or self.output.rows is not None or not (own := layout.reshaped(shape)):
            return None
        if self.divisor is not None:
            count = Number(float(self.divisor), self.fold.dtype)
            folded = Call(operator.truediv, (folded, count), self.fold.dtype)

        def change(node: Term) -> Term:
            return terms.converted(folded, node.dtype) if isinstance(node, Result) else node

        return Output(self.output.array._view(own), terms.changed(term, change))

    def nest(self) -> Nest | None:
        shape, sweep, (term,), _ = self._source()
        if self.options or sweep.length == 1:
            return None
        fits = sweep.inner == 1 and fits_one_team(self.output.array.device, sweep)
        finish = self.finished(Result(0, self.fold.result_dtype)) if fits else None
        return Nest(shape, term, sweep, self.fold, finish)

    def fused(self, group: Fused) -> Operator:
        return ReductionGroup(group)


def _to_extremes(reduction: Reduction, values: Array, gradient: Array) -> Array:
    """Values that tie share it evenly."""
    best = getattr(values, reduction.fold.kind)(reduction.axes, keepdims=True)
    chosen = (values == best) | (values != values)
    count = chosen.sum(reduction.axes, values.dtype, keepdims=True)
    return where(chosen, gradient / count, 0)


def _to_factors(reduction: Reduction, values: Array, gradient: Array) -> Array:
    """By the product of the factors before and after each, since dividing fails at zeros."""
    order = [axis for axis in range(values.ndim) if axis not in reduction.axes]
    moved = values.transpose(order := [*order, *reduction.axes])
    rows = moved.reshape(gradient.size, -1)
    before, after = rows._filled(1), rows._filled(1)
    before[:, 1:], after[:, :-1] = rows[:, :-1].cumprod(1), rows[:, :0:-1].cumprod(1)[:, ::-1]
    others = (before * after).reshape(moved.shape)
    return gradient * others.transpose([order.index(axis) for axis in range(values.ndim)])


@dataclass(eq=False)
class ReductionGroup(Operator):
    """Reductions over the same places, with the elementwise work before, between and after."""

    group: Fused

    def _outputs(self) -> list[Output]:
        return [*self.group.stores, *(reduction.output for reduction, _ in self.group.reductions)]

    def reads(self) -> Iterable[Storage]:
        roots = [term for _, term in self.group.reductions]
        leaves = terms.inputs(*roots, *(output.term for output in self._outputs()))
        return [leaf.array._storage for leaf in leaves]

    def writes(self) -> Iterable[Storage]:
        return [output.array._storage for output in self._outputs()]

    def commands(self) -> Iterable[Command]:
        shape, stores, sweep, pairs = self.group
        assert sweep is not None
        device = self._outputs()[0].array.device
        if not pairs:
            nodes = terms.nodes(*(store.term for store in stores))
            folds = [node.fold for node in nodes if isinstance(node, Folded)]
            return _verified(device, folds, lambda: [staged_rows(shape, sweep, stores)])
        reductions, roots = zip(*pairs, strict=True)
        source = _Source(shape, sweep, roots, stores)
        return _verified(device, [r.fold for r in reductions], lambda: _passes(source, reductions))


def fold_of(kind: FoldKind, dtype: DType, locates: bool = False) -> Fold:
    """Narrow values are folded in the 32 bits that they have once loaded."""
    return Fold(kind, dtypes.ELEMENT[dtypes.widened(dtype)], locates)


@fast_path("reduction to")
def _probe(device: Device, of: str) -> Array:
    x, extreme = drawn(device, 3, 1000), of == "extremes"
    result = allocate((3,), dtypes.int32 if extreme else dtypes.float32, device)
    fold = fold_of("max" if extreme else "sum", x.dtype, locates=extreme)
    apply(Reduction(Output.plain(result), fold, Input(x), x.shape, (1,)))
    return result


@rule(Reduction, Stage.LOAD)
def _compute_while_loading(graph: Graph, operator: Reduction) -> bool:
    term = inline_operand(graph, operator, operator.term)
    if term is not None:
        graph.replace(operator, replace(operator, term=term))
    return term is not None


@rule(Reduction, Stage.INLINE)
def _unroll(graph: Graph, reduction: Reduction) -> bool:
    """A sum over three coordinates is better as `a + b + c`, which fuses like any other term."""
    shape, axes, fold = reduction.shape, reduction.axes, reduction.fold
    if math.prod(shape[axis] for axis in axes) > _MOST_UNROLLED:
        return False
    sources = [graph.sole_producer(storage, reduction) for storage in reduction.operands()]
    if any(s and (not isinstance(s, Map) or follows_large_kernel(graph, s)) for s in sources):
        return False  # that kernel may take over the reduction
    term = terms.converted(reduction.term, fold.dtype)
    keys = itertools.product(
        *(range(n) if a in axes else [slice(None)] for a, n in enumerate(shape))
    )
    output = reduction.finished(
        Call(fold, tuple(terms.indexed(term, key) for key in keys), fold.result_dtype)
    )
    if output is None or output.buffer_count() > MAX_BUFFERS:
        return False
    if any(overlaps(leaf, output) for leaf in terms.inputs(output.term)):
        return False
    graph.replace(reduction, Elementwise(output))
    return True
