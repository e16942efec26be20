"""One pass of a reduction, along rows or down columns."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from anygpu._compiler.fused_io import Reader, Writer
from anygpu._ops.ordering import float_key, ordered_bits, signed_bits
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    bitcast,
    global_id,
    group_id,
    helper,
    i32,
    i64,
    isnan,
    local_id,
    select,
    struct,
    unroll,
    workgroup_max,
    workgroup_min,
    workgroup_size,
    workgroup_sum,
)
from anygpu.lang._groups import workgroup_fold

_NOWHERE = 2**31 - 1
FoldKind = Literal["sum", "prod", "max", "min"]
State = tuple[Any, ...]  # a total; or a key, and with `locates` its position


@dataclass(frozen=True)
class Fold:
    """How values of one 32- or 64-bit type combine.

    Extremes compare integer keys, in which NaN is greatest, so no driver's float rules matter.
    """

    kind: FoldKind
    element: Any
    locates: bool = False

    @property
    def is_extreme(self) -> bool:
        return self.kind in ("max", "min")

    @property
    def _key(self) -> Any:
        if not self.element.loaded.is_float:
            return self.element
        return i64 if self.element.loaded.size == 8 else i32

    def start(self, first: int) -> State:
        if not self.is_extreme:
            return (self.element(int(self.kind == "prod")),)
        least = self._key(np.iinfo(self._key.dtype).min)
        return (least, i32(first)) if self.locates else (least,)

    def enter(self, value: Any, position: int) -> State:
        if not self.is_extreme:
            return (value,)
        key = value
        if self.element.loaded.is_float:
            key = float_key(value) if self.locates else ordered_bits(signed_bits(value))
        if self.kind == "min":
            key = ~key
        if self.element.loaded.is_float:
            key = select(isnan(value), np.iinfo(self._key.dtype).max, key)
        return (key, position) if self.locates else (key,)

    @helper
    def merge(self, earlier: State, later: State) -> State:
        a, b = earlier[0], later[0]
        if self.locates:
            return max(a, b), select(b > a, later[1], earlier[1])
        return (a + b if self.kind == "sum" else a * b if self.kind == "prod" else max(a, b),)

    def merge_all(self, states: Sequence[State]) -> State:
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        return self.merge(self.merge_all(states[:half]), self.merge_all(states[half:]))

    def across(self, state: State, width: int) -> State:
        """The state of each run of `width` invocations."""
        if self.kind == "sum":
            return (workgroup_sum(state[0], width),)
        if self.kind == "prod":
            return (workgroup_fold(state[0], operator.mul, width),)
        best = workgroup_max(state[0], width)
        if not self.locates:
            return (best,)
        return best, workgroup_min(select(state[0] == best, state[1], _NOWHERE), width)

    def value(self, state: State) -> Any:
        key = ~state[0] if self.kind == "min" else state[0]
        is_coded = self.is_extreme and self.element.loaded.is_float
        return bitcast(ordered_bits(key), self.element) if is_coded else key


@struct
class Pass:
    """Folds (outer, length, inner) values into (outer, parts, inner), `span` steps to a part."""

    fold: Const[Fold]
    source: Reader
    out: Writer
    outer: i32
    length: i32
    inner: i32
    parts: i32
    span: i32
    out_columns: i32 | None  # as the epilogue sees them; None for one
    divisor: i32 | None
    earlier_positions: Buffer[i32] | None  # of the values in `source`, from an earlier pass
    positions: Buffer[i32] | None  # of the values in `out`, for a later pass

    @helper
    def finish(self, slot: int, column: int, state: State) -> None:
        index, result = slot * self.inner + column, self.fold.value(state)
        if self.fold.locates:
            position = state[1]
            if self.earlier_positions is not None:
                row = slot // self.parts * self.length + position
                position = self.earlier_positions[row * self.inner + column]
            if self.positions is None:
                result = position
            else:
                self.positions[index] = position
        if self.divisor is not None:
            result /= self.divisor
        if self.out_columns is None:
            self.out.store(index, 0, Vector([result]))
        else:
            self.out.store(index // self.out_columns, index % self.out_columns, Vector([result]))


@Kernel
def reduce_rows(
    job: Pass,
    segment: i32 | None,  # runs in a row of the source, if several rows make up one `length`
    team: Const[int],
    width: Const[int],
    at_once: Const[int],
) -> None:
    """A team of neighbouring invocations folds each part, in runs of `width` values."""
    fold, lane = job.fold, local_id() % team
    slot = group_id() * (workgroup_size() // team) + local_id() // team
    row, runs = slot // job.parts, job.length // width
    first = slot % job.parts * job.span
    count = min(job.span, runs - first) if row < job.outer else 0

    def load(run: int) -> State:
        if segment is None:
            values = job.source.load(row, run * width, width)
        else:
            values = job.source.load(
                row * (runs // segment) + run // segment, run % segment * width, width
            )
        return fold.merge_all([fold.enter(values[i], run * width + i) for i in range(width)])

    state, whole = fold.start(first * width), count - count % (team * at_once)
    for start in range(first, first + whole, team * at_once):
        loaded = [load(start + turn * team + lane) for turn in range(at_once)]
        state = fold.merge(state, fold.merge_all(loaded))
    for done in range(whole, count, team):
        if lane < count - done:
            state = fold.merge(state, load(first + done + lane))
    state = fold.across(state, team)
    if lane == 0 and row < job.outer:
        job.finish(slot, 0, state)


@Kernel
def reduce_columns(job: Pass, width: Const[int], at_once: Const[int]) -> None:
    """Each invocation folds one part of `width` neighbouring columns."""
    fold, column, slot = job.fold, global_id(0) * width, global_id(1)
    if column < job.inner and slot < job.outer * job.parts:
        top, first = slot // job.parts * job.length, slot % job.parts * job.span
        count = min(job.span, job.length - first)

        def advance(states: list[State], start: int, steps: int) -> list[State]:
            rows = [job.source.load(top + start + i, column, width) for i in range(steps)]
            return [
                fold.merge(
                    state, fold.merge_all([fold.enter(r[c], start + i) for i, r in enumerate(rows)])
                )
                for c, state in enumerate(states)
            ]

        states, whole = [fold.start(first)] * width, count - count % at_once
        for start in range(first, first + whole, at_once):
            states = advance(states, start, at_once)
        for start in range(first + whole, first + count):
            states = advance(states, start, 1)
        for c in unroll(width):
            job.finish(slot, column + c, states[c])
