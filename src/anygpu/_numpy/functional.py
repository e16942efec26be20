"""Applying Python functions to parts of an array."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu._core.array import Array
from anygpu._core.layout import as_shape, axis_index
from anygpu._ops.index.views import expand_dims, moveaxis
from anygpu._ops.map.creation import asarray, empty
from anygpu._ops.operands import beside

__all__ = ["apply_along_axis", "apply_over_axes", "vectorize"]


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Array:
    """`func1d` of each row along an axis, called once for each."""
    x = asarray(arr)
    axis = axis_index("apply_along_axis", axis, x.ndim)
    rows = moveaxis(x, axis, -1)
    if 0 in (outer := rows.shape[:-1]):
        raise ValueError(f"apply_along_axis: shape {x.shape} has no rows")
    result = None
    for index in np.ndindex(outer):
        value = beside("apply_along_axis", x, func1d(rows[index], *args, **kwargs))
        if result is None:
            result = empty(outer + value.shape, value.dtype, device=x.device)
        result[(*index, ...)] = value
    assert result is not None
    made = range(result.ndim - len(outer))
    return moveaxis(result, tuple(len(outer) + i for i in made), tuple(axis + i for i in made))


def apply_over_axes(func: Callable[[Array, int], Array], a: Any, axes: Any) -> Array:
    """`func(a, axis)` for each axis in turn, keeping the axes that it removes."""
    x = asarray(a)
    for axis in (axis_index("apply_over_axes", each, x.ndim) for each in as_shape(axes)):
        result = func(x, axis)
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError(f"apply_over_axes: the function made {result.shape} of {x.shape}")
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x


def vectorize(pyfunc: Callable[..., Any] | None = None, *options: Any, **keywords: Any) -> Any:
    """NumPy's: Python calls `pyfunc` for each element, **on the host**. For speed, see `kernel`."""
    if pyfunc is None:
        return lambda function: vectorize(function, *options, **keywords)
    looped = np.vectorize(pyfunc, *options, **keywords)

    def read(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, Array) else value

    @functools.wraps(pyfunc)
    def call(*arguments: Any, **named: Any) -> Any:
        device = next(
            (x.device for x in (*arguments, *named.values()) if isinstance(x, Array)), None
        )
        result = looped(*map(read, arguments), **{key: read(x) for key, x in named.items()})
        if isinstance(result, tuple):
            return tuple(asarray(each, device=device) for each in result)
        return asarray(result, device=device)

    return call
