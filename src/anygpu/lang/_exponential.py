"""Exponentials, logarithms and powers of one f32 or f64, to an ULP or two over the whole range.

Drivers have none for f64, and lose digits in f32. These are Taylor series on short ranges, which
need no fitted constants.
"""

from __future__ import annotations

import math
from decimal import Context
from fractions import Fraction
from typing import Any

from anygpu.lang._extended import Extended, pieces
from anygpu.lang._floats import (
    clamp,
    copysign,
    floor,
    fma,
    format_of,
    isfinite,
    isinf,
    isnan,
    iszero,
    ldexp,
    lesser,
    like,
    negated_if,
    rint,
    select,
    series,
    signbit,
    split,
    two_to,
)
from anygpu.lang._types import i32

LN2, LN10 = (Fraction(Context(prec=50).ln(base)) for base in (2, 10))
_ROOT_HALF = math.sqrt(0.5)
_RATIO_SQUARED = 0.0295  # the most of ((m - 1) / (m + 1))², for m from √½ to √2


def _octave_pieces(x: Any, octave: Fraction = LN2) -> list[float]:
    """The first has an exact product with any exponent."""
    return pieces(octave, 15 if format_of(x).width == 32 else 40, 2)


def _beyond_linear(r: Any) -> Any:
    """`(exp(r) - 1 - r) / r²`, up to ½ ln 2."""
    return series(r, lambda n: 1 / math.factorial(n + 2), 0.33)


def exp_parts(x: Any, tail: Any = None) -> tuple[Any, Any]:
    """`p` and the i32 `n` for which `exp(x + tail)` is `(1 + p) * 2**n`. `x` must be bounded."""
    high, low = _octave_pieces(x)
    whole = rint((x if tail is None else x + tail) * (1 / math.log(2)))
    head = fma(whole, -high, x)
    rest = whole * -low if tail is None else fma(whole, -low, tail)
    r = head + rest
    return head + fma(r * r, _beyond_linear(r), rest), i32(whole)


def exp_reach(x: Any) -> float:
    """Past this, `exp` times any normal number is out of range."""
    return 1.4 * format_of(x).bias


def _scaled(p: Any, n: Any) -> Any:
    # Underflow is slow on CPUs, and masked scores would all go through it.
    form = format_of(p)
    return ldexp(select(n < -form.bias - form.fraction, 0.0, 1.0 + p), n)


def exp(x: Any) -> Any:
    reach = exp_reach(x)
    return select(isnan(x), x, _scaled(*exp_parts(clamp(x, -reach, reach))))


def exp_extended(x: Extended) -> Any:
    reach = exp_reach(x.head)
    tail = select(abs(x.head) < reach, x.tail, 0.0)
    return _scaled(*exp_parts(clamp(x.head, -reach, reach), tail))


def exp2(x: Any) -> Any:
    reach = 2.0 * format_of(x).bias
    bounded = clamp(x, -reach, reach)
    r = (bounded - rint(bounded)) * math.log(2)
    return select(isnan(x), x, _scaled(fma(r * r, _beyond_linear(r), r), i32(rint(bounded))))


def expm1(x: Any) -> Any:
    form = format_of(x)
    p, n = exp_parts(clamp(x, -40.0, exp_reach(x)))
    result = ldexp(p + (1.0 - two_to(-lesser(n, 64), form)), n)
    return select(isnan(x) | (abs(x) < form.epsilon / 4), x, result)


def tanh(x: Any) -> Any:
    p, n = exp_parts(2.0 * lesser(abs(x), 20.0))
    scale = two_to(n, format_of(x))
    grown = fma(scale, p, scale - 1.0)
    # Division is not exact on GPUs, and this must reach 1 and never pass it.
    large = grown > 2.0
    ratio = select(large, -2.0, grown) / (grown + 2.0)
    return select(isnan(x), x, copysign(select(large, 1.0 + ratio, ratio), x))


def _log_near_one(f: Any) -> Any:
    """`log(1 + f)`, for `1 + f` from √½ to √2."""
    s = f / (2.0 + f)
    curve = series(s * s, lambda n: 2 / (2 * n + 3), _RATIO_SQUARED * 0.7)
    return fma(-s, fma(-(s * s), curve, f), f)


def _plus_octaves(logarithm: Any, exponent: Any, octave: Fraction = LN2) -> Any:
    high, low = _octave_pieces(logarithm, octave)
    octaves = format_of(logarithm).element(exponent)
    return fma(octaves, high, fma(octaves, low, logarithm))


def _within_domain(x: Any, logarithm: Any) -> Any:
    result = select(signbit(x), math.nan, select(isfinite(x), logarithm, x))
    return select(iszero(x), -math.inf, result)


def log(x: Any, octaves: Any = 0) -> Any:
    """`log(x * 2**octaves)`."""
    mantissa, exponent = split(x, _ROOT_HALF)
    return _within_domain(x, _plus_octaves(_log_near_one(mantissa - 1.0), exponent + octaves))


def log2(x: Any) -> Any:
    mantissa, exponent = split(x, _ROOT_HALF)
    octaves = format_of(x).element(exponent)
    return _within_domain(x, fma(_log_near_one(mantissa - 1.0), 1 / math.log(2), octaves))


def log10(x: Any) -> Any:
    mantissa, exponent = split(x, _ROOT_HALF)
    near = _log_near_one(mantissa - 1.0) * float(1 / LN10)
    return _within_domain(x, _plus_octaves(near, exponent, LN2 / LN10))


def log1p(x: Any) -> Any:
    total = 1.0 + x
    mantissa, exponent = split(total, _ROOT_HALF)
    near = exponent == 0
    lost = select(near | (x > 2.0**60), 0.0, (x - (total - 1.0)) / total)
    result = _plus_octaves(_log_near_one(select(near, x, mantissa - 1.0)) + lost, exponent)
    return select(abs(x) < format_of(x).epsilon / 4, x, _within_domain(total, result))


def log_extended(x: Any) -> Extended:
    """Of a finite `abs(x)` above zero."""
    form = format_of(x)
    mantissa, exponent = split(x, _ROOT_HALF)
    f = mantissa - 1.0
    s = Extended.of(f).over(Extended.joined(like(x, 2.0), f))
    square = s.times(s)
    z = square.rounded()
    third = Extended.constant(Fraction(2, 3), form)
    later = series(z, lambda n: 2 / (2 * n + 5), _RATIO_SQUARED)
    curve = Extended.joined(third.head, fma(z, later, third.tail))
    near = Extended(2.0 * s.head, 2.0 * s.tail).plus(s.times(square).times(curve))
    high, low = _octave_pieces(x)
    octaves = form.element(exponent)
    return Extended.joined(octaves * high, octaves * low).plus(near)


def power(base: Any, exponent: Any) -> Any:
    """With the special cases of C's `pow`."""
    reach = 2.0 ** (format_of(base).fraction + 13)  # the neighbours of 1 are out of range by then
    size = exp_extended(log_extended(base).times(Extended.of(clamp(exponent, -reach, reach))))
    limit = select(isinf(base) ^ signbit(exponent), like(base, math.inf), 0.0)
    extreme = iszero(base) | isinf(base)
    whole = isinf(exponent) | (floor(exponent) == exponent)
    odd = whole & isfinite(exponent) & (floor(exponent * 0.5) != exponent * 0.5)
    result = negated_if(signbit(base) & odd, select(extreme, limit, size))
    undefined = isnan(base) | isnan(exponent) | signbit(base) & ~whole & ~extreme
    is_one = iszero(exponent) | (base == 1.0) & ~isnan(base)
    return select(is_one, 1.0, select(undefined, math.nan, result))
