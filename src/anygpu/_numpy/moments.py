"""Measures of spread: ranges, variances and standard deviations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anygpu._autodiff.elementwise import with_gradients, with_slopes
from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Input, Number
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.complexes import Complex
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.mapping import mapped
from anygpu._ops.reduce import reduction
from anygpu._ops.reduce.reduction import Axes, Over, inexact_dtype
from anygpu.lang import isnan, select, sqrt


def ptp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The greatest value less the least."""
    return reduction.max(x, axis, keepdims=keepdims) - reduction.min(x, axis, keepdims=keepdims)


def squared_distance(value: Any, centre: Any) -> Any:
    gap = value - centre
    return gap.real * gap.real + gap.imag * gap.imag if isinstance(gap, Complex) else gap * gap


def _variance(squares: Any, freedom: Any) -> Any:
    over_zero = select(isnan(freedom) | (squares <= 0), math.nan, squares + math.inf)
    return select(freedom > 0, squares / freedom, over_zero)


def _deviation(squares: Any, freedom: Any) -> Any:
    return sqrt(_variance(squares, freedom))


def _deviation_slope(squares: Array, freedom: Any) -> Array:
    """Of equal values it is 0, as in PyTorch."""
    return where(squares == 0, 0, 0.5 * (where(squares == 0, 1, squares) * freedom) ** -0.5)


with_gradients(squared_distance, lambda g, x, c: 2 * g * (x - c), lambda g, x, c: 2 * g * (c - x))
with_gradients(_variance, lambda g, _, freedom: g / freedom)
with_slopes(_deviation, _deviation_slope)


def correction_of(name: str, correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"{name}: `correction` and `ddof` mean the same, so pass only one")
    return correction or ddof


def dispersion(
    over: Over,
    x: Array,
    centre: Array,
    freedom: Array | Number,
    square: Callable[..., Any],
    root: bool,
) -> Array:
    """The variance, or its root. A second pass keeps it accurate."""
    values = terms.converted(Input(x), centre.dtype)
    squares = Call(square, (values, over.spread(centre)), dtypes.real_of(centre.dtype))
    finish = _deviation if root else _variance
    dtype = dtypes.real_of(inexact_dtype(x))
    return over.shaped(
        mapped(over.name, finish, dtype, over.fold("sum", squares, math.nan), freedom)
    )


def _about_the_mean(over: Over, x: Array, correction: float, ddof: float, *, root: bool) -> Array:
    wide = dtypes.widened(inexact_dtype(x))
    freedom = over.count - correction_of(over.name, correction, ddof)
    centre = over.total(x, wide, mean=True)
    return dispersion(
        over, x, centre, Number(float(freedom), dtypes.real_of(wide)), squared_distance, root
    )


@launch_cached
def var(
    x: Array,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """The variance, over the count less `correction` (or `ddof`), or over 0 if that is more."""
    return _about_the_mean(Over.of("var", x, axis, keepdims), x, correction, ddof, root=False)


@launch_cached
def std(
    x: Array,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Array:
    """The standard deviation: the root of `var`."""
    return _about_the_mean(Over.of("std", x, axis, keepdims), x, correction, ddof, root=True)
