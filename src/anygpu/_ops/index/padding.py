"""Arrays shifted along their axes, with something in the place of what lies outside."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

import numpy as np

from anygpu._compiler.terms import Input, Output
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.layout import Shape, axis_index
from anygpu._core.operator import apply
from anygpu._ops.index.indexing import take
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.creation import as_term
from anygpu._ops.map.elementwise import Pieces

__all__ = ["pad", "roll"]

Mode = Literal["constant", "wrap", "edge", "reflect"]


_MOST_PIECES = 9
_Segment = tuple[slice, slice]  # along one axis: places in the result, and those that they copy


def _segments(mode: str, length: int, before: int, after: int) -> list[_Segment] | None:
    """None if the padding goes round the array more than once."""
    if mode == "wrap":
        sources, most = (slice(length - before, length), slice(after)), length
    elif mode == "reflect":
        sources, most = (slice(before, 0, -1), slice(-2, -2 - after, -1)), length - 1
    else:
        sources, most = (slice(1), slice(-1, None)), max(before, after)
    end = before + length
    segments = [(slice(before), sources[0])] * (before > 0)
    segments += [(slice(before, end), slice(None))]
    segments += [(slice(end, None), sources[1])] * (after > 0)
    return segments if max(before, after) <= most else None


def _rearranged(x: Array, axes: dict[int, list[_Segment]], shape: Shape) -> Array:
    """Pieces multiply with each axis, so only a few axes are done at a time."""
    while axes:
        now = dict(itertools.islice(axes.items(), 3))
        while math.prod(map(len, now.values())) > _MOST_PIECES:
            now.popitem()
        axes = {axis: own for axis, own in axes.items() if axis not in now}
        extents = tuple(shape[axis] if axis in now else n for axis, n in enumerate(x.shape))
        result, pieces = allocate(extents, x.dtype, x.device), []
        whole = [(slice(None), slice(None))]
        for segments in itertools.product(*(now.get(axis, whole) for axis in range(x.ndim))):
            into, source = zip(*segments, strict=True)
            piece = result[into]
            pieces.append(Output(piece, as_term(x[source], piece.shape, x.dtype, x.device)))
        apply(Pieces(tuple(pieces)))
        x = result
    return x


def _padded(x: Array, widths: list[list[int]], shape: Shape, mode: str, fill: complex) -> Array:
    if shape == x.shape or 0 in shape:
        return x.copy() if shape == x.shape else allocate(shape, x.dtype, x.device)
    if mode == "constant":
        result = allocate(shape, x.dtype, x.device)
        middle = result[tuple(slice(n, n + m) for (n, _), m in zip(widths, x.shape, strict=True))]
        around = Output(result, as_term(fill, shape, x.dtype, x.device))
        apply(Pieces((around, Output(middle, Input(x)))))
        return result
    axes = {}
    for axis, (before, after) in enumerate(widths):
        segments = _segments(mode, x.shape[axis], before, after)
        if segments is None:
            x = take(x, np.pad(np.arange(x.shape[axis]), (before, after), cast(Any, mode)), axis)
        elif before or after:
            axes[axis] = segments
    return _rearranged(x, axes, shape)


@launch_cached
def pad(
    x: Array, /, pad_width: Any, mode: Mode = "constant", *, constant_values: complex = 0
) -> Array:
    """`x` with more entries around it: a "constant", or its own by "wrap", "edge" or "reflect".

    `pad_width` is one count, one `(before, after)`, or such a pair for each axis.
    """
    check_arrays("pad", x)
    if mode not in get_args(Mode):
        raise ValueError(f"pad: mode is one of {', '.join(get_args(Mode))}, not {mode!r}")
    fill = constant_values.item() if isinstance(constant_values, np.generic) else constant_values
    if not isinstance(fill, int | float | complex):
        raise TypeError(f"pad: constant_values is one number, not {constant_values!r}")
    try:
        widths = np.broadcast_to(pad_width, (x.ndim, 2))
    except ValueError:
        raise ValueError(f"pad: widths {pad_width!r} do not go with shape {x.shape}") from None
    if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
        raise ValueError(f"pad: widths are whole and not negative, unlike {pad_width!r}")
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths.tolist(), strict=True))
    if mode != "constant" and any(new and not n for n, new in zip(x.shape, shape, strict=True)):
        raise ValueError(f"pad: mode {mode!r} cannot extend an empty axis of shape {x.shape}")
    return _padded(x, widths.tolist(), shape, mode, fill)


@launch_cached
def roll(x: Array, /, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Array:
    """`x` moved on along some axes, its end coming round to the start. With none, as if flat."""
    check_arrays("roll", x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = np.atleast_1d(shift), np.atleast_1d(axis)
    matched = shifts.size == axes.size or 1 in (shifts.size, axes.size)
    if not matched or any(
        a.ndim > 1 or (a.size and a.dtype.kind not in "iu") for a in (shifts, axes)
    ):
        raise ValueError(f"roll: shift {shift!r} does not go with axis {axis!r}")
    before = [0] * x.ndim
    for count, named in zip(*np.broadcast_arrays(shifts, axes), strict=True):
        index = axis_index("roll", int(named), x.ndim)
        before[index] = (before[index] + int(count)) % (x.shape[index] or 1)
    moved = {
        axis: [(slice(count), slice(-count, None)), (slice(count, None), slice(-count))]
        for axis, count in enumerate(before)
        if count
    }
    return _rearranged(x, moved, x.shape) if moved else x.copy()
