"""The reduction operator: which passes it takes on a device, and what it fuses with."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from anygpu._compiler import fused_io, terms
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.terms import Input, Output, Term
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import DType
from anygpu._core.layout import Shape, merge_axes
from anygpu._core.operator import apply
from anygpu._integers import ceil_div
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.map.fusion import Fusable, inline_operand
from anygpu._ops.reduce.reduction_kernels import Fold, FoldKind, Pass, reduce_columns, reduce_rows
from anygpu._ops.sizing import simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage

_MOST_TURNS = 1024  # for one invocation: keeps sums accurate, and loops within any driver's limit
_NARROWEST_COLUMNS = 16
_ROWS_STREAMED_ON_CPU = 16  # as many as its prefetchers follow at once


class _Source(NamedTuple):
    """A term with its axes in three groups, in the order of a pass: outer, length, inner."""

    term: Term
    shape: Shape
    outer: int
    length: int
    inner: int
    columns: int  # of the last axes, which every input steps through evenly


def _even_run(term: Term, shape: Shape, axes: list[int]) -> int:
    strides = [leaf.array._layout.permuted(axes).strides for leaf in terms.inputs(term)]
    extents, _ = merge_axes(tuple(shape[axis] for axis in axes), strides)
    return extents[-1] if extents else 1


def _arrange(term: Term, shape: Shape, axes: tuple[int, ...], in_order: bool) -> _Source:
    """Put last whichever axes are closest together in the largest input."""
    arrays = [leaf.array for leaf in terms.inputs(term)]
    largest = max(arrays, key=lambda array: array._binding().size, default=None)
    steps = (
        [abs(s) or math.inf for s in largest._layout.strides]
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
    inner = _even_run(term, shape, kept)
    if inner >= _NARROWEST_COLUMNS and last_kept < last_reduced:
        cut = fused_io.row_axes(tuple(shape[axis] for axis in kept), results // inner)
        order, columns = kept[:cut] + reduced + kept[cut:], inner
    else:
        order, inner, columns = kept + reduced, 1, _even_run(term, shape, reduced)
    permuted = terms.viewed(term, lambda layout: layout.permuted(order))
    return _Source(
        permuted, tuple(shape[axis] for axis in order), results // inner, length, inner, columns
    )


class _Split(NamedTuple):
    team: int  # invocations that share a part
    width: int  # values in a run
    span: int  # steps in a part: runs along a row, or rows down a column
    parts: int


def _split(source: _Source, device: Device) -> _Split:
    lanes = simd_lanes(device)
    width = 1 if lanes or source.columns % fused_io.WIDEST else fused_io.WIDEST
    filling = device.capabilities.compute_units * (4 * lanes or 2048)  # invocations
    fewest, most = (256 if lanes else 4), _MOST_TURNS
    if source.inner > 1:
        steps, team, teams = source.length, 1, source.outer * source.inner // width
        fewest, most = (_ROWS_STREAMED_ON_CPU,) * 2 if lanes else (8, most)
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
        # Rounded up, since a few parts too many would run alone after all the others.
        turns = min(most, max(fewest, ceil_div(turns, max(1, filling // (teams * team)))))
    return _Split(team, width, turns * team, ceil_div(steps, turns * team))


def _workgroup(device: Device) -> int:
    return simd_lanes(device) or min(256, device.target.max_workgroup)


def _command(job: Pass, source: _Source, split: _Split, device: Device) -> Command:
    slots, at_once = source.outer * split.parts, 4 if split.width == 1 else 2
    work = math.prod(source.shape) * (8 + len(job.source.formula.steps))
    if source.inner > 1:
        threads = (source.inner // split.width, slots)
        return reduce_columns(job, split.width, at_once, threads=threads, work=work)
    segment = None if source.columns == source.length else source.columns // split.width
    workgroup = _workgroup(device)
    groups = -(-slots * split.team // workgroup)
    return reduce_rows(
        job,
        segment,
        split.team,
        split.width,
        at_once,
        groups=groups,
        workgroup=workgroup,
        work=work,
    )


@dataclass(eq=False)
class Reduction(Fusable):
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

    def commands(self) -> Iterable[Command]:
        device = self.output.array.device
        with _probe.verified(device, "extremes" if self.fold.is_extreme else "totals"):
            return self._passes(device)

    def _passes(self, device: Device) -> list[Command]:
        dtype = np.dtype(self.fold.element.dtype)
        term = terms.converted(self.term, dtype)
        source = _arrange(term, self.shape, self.axes, in_order=self.fold.locates)
        commands, earlier_positions = [], None
        while True:
            split = _split(source, device)
            shape = (source.outer, split.parts, source.inner)
            partial = allocate(shape, dtype, device) if split.parts > 1 else None
            locates = partial is not None and self.fold.locates
            positions = allocate(shape, dtypes.int32, device) if locates else None
            rows = fused_io.row_axes(source.shape, math.prod(source.shape) // source.columns)
            assert rows is not None
            job = Pass(
                self.fold,
                fused_io.reader(source.term, source.shape, rows),
                self.writer() if partial is None else fused_io.writer(Output.plain(partial), 3),
                source.outer,
                source.length,
                source.inner,
                split.parts,
                split.span,
                self.columns if partial is None and self.columns > 1 else None,
                self.divisor if partial is None else None,
                fused_io.as_buffer(earlier_positions),
                fused_io.as_buffer(positions),
            )
            commands.append(_command(job, source, split, device))
            if partial is None:
                return commands
            columns = source.inner if source.inner > 1 else split.parts
            source, earlier_positions = _Source(Input(partial), shape, *shape, columns), positions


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
