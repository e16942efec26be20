"""The positions of the values that are not zero.

One launch counts them in each part, the counts are scanned, and another launch writes each part's.
"""

from __future__ import annotations

import math
from typing import Any

from anygpu._compiler.fused_io import Reader
from anygpu._compiler.splitting import bisected
from anygpu._compiler.terms import Call, Input, Number, Output
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._core.operator import is_tracing
from anygpu._integers import ceil_div
from anygpu._ops.map import elementwise
from anygpu._ops.map.creation import assign
from anygpu._ops.rows import load_run, prefix_sum, row_reader
from anygpu._ops.scan.scan import cumsum
from anygpu._ops.sizing import full_workgroup, run_width
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu._runtime.launcher import MAX_ELEMENTS, binding_limit
from anygpu.lang import (
    Buffer,
    Const,
    boolean,
    group_id,
    i32,
    local_id,
    u32,
    unroll,
    workgroup_size,
    workgroup_sum,
)

_SPAN = 8192


def refuse_while_tracing(name: str, instead: str = "call it outside") -> None:
    if is_tracing():
        raise RuntimeError(
            f"{name} gives a shape that depends on the values, which `jit` cannot trace; {instead}"
        )


@ProbedKernel
def _compact(
    out: Buffer[Any] | None,  # None while the parts are only counted
    counts: Buffer[i32],  # written then, and later read as scanned
    mask: Reader,
    length: i32,
    origin: i32,
    width: Const[int],
) -> None:
    part, threads = group_id(), workgroup_size()
    end, kept = part * _SPAN + min(_SPAN, length - part * _SPAN), 0
    if out is not None and part > 0:
        kept = counts[part - 1]
    for start in range(part * _SPAN, end, threads * width):
        column = start + local_id() * width
        marks = [i32(mark) for mark in load_run(mask, 0, column, width, end, boolean(False))]
        if out is None:
            kept += sum(marks)
        else:
            before, total = prefix_sum(sum(marks), i32, threads)
            for i in unroll(width):
                if marks[i] != 0:
                    out[kept + before] = origin + column + i
                before += marks[i]
            kept += total
    if out is None:
        kept = workgroup_sum(kept)
        if local_id() == 0:
            counts[part] = kept


def _positions(mask: Array, dtype: DType, origin: int = 0) -> Array:
    device = mask.device
    if not mask.size:
        return allocate((0,), dtype, device)
    if mask.size * dtype.itemsize > min(binding_limit(device), MAX_ELEMENTS):
        first, second = (
            _positions(mask[key], dtype, origin + (key.start or 0))
            for (key,) in bisected(mask.shape, 0)
        )
        both = allocate((first.size + second.size,), dtype, device)
        assign(both[: first.size], first)
        assign(both[first.size :], second)
        return both
    parts, width = ceil_div(mask.size, _SPAN), run_width(device)
    job = row_reader(mask), mask.size, origin, width
    grid: dict[str, Any] = {
        "groups": parts,
        "workgroup": full_workgroup(device),
        "work": 16 * mask.size,
    }
    counts = allocate((parts,), dtypes.int32, device)
    launch(_compact(None, counts, *job, **grid))
    ends = cumsum(counts, dtype=dtypes.int32) if parts > 1 else counts
    result = allocate((int(ends[-1, ...]),), dtype, device)
    if result.size:
        launch(_compact(result, ends, *job, **grid))
    return result


def true_positions(name: str, x: Array, dtype: DType = dtypes.int32) -> Array:
    """In the flattened array. This waits for the device, to learn how many there are."""
    check_arrays(name, x)
    refuse_while_tracing(name, "choose with `where`, or call it outside")
    if x.size > MAX_ELEMENTS:
        raise ValueError(f"{name} takes at most 2**31 - 1 elements, not {x.size:,}")
    is_plain = x.dtype == dtypes.bool_ and x._layout.is_dense
    return _positions((x if is_plain else x.astype(dtypes.bool_)).reshape(-1), dtype)


def _coordinate(position: int, step: int, extent: int) -> int:
    return u32(position) // u32(step) % u32(extent)


def coordinates(name: str, x: Array) -> Array:
    """The index along each axis of each value that is not zero, as (axes, values)."""
    positions = true_positions(name, x)
    result = allocate((x.ndim, positions.size), dtypes.int64, x.device)
    for axis, extent in enumerate(x.shape):
        sizes = (Number(n, dtypes.int32) for n in (math.prod(x.shape[axis + 1 :]), extent))
        term = Call(_coordinate, (Input(positions), *sizes), result.dtype)
        elementwise.write(name, Output(result[axis], term))
    return result


def nonzero(x: Array, /) -> tuple[Array, ...]:
    """For each axis, the indices of the values that are not zero, in row-major order."""
    check_arrays("nonzero", x)
    if not x.ndim:
        raise ValueError("nonzero takes one dimension or more; pass `x[None]`")
    if x.ndim == 1:
        return (true_positions("nonzero", x, dtypes.int64),)
    return tuple(coordinates("nonzero", x))


def flatnonzero(x: Array, /) -> Array:
    """The indices of the values that are not zero, in the flattened array."""
    check_arrays("flatnonzero", x)
    return true_positions("flatnonzero", x, dtypes.int64)


def argwhere(x: Array, /) -> Array:
    """The indices of each value that is not zero, as one row for each."""
    return coordinates("argwhere", x).T
