"""Softmax along any axis.

A line is the values along that axis. One that fits in a workgroup's registers is read once; a
longer one is read twice, and is cut into parts if there are too few lines to fill the device.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from anygpu._array import dtypes, hooks, terms
from anygpu._array.array import Array, allocate
from anygpu._array.elementwise import Fusable, halves, inline_operand, widest_axis
from anygpu._array.fast_paths import drawn, fast_path
from anygpu._array.hooks import Reader, Strided, Writer
from anygpu._array.layout import Shape, axis_index
from anygpu._array.shortcuts import with_shortcuts
from anygpu._array.terms import Call, Input, Number, Output, Term
from anygpu._array.views import moveaxis
from anygpu._graph.operator import apply
from anygpu._graph.rewrite import Graph, Stage, rule
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    exp,
    f32,
    fma,
    global_id,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    select,
    struct,
    u32,
    workgroup_max,
    workgroup_sum,
)
from anygpu.nn._attention.options import (
    Alibi,
    check_mask,
    check_options,
    check_positions,
    checked_device,
    in_periods,
    masked,
    repeated,
)
from anygpu.nn._attention.results import inverse
from anygpu.nn._checking import check_floats

_LOWEST = float(np.finfo(np.float32).min)  # finite, so that differences of maxima are never NaN
_MOST_HELD = 8  # loads in the registers of one invocation
_MOST_TURNS = 1024  # of an invocation; drivers cut long loops short
_FEW_COLUMNS = 16  # with fewer after the axis, invocations lie along the axis


class _Plan(NamedTuple):
    lanes: int  # invocations that share a line; 1 where the next one takes the next line
    width: int
    held: int  # loads in one turn
    once: bool  # whether one turn covers a part

    @property
    def turn(self) -> int:
        return self.lanes * self.width * self.held


@struct
class _Places:
    """Where lines stand, as (..., heads, queries) of attention's scores."""

    heads: i32
    queries: i32
    offset: i32
    causal: Const[bool]
    alibi: Alibi | None
    sinks: Strided | None

    def head_and_position(self, row: int) -> tuple[int, int]:
        rest, query = divmod(u32(row), u32(self.queries))
        return i32(rest % u32(self.heads)), self.offset + i32(query)

    def adjusted(self, values: Vector[float], row: int, first: int) -> Vector[float]:
        head, position = self.head_and_position(row)
        ahead = Vector(first + i - position for i in range(len(values)))
        if self.alibi is not None:
            values = fma(Vector(f32(abs(n)) for n in ahead), -self.alibi.slope(head), values)
        if self.causal:
            values = Vector(select(n > 0, -math.inf, v) for n, v in zip(ahead, values, strict=True))
        return values


@struct
class _Lines:
    """The input as (rows, length, columns). The grid is (columns or lanes, rows, parts)."""

    x: Reader
    rows: i32
    length: i32
    columns: i32 | None  # None where the axis is the last
    part_length: i32
    places: _Places | None
    plan: Const[_Plan]

    @helper
    def own(self) -> tuple[int, int]:
        """This invocation's row and column, moved inside."""
        column = 0 if self.columns is None else min(global_id(0), self.columns - 1)
        return min(global_id(1), self.rows - 1), column

    def is_inside(self) -> bool:
        inside = global_id(1) < self.rows
        return inside if self.columns is None else inside & (global_id(0) < self.columns)

    def lane(self) -> int:
        return local_id(0) if self.columns is None else 0

    def indices(self, start: int) -> list[int]:
        lanes, width, held, _ = self.plan
        return [start + (i * lanes + self.lane()) * width for i in range(held)]

    def hook_place(self, index: int) -> tuple[int, int]:
        row, column = self.own()
        return (row, index) if self.columns is None else (row * self.length + index, column)

    @helper
    def load(self, index: int) -> Vector[float]:
        width = self.plan.width
        values = self.x.load(*self.hook_place(min(index, self.length - width)), width)
        if self.places is not None:
            values = self.places.adjusted(values, self.own()[0], index)
        return select(index < self.length, values, Vector([-math.inf] * width))

    def turn(self, start: int) -> list[Vector[float]]:
        return [self.load(index) for index in self.indices(start)]

    @helper
    def store(self, out: Writer, start: int, results: list[Vector[float]]) -> None:
        for index, result in zip(self.indices(start), results, strict=True):
            if self.is_inside() and index < self.length:
                out.store(*self.hook_place(index), result)

    @helper
    def part(self) -> tuple[int, int]:
        begin = group_id(2) * self.part_length
        return begin, begin + min(self.part_length, self.length - begin)

    def state_index(self, part: int) -> int:
        row, column = self.own()
        line = row * group_count(2) + part
        return 2 * (line if self.columns is None else line * self.columns + column)

    def combined(self, highest: float, total: float) -> tuple[float, float]:
        """Over the invocations that share the line."""
        higher = workgroup_max(highest, self.plan.lanes)
        return higher, workgroup_sum(total * exp(highest - higher), self.plan.lanes)


@helper
def _grown(highest: float, total: float, values: list[Vector[float]]) -> tuple[float, float]:
    higher = max(highest, max(max(run) for run in values))
    return higher, fma(total, exp(highest - higher), sum(sum(exp(run - higher)) for run in values))


@helper
def _measured(lines: _Lines) -> tuple[float, float]:
    """The maximum of this workgroup's part, and the sum of exponentials from it."""
    highest, total = _LOWEST, 0.0
    begin, end = lines.part()
    for start in range(begin, end, lines.plan.turn):
        highest, total = _grown(highest, total, lines.turn(start))
    return lines.combined(highest, total)


@Kernel
def _measure_parts(states: Buffer[f32], lines: _Lines) -> None:
    state = _measured(lines)
    if lines.is_inside() and lines.lane() == 0:
        states.store(lines.state_index(group_id(2)), state)


@helper
def _joined(states: Buffer[f32], lines: _Lines) -> tuple[float, float]:
    highest, total = _LOWEST, 0.0
    for part in range(lines.lane(), group_count(2), lines.plan.lanes):
        part_highest, part_total = states.load(lines.state_index(part), 2)
        higher = max(highest, part_highest)
        total = total * exp(highest - higher) + part_total * exp(part_highest - higher)
        highest = higher
    return lines.combined(highest, total)


@helper
def _with_sink(lines: _Lines, highest: float, total: float) -> tuple[float, float]:
    if lines.places is None or lines.places.sinks is None:
        return highest, total
    head, _ = lines.places.head_and_position(lines.own()[0])
    return _grown(highest, total, [Vector(lines.places.sinks.load([head], 1))])


@Kernel
def _softmax(out: Writer, states: Buffer[f32] | None, lines: _Lines) -> None:
    begin, end = lines.part()
    if states is None and lines.plan.once:
        values = lines.turn(0)
        own = workgroup_max(max(_LOWEST, max(max(run) for run in values)), lines.plan.lanes)
        weights = [exp(run - own) for run in values]
        total = workgroup_sum(sum(sum(run) for run in weights), lines.plan.lanes)
        highest, total = _with_sink(lines, own, total)
        factor = inverse(total) * exp(own - highest)
        lines.store(out, 0, [run * factor for run in weights])
        return
    highest, total = _with_sink(
        lines, *(_measured(lines) if states is None else _joined(states, lines))
    )
    factor = inverse(total)
    for start in range(begin, end, lines.plan.turn):
        lines.store(out, start, [exp(run - highest) * factor for run in lines.turn(start)])


def _arrange(device: Device, length: int, columns: int) -> tuple[_Plan, tuple[int, int]]:
    """How invocations cover a line, and their workgroup."""
    simd = device.target.subgroup_size if device.capabilities.simd_registers else 0
    total = simd or min(256, device.target.max_workgroup)
    if columns > 1:
        across = simd or (32 if columns < 4 * total else total)
        held = 4 if length <= 4 or simd else 16
        return _Plan(1, 1, held, length <= held), (across, total // across)
    width = 1 if simd else math.gcd(length, hooks.WIDEST)
    runs, widest = length // width, min(1024, device.target.max_workgroup)
    choices = [simd] if simd else [n for n in (8, 32, 128, 256, 512, 1024) if n <= widest]
    lanes = next((n for n in choices if n * 4 >= runs), choices[-1])
    if runs > lanes * _MOST_HELD:
        return _Plan(total, width, 4, False), (total, 1)
    held = 1 << (-(-runs // lanes) - 1).bit_length()
    return _Plan(lanes, width, held, True), (lanes, max(1, total // lanes))


class _Positions(NamedTuple):
    causal: bool
    offset: int
    alibi: float | None
    sinks: Array | None
    heads: int
    last_axes: int  # from the heads on


@dataclass(eq=False)
class Softmax(Fusable):
    x: Term
    shape: Shape
    axis: int
    positions: _Positions | None

    @property
    def _columns(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def _split(self) -> int:
        return self.axis + (self._columns > 1)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self._split])

    def operands(self) -> list[Storage]:
        sinks = None if self.positions is None else self.positions.sinks
        return terms.storages(self.x) + ([] if sinks is None else [sinks._storage])

    def reserved_buffers(self) -> int:
        return 1

    def _places(self) -> _Places | None:
        if self.positions is None:
            return None
        (causal, offset, alibi, sinks, heads, _), queries = self.positions, (1, *self.shape)[-2]
        bound = None if sinks is None else hooks.strided(sinks)
        return _Places(heads, queries, offset, causal, Alibi.of(alibi, heads), bound)

    def commands(self) -> Iterable[Command]:
        device, columns, length = self.output.array.device, self._columns, self.shape[self.axis]
        rows = math.prod(self.shape[: self.axis])
        plan, workgroup = _arrange(device, length, columns)
        groups = (-(-columns // workgroup[0]), -(-rows // workgroup[1]))
        turns = -(-length // plan.turn)
        wanted = 8 * device.capabilities.compute_units // math.prod(groups)
        # Every part reads the states of all, so those must stay few beside its own values.
        most = math.isqrt(length) // 2 if columns > 1 else turns
        part_turns = min(_MOST_TURNS, -(-turns // max(1, min(wanted, most))))
        parts = -(-turns // part_turns)
        lines = _Lines(
            hooks.reader(self.x, self.shape, self._split),
            rows,
            length,
            columns if columns > 1 else None,
            part_turns * plan.turn,
            self._places(),
            plan,
        )
        work = 16 * rows * length * columns
        grid: dict[str, Any] = {"groups": (*groups, parts), "workgroup": workgroup, "work": work}
        states = None
        if parts > 1:
            states = allocate((rows, parts, columns, 2), dtypes.float32, device)
            yield _measure_parts(states, lines, **grid)
        yield _softmax(self.writer(), states, lines, **grid)


@rule(Softmax, Stage.LOAD)
def _compute_input_in_place(graph: Graph, operator: Softmax) -> bool:
    x = inline_operand(graph, operator, operator.x)
    if x is None:
        return False
    graph.replace(operator, replace(operator, x=x))
    return True


@fast_path("softmax")
def _probe(device: Device) -> Array:
    return softmax(drawn(device, 3, 1024))


def _scaled(x: float, scale: float) -> float:
    return x * scale


def _apply(out: Array, x: Term, axis: int, positions: _Positions | None) -> None:
    """Halves the work until each array fits in a binding, along an axis whose places are alike."""
    free = range(out.ndim if positions is None else out.ndim - positions.last_axes)
    cut = next((other for other in free if other != axis and out.shape[other] > 1), None)
    if cut is None or widest_axis([out, *(leaf.array for leaf in terms.inputs(x))]) is None:
        apply(Softmax(Output.plain(out), x, out.shape, axis, positions))
        return
    for key in halves(out.shape, cut):
        _apply(out[key], terms.indexed(x, key), axis, positions)


@with_shortcuts
def softmax(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    tile_mask: bool = False,
    causal: bool = False,
    offset: int = 0,
    alibi: float | None = None,
    sinks: Array | None = None,
) -> Array:
    """`exp(z) / sum(exp(z))` along an axis, where z is `scale * x + mask`.

    A boolean `mask` is True where a value counts. If none does, the result is zeros. The remaining
    options are those of `attention`, for scores of shape (..., heads, queries, keys).
    """
    name = "softmax"
    check_floats(name, x=x)
    axis, mask = axis_index(name, axis, x.ndim), check_mask(name, mask, x.shape, tile_mask)
    heads = math.prod(x.shape[-3:-2])
    check_options(name, heads, (), window=None, scale=scale, softcap=None, sinks=sinks)
    check_positions(name, offset, alibi)
    device, positions = checked_device(name, x, mask, sinks), None
    if causal or alibi is not None or sinks is not None:
        if axis != x.ndim - 1:
            raise ValueError(f"{name}: causal, alibi and sinks need the last axis, not axis {axis}")
        splits_heads = mask is not None and mask.shape[-3:] != x.shape[-3:]
        positions = _Positions(bool(causal), offset, alibi, sinks, heads, 3 + splits_heads)
    out = result = allocate(x.shape, x.dtype, device)
    if mask is not None and mask.shape != x.shape:
        if mask.shape[axis] != x.shape[axis]:
            raise ValueError(
                f"{name}: a mask of shape {mask.shape} cannot repeat along axis {axis}"
            )
        axis += sum(n != own for n, own in zip(x.shape[:axis], mask.shape, strict=False))
        x, out, mask = in_periods(x, mask), in_periods(out, mask), repeated(mask, x)
    if 1 < math.prod(x.shape[axis + 1 :]) < _FEW_COLUMNS:
        mask = None if mask is None else moveaxis(mask, axis, -1)
        x, out, axis = moveaxis(x, axis, -1), moveaxis(out, axis, -1), x.ndim - 1
    scores: Term = Input(x)
    if scale != 1:
        scores = Call(_scaled, (scores, Number(scale, dtypes.float32)), dtypes.float32)
    if result.size:
        with _probe.verified(device):
            _apply(out, scores if mask is None else masked(scores, mask), axis, positions)
    return result
