"""The kernels behind every norm. They measure a row, or a part of a long one, and rescale it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from anygpu._compiler.fused_io import Reader, Strided, Writer
from anygpu._ops.map.arithmetic import greater_of
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    f32,
    global_id,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    rsqrt,
    select,
    sqrt,
    struct,
    unroll,
    workgroup_size,
    workgroup_sum,
)
from anygpu.nn._dividing import Divisor, Padded

NormKind = Literal["rms", "centred", "length"]
MOMENTS = 4  # floats for each part of a row: count, mean, squares about the mean, and a spare


class Place(NamedTuple):
    """Where some values lie for the reader and writer, and in the weight."""

    row: int
    column: int
    feature: int
    inside: Any


@struct
class Groups:
    """For a group norm: a row is a run of channels, each a row to the reader and the writer."""

    in_sample: Divisor
    size: i32
    channels: i32
    plane: Padded

    def place(self, row: int, column: int) -> Place:
        sample, group = self.in_sample.split(row)
        member, column = self.plane.split(column)
        channel = group * self.size + member
        inside = (member < self.size) & (channel < self.channels) & (column < self.plane.extent)
        return Place(sample * self.channels + channel, column, channel, inside)


@struct
class Rows:
    """Workgroups are laid out as (part, rows). Each passes over its part in `turns` steps."""

    x: Reader
    groups: Groups | None
    count: i32
    columns: i32
    turns: i32
    held: Const[int]  # the same as `turns` where the values stay in registers, else 0
    width: Const[int]
    kind: Const[NormKind]

    def place(self, turn: int) -> Place:
        row = select(global_id(1) < self.count, global_id(1), 0)
        step = group_id(0) * (self.held or self.turns) + turn
        column = (step * workgroup_size(0) + local_id(0)) * self.width
        if self.groups is None:
            return Place(row, column, column, column < self.columns)
        return self.groups.place(row, column)

    @helper
    def load(self, place: Place) -> Vector[Any]:
        values = Vector([0.0] * self.width)
        if place.inside:
            values = self.x.load(place.row, place.column, self.width)
        return values

    def hold(self) -> list[Vector[Any]]:
        return [self.load(self.place(turn)) for turn in range(self.held)]

    @helper
    def total(self, held: list[Vector[Any]], of: Callable[[Vector[Any], Any], Any]) -> Any:
        """The sum over the part of a function of some values and whether they exist."""
        own = of(Vector([f32(0.0)] * self.width), False)
        if self.held:
            for turn in unroll(self.held):
                own += of(held[turn], self.place(turn).inside)
        else:
            for turn in range(self.turns):
                place = self.place(turn)
                own += of(self.load(place), place.inside)
        return workgroup_sum(own, workgroup_size(0))

    def moments(self, held: list[Vector[Any]]) -> tuple[float, float, float]:
        if self.kind != "centred":
            return f32(self.columns), 0.0, self.total(held, lambda x, _: sum(x * x))
        count, total = self.total(
            held, lambda x, inside: Vector([select(inside, f32(self.width), 0.0), sum(x)])
        )
        mean = total / greater_of(count, 1.0)
        squares = self.total(held, lambda x, inside: select(inside, sum((x - mean) ** 2), 0.0))
        return count, mean, squares

    @helper
    def merged(self, parts: Buffer[f32]) -> tuple[float, float, float]:
        """The moments of a whole row, from those of its parts."""
        first, across = global_id(1) * group_count(0), workgroup_size(0)
        count, mean = f32(self.columns), 0.0
        if self.kind == "centred":
            sums = Vector([0.0, 0.0])
            for part in range(local_id(0), group_count(0), across):
                size, centre, _, _ = parts.load((first + part) * MOMENTS, MOMENTS)
                sums += Vector([size, size * centre])
            count, total = workgroup_sum(sums, across)
            mean = total / count
        squares = 0.0
        for part in range(local_id(0), group_count(0), across):
            size, centre, own, _ = parts.load((first + part) * MOMENTS, MOMENTS)
            squares += own + size * (centre - mean) ** 2
        return count, mean, workgroup_sum(squares, across)


@Kernel
def measure_parts(parts: Buffer[f32], rows: Rows) -> None:
    moments = rows.moments(rows.hold())
    if local_id(0) == 0:
        parts.store((global_id(1) * group_count(0) + group_id(0)) * MOMENTS, [*moments, 0.0])


@Kernel
def normalise(
    out: Writer,
    copy: Writer | None,
    rows: Rows,
    parts: Buffer[f32] | None,
    weight: Strided | None,
    bias: Strided | None,
    eps: f32,
) -> None:
    def learned(array: Strided | None, feature: int) -> Any:
        if array is None:
            return None
        if rows.groups is None:
            return Vector(array.load([feature], rows.width))
        return array.load([feature], 1)[0]

    early = None
    if rows.held == 1 and rows.groups is None:
        # Short rows are all waiting, so every load starts before the first is used.
        own = rows.place(0)
        column = select(own.inside, own.column, 0)
        out = out.preloaded(own.row, column, rows.width)
        early = learned(weight, column), learned(bias, column)
    held = rows.hold()
    count, mean, squares = rows.moments(held) if parts is None else rows.merged(parts)
    if rows.kind == "length":
        factor = 1.0 / greater_of(sqrt(squares), eps)
    else:
        factor = rsqrt(squares / count + eps)

    def scaled(values: Vector[Any], place: Place, known: Any) -> Any:
        gain, shift = known or (learned(weight, place.feature), learned(bias, place.feature))
        values = (values - mean if rows.kind == "centred" else values) * factor
        values = values if gain is None else values * gain
        return values if shift is None else values + shift

    def finish(place: Place, values: Vector[Any]) -> None:
        if place.inside:
            if copy is not None:
                copy.store(place.row, place.column, values)
            partners = []
            if rows.width == 1 and out.needs_partners:
                other = Place(place.row, place.column ^ 1, place.feature ^ 1, True)
                partners = [scaled(rows.load(other), other, None)]
            out.store(place.row, place.column, scaled(values, place, early), partners=partners)

    if global_id(1) < rows.count:
        if rows.held:
            for turn in unroll(rows.held):
                finish(rows.place(turn), held[turn])
        else:
            for turn in range(rows.turns):
                finish(rows.place(turn), rows.load(rows.place(turn)))
