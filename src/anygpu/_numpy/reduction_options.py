"""NumPy's `where=`, `initial=` and `dtype=`, for the functions whose signatures lack them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._numpy.moments import std, var
from anygpu._numpy.nan import nanmean, nanstd, nanvar
from anygpu._numpy.numeric import isnan
from anygpu._ops.index.views import broadcast_to
from anygpu._ops.map import arithmetic
from anygpu._ops.map.creation import asarray, full
from anygpu._ops.map.ufuncs import Binary, mask_of
from anygpu._ops.operands import arrays_of
from anygpu._ops.reduce import reduction
from anygpu._ops.reduce.reduction import Over

Function = Callable[..., Array]

# With the value that changes nothing, if there is one, and the ufunc that takes in `initial`.
_FOLDS: dict[str, tuple[int | None, Binary]] = {
    "sum": (0, arithmetic.add),
    "prod": (1, arithmetic.multiply),
    "max": (None, arithmetic.maximum),
    "min": (None, arithmetic.minimum),
    "any": (0, arithmetic.maximum),
    "all": (1, arithmetic.minimum),
}
_MOMENTS: dict[str, tuple[Function, Function]] = {
    "mean": (reduction.mean, nanmean),
    "var": (var, nanvar),
    "std": (std, nanstd),
}
_JOINS = frozenset({"concat", "stack", "hstack", "vstack"})


def _further_options(name: str) -> tuple[str, ...]:
    """Those that `with_options` adds to our function of this name."""
    plain = name.removeprefix("nan")
    if plain in _FOLDS:
        return ("where",) if plain in ("any", "all") else ("where", "initial")
    if plain in _MOMENTS:
        return ("where", "dtype")
    return ("dtype",) if name in _JOINS else ()


def replaced(name: str, x: Array, where: Any, other: Any) -> Array:
    """`x`, with `other` wherever the mask, which broadcasts to it, is false."""
    mask = broadcast_to(mask_of(name, x, where), x.shape)
    return arithmetic.where(mask, x, asarray(other, x.dtype, device=x.device))


def _fold(
    function: Function,
    x: Array,
    axis: Any = None,
    *,
    where: Any = True,
    initial: Any = None,
    **options: Any,
) -> Array:
    name = function.__name__
    neutral, combine = _FOLDS[name.removeprefix("nan")]
    if neutral is None and initial is None:
        raise ValueError(f"{name}: `where` may leave no value, so it needs `initial`")
    if where is not True:
        x = replaced(name, x, where, initial if neutral is None else neutral)
    if neutral is None:
        over = Over.of(name, x, axis, options.get("keepdims", False))
        if not over.count:
            return full(over.result, initial, x.dtype, device=x.device)
        x = replaced(name, x, ~isnan(x), initial) if name.startswith("nan") else x
    result = function(x, axis, **options)
    if initial is None:
        return result
    return combine(result, asarray(initial, result.dtype, device=x.device))


def _moment(
    name: str, x: Array, axis: Any = None, *, where: Any = True, dtype: Any = None, **options: Any
) -> Array:
    plain, without_nan = _MOMENTS[name.removeprefix("nan")]
    if dtype is not None and not dtypes.is_inexact(dtypes.as_dtype(dtype)):
        raise TypeError(f"{name}: dtype is a float or complex one, not {dtypes.as_dtype(dtype)}")
    x = x.astype(dtypes.inexact(x.dtype) if dtype is None else dtype, copy=False)
    if where is True:
        return (without_nan if name.startswith("nan") else plain)(x, axis, **options)
    result = without_nan(replaced(name, x, where, math.nan), axis, **options)
    if name.startswith("nan"):
        return result
    chosen = replaced(name, isnan(x), where, False)
    has_nan = reduction.any(chosen, axis, keepdims=options.get("keepdims", False))
    return arithmetic.where(has_nan, math.nan, result)


def _joined(function: Function, arrays: Any, *rest: Any, dtype: Any, **options: Any) -> Array:
    parts = [x.astype(dtype, copy=False) for x in arrays_of(function.__name__, *arrays)]
    return function(parts, *rest, **options)


def with_options(function: Function, further: Iterable[str] = (), label: str = "") -> Function:
    """`function` with NumPy's further options. Those asked for that it cannot take are refused."""
    name = function.__name__
    for option in set(further).difference(_further_options(name)):
        raise TypeError(f"{label} on anygpu arrays does not support `{option}`")
    if name in _JOINS:
        return functools.partial(_joined, function)

    def call(x: Any, *rest: Any, **options: Any) -> Array:
        masks = [value for value in options.values() if isinstance(value, Array)]
        x = arrays_of(name, x, *masks[:1])[0]
        if name.removeprefix("nan") in _MOMENTS:
            return _moment(name, x, *rest, **options)
        return _fold(function, x, *rest, **options)

    return call
