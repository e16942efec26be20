"""Polynomials of an emulated f64, summed in fixed point: a tenth of the code, and closer."""

from __future__ import annotations

import functools
import hashlib
import math
from fractions import Fraction
from typing import Any

from anygpu.lang import _ir as ir
from anygpu.lang import _routines
from anygpu.lang._packed import mul_high
from anygpu.lang._types import bitcast, f64, i32, i64, u32, u64
from anygpu.lang._values import select

_MIDDLE = 1 << 63  # added to each partial sum, so that all products are unsigned


def _rough_high_product(a: Any, b: Any) -> Any:
    """Too small by 2 at most."""
    a0, a1, b0, b1 = (u32(word) for word in (a, a >> 32, b, b >> 32))
    return u64(a1) * u64(b1) + u64(mul_high(a1, b0)) + u64(mul_high(a0, b1))


@functools.cache
def _horner(terms: tuple[int, ...]) -> ir.Routine:
    def evaluate(bits: Any) -> Any:
        shift: Any = 1022 - i32(bits << 1 >> 53)
        size: Any = select(
            shift < 0, u64(-1), select(shift > 63, 0, (bits << 11 | 1 << 63) >> shift)
        )
        offset, negative = _MIDDLE - (size >> 1), bits >= 1 << 63
        signed = [select(negative, u64(c * (-1) ** n), u64(c)) for n, c in enumerate(terms)]
        total: Any = signed.pop()
        total ^= _MIDDLE
        for term in reversed(signed):
            total = _rough_high_product(total, size) + offset + term
        return i64(total ^ _MIDDLE)

    name = hashlib.sha256(ascii(terms).encode()).hexdigest()[:12]
    return _routines.trace(f"polynomial_{name}", evaluate, [ir.Type.U64])


def unit_polynomial(x: Any, coefficients: list[float]) -> Any:
    """For `abs(x) <= 1`. The error is a few 2**-62 of the sum of the coefficients' sizes."""
    point = 63 - math.frexp(sum(map(abs, coefficients)) * 1.01)[1]
    terms = tuple(round(Fraction(c) * Fraction(2) ** point) for c in coefficients)
    bits: Any = bitcast(x, u64)
    total: Any = _routines.call(_horner(terms), [bits])[0]
    scaled = select(total == 0, 0, bitcast(f64(total), i64) - (point << 52))
    return select(bits << 1 < 0x7FF << 53, bitcast(scaled, f64), math.nan)
