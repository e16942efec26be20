"""What the operators that work along one axis share: sizes, ragged runs and prefix sums."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from anygpu._array import hooks
from anygpu._array.array import Array
from anygpu._array.array import check_arrays as check_arrays
from anygpu._array.elementwise import halves, widest_axis
from anygpu._array.hooks import Reader, Writer
from anygpu._array.terms import Input, Output
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import MAX_ELEMENTS, binding_limit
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


def simd_lanes(device: Device) -> int:
    """The width of a subgroup where that is one thread's vector unit, else 0."""
    return device.target.subgroup_size if device.capabilities.simd_registers else 0


def full_workgroup(device: Device) -> int:
    return simd_lanes(device) or (256 if device.target.max_workgroup >= 256 else 128)


def busy_groups(device: Device) -> int:
    """How many full workgroups keep a device busy."""
    return device.capabilities.compute_units * (2 if simd_lanes(device) else 8)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def row_reader(x: Array) -> Reader:
    return hooks.reader(Input(x), x.shape, x.ndim - 1)


def row_writer(x: Array) -> Writer:
    return hooks.writer(Output.plain(x), x.ndim - 1)


def batches(
    arrays: Sequence[Array], whole: Collection[int], scratch: int = 0
) -> Iterator[Sequence[Array]]:
    """Matching parts of the arrays that each fit a binding, cut on any axis but those in `whole`.

    `scratch` is the bytes for each element of the first array that must fit one as well.
    """
    first = arrays[0]
    free = [axis for axis, extent in enumerate(first.shape) if axis not in whole and extent > 1]
    roomy = first.size * scratch <= binding_limit(first.device)
    if not free and (size := max(array.size for array in arrays)) > MAX_ELEMENTS:
        raise ValueError(f"this operation works along at most 2**31 - 1 elements, not {size:,}")
    if not free or (roomy and widest_axis(arrays) is None):
        yield arrays
        return
    strides = max(arrays, key=lambda array: array._binding().size)._layout.strides
    axis = max(free, key=lambda axis: (first.shape[axis] - 1) * abs(strides[axis]))
    for key in halves(first.shape, axis):
        yield from batches([array[key] for array in arrays], whole, scratch)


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
