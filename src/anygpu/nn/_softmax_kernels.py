"""The kernels of softmax.

A line is the values along its axis. One that fits in a workgroup's registers is read once; a
longer one is read twice, and is cut into parts if there are too few lines to fill the device.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from anygpu._compiler.fused_io import Reader, Strided, Writer
from anygpu._runtime.launcher import Kernel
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
)

_LOWEST = float(np.finfo(np.float32).min)  # finite, so that differences of maxima are never NaN


class Plan(NamedTuple):
    lanes: int  # invocations that share a line; 1 where the next one takes the next line
    width: int
    held: int  # loads in one turn
    once: bool  # whether one turn covers a part

    @property
    def turn(self) -> int:
        return self.lanes * self.width * self.held


@struct
class Places:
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
class Lines:
    """The input as (rows, length, columns). The grid is (columns or lanes, rows, parts)."""

    x: Reader
    rows: i32
    length: i32
    columns: i32 | None  # None where the axis is the last
    part_length: i32
    places: Places | None
    plan: Const[Plan]
    masked: Const[bool]

    def inverse(self, total: float) -> float:
        """A line that a mask hides gives zeros. Without a mask, 0 / 0 is NaN."""
        return select(total == 0.0, 0.0 if self.masked else math.nan, 1.0 / total)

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

    def io_place(self, index: int) -> tuple[int, int]:
        row, column = self.own()
        return (row, index) if self.columns is None else (row * self.length + index, column)

    @helper
    def load(self, index: int) -> Vector[float]:
        width = self.plan.width
        values = self.x.load(*self.io_place(min(index, self.length - width)), width)
        if self.places is not None:
            values = self.places.adjusted(values, self.own()[0], index)
        return select(index < self.length, values, Vector([-math.inf] * width))

    def turn(self, start: int) -> list[Vector[float]]:
        return [self.load(index) for index in self.indices(start)]

    @helper
    def store(self, out: Writer, start: int, results: list[Vector[float]]) -> None:
        for index, result in zip(self.indices(start), results, strict=True):
            if self.is_inside() and index < self.length:
                out.store(*self.io_place(index), result)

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
def _measured(lines: Lines) -> tuple[float, float]:
    """The maximum of this workgroup's part, and the sum of exponentials from it."""
    highest, total = _LOWEST, 0.0
    begin, end = lines.part()
    for start in range(begin, end, lines.plan.turn):
        highest, total = _grown(highest, total, lines.turn(start))
    return lines.combined(highest, total)


@Kernel
def measure_parts(states: Buffer[f32], lines: Lines) -> None:
    state = _measured(lines)
    if lines.is_inside() and lines.lane() == 0:
        states.store(lines.state_index(group_id(2)), state)


@helper
def _joined(states: Buffer[f32], lines: Lines) -> tuple[float, float]:
    highest, total = _LOWEST, 0.0
    for part in range(lines.lane(), group_count(2), lines.plan.lanes):
        part_highest, part_total = states.load(lines.state_index(part), 2)
        higher = max(highest, part_highest)
        total = total * exp(highest - higher) + part_total * exp(part_highest - higher)
        highest = higher
    return lines.combined(highest, total)


@helper
def _with_sink(lines: Lines, highest: float, total: float) -> tuple[float, float]:
    if lines.places is None or lines.places.sinks is None:
        return highest, total
    head, _ = lines.places.head_and_position(lines.own()[0])
    return _grown(highest, total, [Vector(lines.places.sinks.load([head], 1))])


@Kernel
def softmax_lines(out: Writer, states: Buffer[f32] | None, lines: Lines) -> None:
    begin, end = lines.part()
    if states is None and lines.plan.once:
        values = lines.turn(0)
        own = workgroup_max(max(_LOWEST, max(max(run) for run in values)), lines.plan.lanes)
        weights = [exp(run - own) for run in values]
        total = workgroup_sum(sum(sum(run) for run in weights), lines.plan.lanes)
        highest, total = _with_sink(lines, own, total)
        factor = lines.inverse(total) * exp(own - highest)
        lines.store(out, 0, [run * factor for run in weights])
        return
    highest, total = _with_sink(
        lines, *(_measured(lines) if states is None else _joined(states, lines))
    )
    factor = lines.inverse(total)
    for start in range(begin, end, lines.plan.turn):
        lines.store(out, start, [exp(run - highest) * factor for run in lines.turn(start)])
