"""`pad`, with every mode of NumPy's. Those that are no plain shift extend one axis at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import axis_index
from anygpu._numpy.joining import concat
from anygpu._numpy.numeric import floor, rint
from anygpu._numpy.quantiles import median
from anygpu._numpy.ranges import arange
from anygpu._ops.index import padding
from anygpu._ops.index.views import broadcast_to, moveaxis
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.creation import asarray, ascontiguousarray

__all__ = ["pad"]

_STATISTICS: dict[str, Callable[..., Array]] = {
    "maximum": Array.max,
    "minimum": Array.min,
    "mean": Array.mean,
    "median": median,
}
# Each mode's one option.
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    "edge": None,
    "wrap": None,
    "empty": None,
} | dict.fromkeys(_STATISTICS, "stat_length")


def _pairs(name: str, values: Any, ndim: int) -> list[list[Any]]:
    try:
        return cast(list[list[Any]], np.broadcast_to(values, (ndim, 2)).tolist())
    except ValueError:
        raise ValueError(f"pad: {name} {values!r} does not go with {ndim} dimensions") from None


def _mirrored(x: Array, before: int, after: int, repeats_edge: bool, is_odd: bool) -> Array:
    """Along the first axis, as are the functions below."""
    length = len(x)
    period = max(2 * length - (0 if repeats_edge else 2), 1)
    places = arange(-before, length + after, device=x.device)
    turns, phase = places // period, places % period
    values = x[where(phase < length, phase, period - phase - repeats_edge)]
    if not is_odd:
        return values
    column = (-1, *[1] * (x.ndim - 1))
    values = where((phase < length).reshape(column), values, 2 * x[-1:] - values)
    return values + turns.reshape(column).astype(x.dtype) * 2 * (x[-1:] - x[:1])


def _border(x: Array, count: int, mode: str, option: Any) -> Array:
    """The entries before the first."""
    shape = (count, *x.shape[1:])
    if mode == "constant":
        return broadcast_to(asarray(np.asarray(option).astype(x.dtype), device=x.device), shape)
    if mode == "linear_ramp":
        steps = arange(count, dtype=dtypes.real_of(dtypes.inexact(x.dtype)), device=x.device)
        ramp = (
            steps.reshape(count, *[1] * (x.ndim - 1))
            * ((x[:1].astype(dtypes.inexact(x.dtype)) - option) / max(count, 1))
            + option
        )
        return (ramp if dtypes.is_inexact(x.dtype) else floor(ramp)).astype(x.dtype)
    value = _STATISTICS[mode](x[:option], axis=0, keepdims=True)
    value = value if dtypes.is_inexact(x.dtype) or value.dtype == x.dtype else rint(value)
    return broadcast_to(value.astype(x.dtype), shape)


def pad(x: Array, /, pad_width: Any, mode: str = "constant", **options: Any) -> Array:
    """`x` with more entries around it, by any of NumPy's named modes and with their options.

    `pad_width` is one count, one `(before, after)`, such a pair for each axis, or a dict by axis.
    """
    if not isinstance(mode, str) or mode not in _OPTIONS:
        raise ValueError(f"pad: mode is one of {', '.join(_OPTIONS)}, not {mode!r}")
    if stray := options.keys() - {_OPTIONS[mode]}:
        raise ValueError(f"pad: mode {mode!r} does not take `{min(stray)}`")
    option = next(iter(options.values()), None if mode in _STATISTICS else 0)
    if mode in ("reflect", "symmetric") and option not in (0, "even", "odd"):
        raise ValueError(f'pad: reflect_type is "even" or "odd", not {option!r}')
    if isinstance(pad_width, dict):
        given = {axis_index("pad", axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(x.ndim)]
    if mode in ("constant", "empty") and np.isscalar(option):
        return padding.pad(x, pad_width, constant_values=cast(Any, option))
    if mode in ("edge", "wrap") or (mode == "reflect" and option != "odd"):
        return padding.pad(x, pad_width, cast(Any, mode))
    widths, result = _pairs("pad_width", pad_width, x.ndim), x
    if not all(type(width) is int and width >= 0 for pair in widths for width in pair):
        raise ValueError(f"pad: widths are whole and not negative, unlike {pad_width!r}")
    for axis, ((before, after), (first, last)) in enumerate(
        zip(widths, _pairs("the option", option, x.ndim), strict=True)
    ):
        if not before + after:
            continue
        if mode != "constant" and not x.shape[axis]:
            raise ValueError(f"pad: mode {mode!r} cannot extend an empty axis of shape {x.shape}")
        rows = moveaxis(result, axis, 0)
        if mode in ("reflect", "symmetric"):
            rows = _mirrored(rows, before, after, mode == "symmetric", option == "odd")
        else:
            end = _border(rows[::-1], after, mode, last)[::-1]
            rows = concat([_border(rows, before, mode, first), rows, end])
        result = moveaxis(rows, 0, axis)
    return x.copy() if result is x else ascontiguousarray(result)
