"""Floats as a mantissa and a power of two, for products that would overflow on the way."""

from __future__ import annotations

from typing import Any

from anygpu._autodiff.elementwise import with_gradients
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.complexes import Complex
from anygpu._ops.map.mapping import mapped
from anygpu.lang import _floats, clamp, f32, i32, i64, log2, select

LOG_BITS = 24  # after the point, in `fixed_log2`


def _size(x: Any) -> Any:
    """Zeros, infinities and NaN are not scaled, and so count as 1."""
    size = _floats.greater(abs(x.real), abs(x.imag)) if isinstance(x, Complex) else x
    return select(_floats.isfinite(size) & ~_floats.iszero(size), size, 1.0)


def exponent(x: Any) -> Any:
    return _floats.split(_size(x))[1]


def _times_two_to(x: Any, power: Any) -> Any:
    if isinstance(x, Complex):
        return Complex(*(_times_two_to(part, power) for part in x))
    return _floats.ldexp(x, i32(clamp(power, -4096, 4096)))


def mantissa(x: Any) -> Any:
    """Its size, or that of its greater part, is from 1 up to 2."""
    return _times_two_to(x, -exponent(x))


def fixed_log2(x: Any) -> Any:
    """`log2(abs(x))` in fixed point, whose sums do not depend on their grouping."""
    unit = mantissa(x)
    parts = [f32(part) for part in (unit if isinstance(unit, Complex) else [unit])]
    squared = _size(sum(part * part for part in parts))
    return (i64(exponent(x)) << LOG_BITS) + i64(i32(log2(squared) * 2.0 ** (LOG_BITS - 1) + 0.5))


def times_two_to(x: Array, power: Array, dtype: dtypes.DType | None = None) -> Array:
    return mapped("scaling", _times_two_to, x.dtype if dtype is None else dtype, x, power)


with_gradients(_times_two_to, lambda gradient, _, power: times_two_to(gradient, power), None)
with_gradients(
    mantissa,
    lambda gradient, x: times_two_to(gradient, -mapped("scaling", exponent, dtypes.int32, x)),
)
