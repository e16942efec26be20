"""Slopes and steps of sampled functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import axis_index, axis_indices
from anygpu._numpy.joining import concat
from anygpu._numpy.manipulation import along
from anygpu._numpy.signals import diff
from anygpu._ops.index.views import broadcast_to, moveaxis
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.creation import result_dtype
from anygpu._ops.operands import beside

__all__ = ["ediff1d", "gradient", "unwrap"]


def ediff1d(ary: Array, to_end: Any = None, to_begin: Any = None) -> Array:
    """The differences of neighbours in the flat array, between any further values."""
    flat = ary.reshape(-1)
    pieces = [
        beside("ediff1d", ary, x) for x in (to_begin, flat[1:] - flat[:-1], to_end) if x is not None
    ]
    if not all(np.can_cast(piece.dtype, ary.dtype, "same_kind") for piece in pieces):
        raise TypeError(f"ediff1d: to_begin and to_end must fit in {ary.dtype}")
    return concat([piece.astype(ary.dtype, copy=False).reshape(-1) for piece in pieces])


def _slope(f: Array, spacing: Any, edge_order: int) -> Array:
    """Along the last axis: that of the parabola through each point and its neighbours."""
    if f.shape[-1] <= edge_order:
        raise ValueError(f"gradient needs {edge_order + 1} points or more along each axis")
    given = beside("gradient", f, spacing)
    if given.shape not in ((), f.shape[-1:]):
        raise ValueError(f"gradient: spacing of shape {given.shape} for {f.shape[-1]} points")
    given = given.astype(dtypes.promote(dtypes.inexact(given.dtype), dtypes.real_of(f.dtype)))
    steps = diff(given) if given.ndim else broadcast_to(given, (f.shape[-1] - 1,))
    steps = steps.astype(dtypes.real_of(f.dtype), copy=False)
    secants, spans = diff(f) / steps, steps[:-1] + steps[1:]
    before, after = secants[..., :-1], secants[..., 1:]
    if given.ndim:
        inner = (before * steps[1:] + after * steps[:-1]) / spans
    else:
        inner = (f[..., 2:] - f[..., :-2]) / spans
    first, last = secants[..., :1], secants[..., -1:]
    if edge_order == 2:
        first = first - (after[..., :1] - first) * (steps[:1] / spans[:1])
        last = last + (last - before[..., -1:]) * (steps[-1:] / spans[-1:])
    return concat([first, inner, last], -1)


def gradient(f: Array, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences along each axis, given a spacing or the coordinates for each."""
    axes = range(f.ndim) if axis is None else axis_indices("gradient", axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not beside("gradient", f, spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient got {len(spacings)} spacings for {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order is 1 or 2, not {edge_order}")
    f = f.astype(dtypes.inexact(f.dtype), copy=False)
    slopes = [
        moveaxis(_slope(moveaxis(f, each, -1), spacing, edge_order), -1, each)
        for each, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def unwrap(
    p: Array, discont: float | None = None, axis: int = -1, *, period: float = math.tau
) -> Array:
    """`p` with whole periods added, so that no step exceeds half of one, or `discont`."""
    p = p.astype(result_dtype([p, period]), copy=False)
    axis, steps = axis_index("unwrap", axis, p.ndim), diff(p, axis=axis)
    half = period / 2 if dtypes.is_float(p.dtype) else period // 2
    least = (steps + half) % period - half
    if 2 * half == period:
        least = where((least == -half) & (steps > 0), half, least)
    shifts = where(abs(steps) < (period / 2 if discont is None else discont), 0, least - steps)
    moved = p[along(axis, slice(1, None))] + shifts.cumsum(axis=axis, dtype=p.dtype)
    return concat([p[along(axis, slice(1))], moved], axis)
