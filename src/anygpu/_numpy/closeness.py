"""Whether arrays are equal, or nearly."""

from __future__ import annotations

from typing import Any

from anygpu._compiler.terms import Number
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.map.creation import full
from anygpu._ops.map.mapping import is_nan, mapped
from anygpu._ops.operands import arrays_of, compared_dtype
from anygpu._ops.reduce import reduction
from anygpu.lang import isinf, isnan


def _equal(a: Any, b: Any, equal_nan: Any) -> Any:
    return (a == b) & ~is_nan(a) & ~is_nan(b) | equal_nan & is_nan(a) & is_nan(b)


def _within(gap: Any, size: Any, rtol: Any, atol: Any) -> Any:
    return (gap <= atol + rtol * size) & ~isinf(size) & ~isnan(gap)


def _close_reals(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    return _within(abs(a - b), abs(b), rtol, atol) | _equal(a, b, equal_nan)


def isclose(
    a: Any, b: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, for each pair. Equal infinities are close."""
    # A Python number takes the array's dtype, as in `a == b`.
    if isinstance(a, Array) and dtypes.is_inexact(a.dtype) and type(b) in (int, float):
        b = full((), b, a.dtype, device=a.device)
    elif isinstance(b, Array) and dtypes.is_inexact(b.dtype) and type(a) in (int, float):
        a = full((), a, b.dtype, device=b.device)
    a, b = arrays_of("isclose", a, b)
    common = compared_dtype(a, b)
    dtype = dtypes.widened(common) if dtypes.is_inexact(common) else dtypes.float64
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    bounds = [Number(float(bound), dtypes.real_of(dtype)) for bound in (rtol, atol)]
    nan = Number(bool(equal_nan), dtypes.bool_)
    if dtypes.is_float(dtype):
        return mapped("isclose", _close_reals, dtypes.bool_, a, b, *bounds, nan)
    same = mapped("isclose", _equal, dtypes.bool_, a, b, nan)
    return same | mapped("isclose", _within, dtypes.bool_, abs(a - b), abs(b), *bounds)


def allclose(
    a: Any, b: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether all pairs are close. This waits for the device; under `jit`, use `isclose`."""
    return bool(reduction.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a: Any, b: Any, /, equal_nan: bool = False) -> bool:
    """Whether the shapes and all the values are the same. This waits for the device."""
    a, b = arrays_of("array_equal", a, b)
    if a.shape != b.shape:
        return False
    if not dtypes.is_inexact(a.dtype) and not dtypes.is_inexact(b.dtype):
        return bool(reduction.all(a == b))
    dtype = compared_dtype(a, b)
    a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    nan = Number(bool(equal_nan), dtypes.bool_)
    return bool(reduction.all(mapped("array_equal", _equal, dtypes.bool_, a, b, nan)))
