"""Sines and cosines of one f32 or f64. Drivers promise nothing beyond ±π, and have none for f64."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

from anygpu.lang._extended import pieces
from anygpu.lang._floats import (
    bits_of,
    fma,
    format_of,
    isfinite,
    negated_if,
    rint,
    select,
    series,
    signbit,
    size_bits,
)
from anygpu.lang._interpreter import helper
from anygpu.lang._packed import mul_high
from anygpu.lang._soft_float import wide_product
from anygpu.lang._types import f32, i32

_EIGHTH_SQUARED = 0.62  # (π / 4)²


@functools.cache
def exact_pi() -> Fraction:
    """To 1,400 bits, by Machin's formula."""
    one = 1 << 1420

    def inverse_arctan(q: int) -> int:
        return sum((-1) ** n * (one // ((2 * n + 1) * q ** (2 * n + 1))) for n in range(310))

    return Fraction(16 * inverse_arctan(5) - 4 * inverse_arctan(239), one)


def sin_cos_in_quadrant(angle: Any, quadrant: Any) -> tuple[Any, Any]:
    """Of `angle`, at most π/4 in size, plus whole quarter turns."""
    square = angle * angle
    odd_terms = series(square, lambda n: -((-1) ** n) / math.factorial(2 * n + 3), _EIGHTH_SQUARED)
    sine = fma(angle * square, odd_terms, angle)
    cosine = series(square, lambda n: (-1) ** n / math.factorial(2 * n), _EIGHTH_SQUARED * 1.1)
    odd = quadrant & 1 != 0
    sine, cosine = select(odd, cosine, sine), select(odd, sine, cosine)
    return select(quadrant & 2 != 0, -sine, sine), select((quadrant + 1) & 2 != 0, -cosine, cosine)


def sin_cos_of_phase(phase: Any) -> tuple[float, float]:
    """The sine and cosine of a u32 that counts 2^-32 turns."""
    quadrant = (phase + (1 << 29)) >> 30
    return sin_cos_in_quadrant(f32(i32(phase - (quadrant << 30))) * (math.tau / 2**32), quadrant)


def sin_cos_pi(x: Any) -> tuple[Any, Any]:
    """Of a finite `x` times π, which is never rounded."""
    within = x - 2.0 * rint(0.5 * x)
    quadrant = rint(2.0 * within)
    return sin_cos_in_quadrant(fma(quadrant, -0.5, within) * math.pi, i32(quadrant))


def _high_product(a: Any, b: Any) -> Any:
    return mul_high(a, b) if a.type.size == 4 else wide_product(a, b)[0]


def _turn_bits(skipped: Any, x: Any) -> list[Any]:
    """Three words of 1 / 2π, from `skipped` bits on. The count starts a word before the point."""
    form = format_of(x)
    width, stages = form.width, ((form.bias + form.width) // form.width).bit_length()
    count = (form.bias + form.width) // width + 4
    digits = int(2 ** (width * (count - 1)) / (2 * exact_pi()))
    words = [form.unsigned(digits >> width * i) for i in reversed(range(count))]
    for step in (1 << stage for stage in reversed(range(stages))):
        moved = skipped & step * width != 0
        words = [
            select(moved, words[i + step], word) if i + step < len(words) else word
            for i, word in enumerate(words[: step + 3])
        ]
    shift = skipped & width - 1
    return [words[i] << shift | words[i + 1] >> 1 >> (width - 1 - shift) for i in range(3)]


def _reduced_exactly(x: Any) -> tuple[Any, Any]:
    """For `abs(x)` above 1: its fraction of a turn, in two words of fixed point."""
    form = format_of(x)
    width, leading = form.width, 1 << form.fraction
    mantissa = bits_of(x) & leading - 1 | leading
    exponent = i32(size_bits(x) >> form.fraction) - (form.bias + form.fraction)
    first, second, third = _turn_bits(exponent + width, x)
    low = mantissa * second + _high_product(mantissa, third)
    carry = form.unsigned(low < mantissa * second)
    # The low word is read as signed, so that the two never cancel.
    high = mantissa * first + _high_product(mantissa, second) + carry + (low >> width - 1)
    quadrant = (high + (1 << width - 3)) >> width - 2
    coarse, fine = (form.element(form.signed(w)) for w in (high - (quadrant << width - 2), low))
    return fma(fine, 2.0**-width, coarse) * (math.tau / 2**width), i32(quadrant)


@helper
def _reduced(size: Any) -> tuple[Any, Any]:
    """What is left of an angle after whole quarter turns, and how many those are."""
    form = format_of(size)
    spare = 10 if form.width == 32 else 20  # bits of the count, in exact products
    if size > 1.5 * 2**spare:
        return _reduced_exactly(size)
    quadrant = rint(size * (2 / math.pi))
    for piece in pieces(exact_pi() / 2, form.fraction + 1 - spare, 4):
        size = fma(quadrant, -piece, size)
    return size, i32(quadrant)


def sin_cos(x: Any) -> tuple[Any, Any]:
    sine, cosine = sin_cos_in_quadrant(*_reduced(abs(x)))
    finite = isfinite(x)
    return select(finite, negated_if(signbit(x), sine), math.nan), select(finite, cosine, math.nan)
