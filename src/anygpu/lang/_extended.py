"""Floats with half as many bits again, for the few steps that would otherwise lose digits.

A head holds half of a format's bits, so the product of two is exact with or without a fused
multiply-add, which no graphics API promises.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

from anygpu.lang._floats import Format, bits_of, fma, format_of
from anygpu.lang._types import bitcast


def pieces(value: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `value`. All but the last have only `bits` bits."""
    found = []
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(value)
        found.append(math.ldexp(round(mantissa * 2**bits), exponent - bits))
        value -= Fraction(found[-1])
    return [*found, float(value)]


def _head_bits(form: Format) -> int:
    return (form.fraction + 1) // 2


def head_of(x: Any) -> Any:
    form = format_of(x)
    dropped = form.fraction + 1 - _head_bits(form)
    return bitcast(bits_of(x) & (1 << form.width) - (1 << dropped), form.element)


class Extended(NamedTuple):
    """`head + tail`, both finite."""

    head: Any
    tail: Any

    @staticmethod
    def of(x: Any) -> Extended:
        return Extended(head_of(x), x - head_of(x))

    @staticmethod
    def constant(value: Fraction, form: Format) -> Extended:
        return Extended(*map(form.element, pieces(value, _head_bits(form), 2)))

    @staticmethod
    def joined(large: Any, small: Any) -> Extended:
        head = head_of(large + small)
        return Extended(head, (large - head) + small)

    def rounded(self) -> Any:
        return self.head + self.tail

    def times(self, other: Extended) -> Extended:
        rest = fma(self.tail, other.rounded(), self.head * other.tail)
        head = head_of(fma(self.head, other.head, rest))
        return Extended(head, fma(self.head, other.head, -head) + rest)

    def plus(self, smaller: Extended) -> Extended:
        """`self` may also be zero."""
        rest = self.tail + smaller.tail
        head = head_of(self.head + smaller.head + rest)
        return Extended(head, ((self.head - head) + smaller.head) + rest)

    def over(self, other: Extended) -> Extended:
        inverse = 1.0 / other.rounded()
        head = head_of(self.rounded() * inverse)
        left = fma(-head, other.tail, fma(-head, other.head, self.head) + self.tail)
        return Extended(head, left * inverse)
