"""Functions of a complex number, with the branch cuts and special cases of C."""

from __future__ import annotations

import math
from typing import Any

from anygpu import lang
from anygpu._core.complexes import Complex, choose
from anygpu.lang import _exponential as plain
from anygpu.lang import _reals as reals
from anygpu.lang import copysign, fma, isinf, isnan, select
from anygpu.lang._angles import sin_cos
from anygpu.lang._floats import (
    format_of,
    greater,
    isfinite,
    iszero,
    ldexp,
    lesser,
    like,
    negated_if,
    signbit,
    two_to,
)
from anygpu.lang._reals import LARGE, atan2, exp_times, hypot, normalised

_SATURATED = 20.0  # from here on, exp(-x) is lost beside exp(x)


def has_nan(z: Complex) -> Any:
    return isnan(z.real) | isnan(z.imag)


def has_inf(z: Complex) -> Any:
    return isinf(z.real) | isinf(z.imag)


def _swapped(z: Complex) -> Complex:
    return Complex(z.imag, z.real)


def _is_far(z: Complex) -> Any:
    return has_inf(z) | ~has_nan(z) & (greater(abs(z.real), abs(z.imag)) > LARGE)


def magnitude(z: Complex) -> Any:
    return hypot(*z)


def sign(z: Complex) -> Complex:
    x, y, _ = normalised(*z)
    size = select(has_nan(z), math.nan, lang.sqrt(fma(x, x, y * y)))
    result: Complex = choose(size == 0.0, Complex(size, size), Complex(x, y) / size)
    return result


def sqrt(z: Complex) -> Complex:
    a, b = z
    x, y, k = normalised(a, b)
    wide = lang.sqrt(0.5 * (abs(x) + lang.sqrt(fma(x, x, y * y)))) * two_to(k >> 1, format_of(a))
    wide = select(isinf(a), math.inf, select(has_nan(z), math.nan, wide))
    narrow = select(has_nan(z), math.nan, select(wide == 0.0, 0.0, abs(b) / (2.0 * wide)))
    real, imag = select(a < 0.0, narrow, wide), select(a < 0.0, wide, narrow)
    return Complex(select(isinf(b), math.inf, real), select(isinf(b), b, copysign(imag, b)))


def _log(z: Complex, excess: Any) -> Complex:
    """`excess` is `abs(z)² - 1`, which keeps the digits of a small real part."""
    x, y, k = normalised(*z)
    doubled = select(abs(excess) < 0.5, plain.log1p(excess), plain.log(fma(x, x, y * y), 2 * k))
    real = select(has_inf(z), math.inf, select(has_nan(z), math.nan, 0.5 * doubled))
    return Complex(real, atan2(z.imag, z.real))


def log(z: Complex) -> Complex:
    large, small = greater(abs(z.real), abs(z.imag)), lesser(abs(z.real), abs(z.imag))
    return _log(z, fma(large - 1.0, large + 1.0, small * small))


def log1p(z: Complex) -> Complex:
    return _log(z + 1.0, fma(z.real, 2.0 + z.real, z.imag * z.imag))


def log2(z: Complex) -> Complex:
    return log(z) * (1 / math.log(2))


def log10(z: Complex) -> Complex:
    return log(z) * (1 / math.log(10))


def _rotated(size: Any, angle: Any, sine: Any, cosine: Any) -> Complex:
    """`exp(size)`, turned by an angle of that sine and cosine."""
    real, imag = exp_times(size, cosine), exp_times(size, sine)
    lost = isinf(size) & ~isfinite(angle)
    real = select(lost, greater(size, 0.0), real)
    return Complex(real, select(iszero(angle), angle, select(lost & signbit(size), 0.0, imag)))


def exp(z: Complex) -> Complex:
    return _rotated(*z, *sin_cos(z.imag))


def expm1(z: Complex) -> Complex:
    sine, cosine = sin_cos(z.imag)
    real, imag = _rotated(*z, sine, cosine)
    sag = select(cosine > 0.0, sine * sine / (1.0 + cosine), 1.0 - cosine)
    near = plain.expm1(z.real) * cosine - sag
    return Complex(select(abs(z.real) < 1.0, select(iszero(near), 0.0, near), real - 1.0), imag)


def power(base: Complex, exponent: Complex) -> Complex:
    zero, one = like(base.real, 0.0), like(base.real, 1.0)
    of_zero = select(exponent.real > 0.0, zero, math.nan)
    general = choose(base == 0.0, Complex(of_zero, of_zero), exp(exponent * log(base)))
    result: Complex = choose(exponent == 0.0, Complex(one, zero), general)
    return result


def _sinh_cosh_times(x: Any, first: Any, second: Any) -> tuple[Any, Any]:
    sine, cosine = reals.sinh_cosh(x)
    far = abs(x) > _SATURATED
    return (
        select(far, negated_if(signbit(x), exp_times(abs(x), first, -1)), sine * first),
        select(far, exp_times(abs(x), second, -1), cosine * second),
    )


def sinh(z: Complex) -> Complex:
    a, b = z
    sine, cosine = sin_cos(b)
    real, imag = _sinh_cosh_times(a, cosine, sine)
    kept = ~isfinite(b) & (iszero(a) | isinf(a))
    return Complex(select(kept, a, real), select(iszero(b), b, imag))


def cosh(z: Complex) -> Complex:
    a, b = z
    imag, real = _sinh_cosh_times(a, *sin_cos(b))
    imag = select(iszero(b), negated_if(signbit(a), b), select(iszero(a) & ~isfinite(b), 0.0, imag))
    return Complex(select(isinf(a) & ~isfinite(b), math.inf, real), imag)


def tanh(z: Complex) -> Complex:
    a, b = z
    sine, cosine = sin_cos(b)
    odd, even = reals.sinh_cosh(a)
    near = Complex(odd * even, sine * cosine) / fma(odd, odd, cosine * cosine)
    far = Complex(copysign(like(a, 1.0), a), exp_times(-2.0 * abs(a), sine * cosine, 2))
    real, imag = choose(isinf(a) | isfinite(b) & (abs(a) > _SATURATED), far, near)
    flat = iszero(b) | isinf(a)
    return Complex(select(iszero(a), a, real), select(flat, copysign(like(b, 0.0), b), imag))


def sin(z: Complex) -> Complex:
    return _swapped(sinh(_swapped(z)))


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tan(z: Complex) -> Complex:
    return _swapped(tanh(_swapped(z)))


def _arcs(z: Complex) -> tuple[Any, Any, Any]:
    """The real parts of `asin` and `acos`, and the former's imaginary one, by Kahan's formulas."""
    a, b = z
    left, right, far = sqrt(Complex(1.0 - a, -b)), sqrt(z + 1.0), _is_far(z)
    across = left.real * right.real - left.imag * right.imag
    sine = atan2(a, select(far, abs(b), across))
    cosine = atan2(select(far, abs(b), left.real), select(far, a, right.real))
    height = select(far, magnitude(z * 0.5), left.real * right.imag - left.imag * right.real)
    imag = abs(reals.asinh(height)) + select(far, like(a, math.log(2)), 0.0)
    cosine = select(iszero(a), math.pi / 2, select(far, cosine, 2.0 * cosine))
    return select(iszero(a), a, sine), cosine, copysign(imag, b)


def asin(z: Complex) -> Complex:
    real, _, imag = _arcs(z)
    return Complex(real, imag)


def acos(z: Complex) -> Complex:
    _, real, imag = _arcs(z)
    return Complex(real, negated_if(True, imag))


def asinh(z: Complex) -> Complex:
    return _swapped(asin(_swapped(z)))


def acosh(z: Complex) -> Complex:
    _, angle, size = _arcs(z)
    return Complex(abs(size), copysign(angle, z.imag))


def atanh(z: Complex) -> Complex:
    a, b = z
    x = abs(a)
    nearer, farther = hypot(1.0 - x, b), hypot(1.0 + x, b)
    doubled = plain.log1p(4.0 * x / (nearer * (nearer + farther)))
    doubled = select(nearer < 1 / LARGE**2, math.log(2) - plain.log(nearer), doubled)
    near = Complex(doubled, atan2(2.0 * b, (1.0 - x) * (1.0 + x) - b * b)) * 0.5
    u, v, k = normalised(x, b)
    p, q = (select(has_inf(z), 0.0, ldexp(part / fma(u, u, v * v), -k)) for part in (u, v))
    far = Complex(p, select(isnan(b), b, math.pi / 2 - abs(q)))
    real, imag = choose(_is_far(z), far, near)
    return Complex(select(iszero(a), a, copysign(real, a)), copysign(imag, b))


def atan(z: Complex) -> Complex:
    return _swapped(atanh(_swapped(z)))
