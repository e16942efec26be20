"""What kernels that work along rows share: readers, writers, ragged runs and prefix sums."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._compiler.terms import Input, Output
from anygpu._core.array import Array
from anygpu.lang import (
    Vector,
    barrier,
    helper,
    local_id,
    select,
    shared,
    subgroup_prefix_sum,
    subgroup_shuffle,
    target,
    unroll,
    workgroup_size,
)


def row_reader(x: Array) -> Reader:
    return fused_io.reader(Input(x), x.shape, x.ndim - 1)


def row_writer(x: Array) -> Writer:
    return fused_io.writer(Output.plain(x), x.ndim - 1)


@helper
def load_run(source: Any, row: int, column: int, width: int, end: int, fill: Any) -> Vector[Any]:
    """`width` neighbours, with `fill` in place of those from column `end` on."""
    if column + width <= end:
        return Vector(source.load(row, column, width))
    tail = [
        source.load(row, column + i, 1)[0] if column + i < end else fill for i in range(width - 1)
    ]
    return Vector([*tail, fill])


@helper
def store_run(out: Writer, row: int, column: int, values: Vector[Any], end: int) -> None:
    """Store those of the neighbours that lie before column `end`."""
    if column + len(values) <= end:
        out.store(row, column, values)
    else:
        for i in unroll(len(values) - 1):
            if column + i < end:
                out.store(row, column + i, Vector([values[i]]))


@helper
def prefix_sum(value: Any, kind: Any, team: int) -> tuple[Any, Any]:
    """The sum over the earlier invocations in each run of `team`, and over the whole run."""
    lanes, own, zero = target().subgroup_size, local_id(), kind(0)
    if lanes and kind.loaded.size == 4 and team % lanes == 0:
        through = subgroup_prefix_sum(value)
        if kind.loaded.is_float:  # subtracting would lose digits, and make NaN of infinity
            before = select(own % lanes == 0, zero, subgroup_shuffle(through, own - 1))
        else:
            before = through - value
        if team == lanes:
            return before, subgroup_shuffle(through, lanes - 1)
        totals = shared(kind, workgroup_size() // lanes)
        if own % lanes == lanes - 1:
            totals[own // lanes] = through
        barrier()
        parts = [totals[own // team * (team // lanes) + i] for i in range(team // lanes)]
        barrier()
        earlier = [select(i < own % team // lanes, part, zero) for i, part in enumerate(parts)]
        return sum(earlier) + before, sum(parts)
    return prefix_fold(value, kind, team, operator.add, zero)


@helper
def prefix_fold(
    value: Any, kind: Any, team: int, combine: Callable[[Any, Any], Any], neutral: Any
) -> tuple[Any, Any]:
    """As `prefix_sum`, with any function that is associative."""
    if team == 1:
        return neutral, value
    own, folds = local_id(), shared(kind, workgroup_size())
    folds[own] = value
    barrier()
    for step in range(team.bit_length() - 1):
        if own % team >= 1 << step:
            value = combine(folds[own - (1 << step)], value)
        barrier()
        folds[own] = value
        barrier()
    before, total = folds[own - 1] if own % team > 0 else neutral, folds[own | (team - 1)]
    barrier()
    return before, total
