"""One pass of some reductions, along rows or down columns, with a tuple of state."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from anygpu._compiler.formula import Formula
from anygpu._compiler.fused_io import Writer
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
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.element.dtype))

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32) if self.locates else self.dtype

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

    def __call__(self, *values: Any) -> Any:
        """The whole fold, as a function of a few values."""
        return self.result(self.merge(self.start(0), entered([self], [values], 0)[0]))

    def result(self, state: State) -> Any:
        return state[1] if self.locates else self.value(state)

    def value(self, state: State) -> Any:
        key = ~state[0] if self.kind == "min" else state[0]
        is_coded = self.is_extreme and self.element.loaded.is_float
        return bitcast(ordered_bits(key), self.element) if is_coded else key


def merged(folds: Sequence[Fold], *alternatives: Sequence[State]) -> list[State]:
    """Each alternative has a state for every fold."""
    return [fold.merge_all(own) for fold, *own in zip(folds, *alternatives, strict=True)]


def entered(folds: Sequence[Fold], runs: Sequence[Sequence[Any]], first: int) -> list[State]:
    """The state of each fold over its run of values, whose positions begin at `first`."""
    return [
        fold.merge_all([fold.enter(value, first + i) for i, value in enumerate(run)])
        for fold, run in zip(folds, runs, strict=False)
    ]


@struct
class Ending:
    """Where a pass puts the results of one fold."""

    fold: Const[Fold]
    out: Writer
    columns: i32 | None  # as the epilogue sees them; None for one
    divisor: i32 | None
    earlier_positions: Buffer[i32] | None  # of the values in the source, from an earlier pass
    positions: Buffer[i32] | None  # of the values in `out`, for a later pass


@struct
class Pass:
    """Folds (outer, length, inner) values into (outer, splits, inner), `span` steps to a split.

    The source has a root for each fold, and may store other values on the way.
    """

    source: Formula
    endings: tuple[Ending, ...]
    outer: i32
    length: i32
    inner: i32
    splits: i32
    span: i32

    @property
    def folds(self) -> list[Fold]:
        return [ending.fold for ending in self.endings]

    def load(self, places: Sequence[tuple[int, int]], width: int) -> list[list[list[Any]]]:
        """Every load is issued before the first store, which could otherwise hold them up."""
        loaded = [self.source.values(row, column, width) for row, column in places]
        for (row, column), values in zip(places, loaded, strict=True):
            self.source.store_all(row, column, values)
        return loaded

    @helper
    def finish(self, slot: int, column: int, states: Sequence[State]) -> None:
        index = slot * self.inner + column
        for ending, state in zip(self.endings, states, strict=True):
            result = ending.fold.value(state)
            if ending.fold.locates:
                position = state[1]
                if ending.earlier_positions is not None:
                    row = slot // self.splits * self.length + position
                    position = ending.earlier_positions[row * self.inner + column]
                if ending.positions is None:
                    result = position
                else:
                    ending.positions[index] = position
            if ending.divisor is not None:
                result /= ending.divisor
            if ending.columns is None:
                ending.out.store(index, 0, Vector([result]))
            else:
                ending.out.store(index // ending.columns, index % ending.columns, Vector([result]))


@Kernel
def reduce_rows(
    job: Pass,
    segment: i32 | None,  # runs in a row of the source, if several rows make up one `length`
    team: Const[int],
    width: Const[int],
    at_once: Const[int],
) -> None:
    """A team of neighbouring invocations folds each split, in runs of `width` values."""
    folds, lane = job.folds, local_id() % team
    slot = group_id() * (workgroup_size() // team) + local_id() // team
    row, runs = slot // job.splits, job.length // width
    first = slot % job.splits * job.span
    count = min(job.span, runs - first) if row < job.outer else 0

    def place(run: int) -> tuple[int, int]:
        if segment is None:
            return row, run * width
        return row * (runs // segment) + run // segment, run % segment * width

    def advance(states: list[State], own: list[int]) -> list[State]:
        loaded = job.load([place(run) for run in own], width)
        new = [entered(folds, values, run * width) for run, values in zip(own, loaded, strict=True)]
        return merged(folds, states, merged(folds, *new))

    states, whole = [fold.start(first * width) for fold in folds], count - count % (team * at_once)
    for start in range(first, first + whole, team * at_once):
        states = advance(states, [start + turn * team + lane for turn in range(at_once)])
    for done in range(whole, count, team):
        if lane < count - done:
            states = advance(states, [first + done + lane])
    states = [fold.across(state, team) for fold, state in zip(folds, states, strict=True)]
    if lane == 0 and row < job.outer:
        job.finish(slot, 0, states)


@Kernel
def reduce_columns(job: Pass, team: Const[int], width: Const[int], at_once: Const[int]) -> None:
    """A team folds each split of `width` neighbouring columns, taking its rows in turn."""
    folds, lane = job.folds, local_id() % team
    column, slot = global_id(0) // team * width, global_id(1)
    is_inside = (column < job.inner) & (slot < job.outer * job.splits)
    top, first = slot // job.splits * job.length, slot % job.splits * job.span

    def advance(states: list[list[State]], own: list[int]) -> list[list[State]]:
        rows = job.load([(top + row, column) for row in own], width)
        new = [
            [
                entered(folds, [run[c : c + 1] for run in r], at)
                for at, r in zip(own, rows, strict=True)
            ]
            for c in range(width)
        ]
        return [merged(folds, states[c], merged(folds, *new[c])) for c in range(width)]

    states = [[fold.start(first) for fold in folds]] * width
    if is_inside:
        count = min(job.span, job.length - first)
        whole = count - count % (team * at_once)
        for start in range(first, first + whole, team * at_once):
            states = advance(states, [start + turn * team + lane for turn in range(at_once)])
        for start in range(first + whole + lane, first + count, team):
            states = advance(states, [start])
    states = [[fold.across(s, team) for fold, s in zip(folds, own, strict=True)] for own in states]
    if is_inside and lane == 0:
        for c in unroll(width):
            job.finish(slot, column + c, states[c])
