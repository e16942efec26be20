"""The distance from each element to the background."""

from __future__ import annotations

import math
from typing import Any

import anygpu as ag
from anygpu._core.array import Array, allocate
from anygpu._core.default_float import default_float
from anygpu._core.kernel import launch
from anygpu._core.layout import dense_strides
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Buffer, global_id, i32
from anygpu.lang._floats import format_of
from anygpu.scipy._arguments import refuse
from anygpu.scipy.ndimage._calling import delivered, for_each
from anygpu.scipy.ndimage._stencil import table


@Kernel
def _nearest(
    out: Buffer[Any],
    squares: Buffer[Any],
    spacing: Buffer[Any],
    size: i32,
    length: i32,
    stride: i32,
) -> None:
    """Along one axis. The search ends where no element further off could be nearer."""
    place = global_id()
    if place < size:
        at, best, steps, gap = place // stride % length, squares[place], 1, spacing[0]
        while (steps <= max(at, length - 1 - at)) & (gap * gap < best):
            before = squares[place - min(steps, at) * stride]
            after = squares[place + min(steps, length - 1 - at) * stride]
            best = min(best, min(before, after) + gap * gap)
            steps += 1
            gap = format_of(best).element(steps) * spacing[0]
        out[place] = best


def distance_transform_edt(
    input: Any,
    sampling: Any = None,
    return_distances: bool = True,
    return_indices: bool = False,
    distances: Any = None,
    indices: Any = None,
) -> Array:
    """The Euclidean distance from each element to the nearest zero; with none, infinity."""
    name, x, dtype = "distance_transform_edt", ag.atleast_1d(ag.asarray(input)), default_float()
    refuse(name, return_indices=return_indices or not return_distances, indices=indices)
    squares = ag.ascontiguousarray(ag.where(x != 0, ag.full_like(x, math.inf, dtype=dtype), 0))
    spacings = for_each(name, "sampling", 1 if sampling is None else sampling, x.ndim)
    for length, stride, spacing in zip(x.shape, dense_strides(x.shape), spacings, strict=True):
        earlier, squares = squares, allocate(x.shape, dtype, x.device)
        job = earlier, table(spacing, dtype, x.device), x.size, length, stride
        launch(_nearest(squares, *job, threads=x.size, work=8 * x.size * length))
    return delivered(ag.sqrt(squares), distances, dtype)
