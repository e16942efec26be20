"""Real and complex numbers inside kernels, so that each kernel is written once for both."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from anygpu.lang import (
    Vector,
    bitcast,
    clamp,
    f32,
    f64,
    fma,
    i32,
    isinf,
    isnan,
    select,
    sqrt,
    u32,
    u64,
    workgroup_sum,
)
from anygpu.lang._ir import Type


class Precision(NamedTuple):
    kind: Any
    bits: Any
    mantissa: int
    bias: int

    @property
    def epsilon(self) -> float:
        return 2.0**-self.mantissa

    @property
    def negligible(self) -> float:
        """Beside 1, and yet so large that what underflows is negligible beside it."""
        return 2.0 ** (self.mantissa + 8 - self.bias)


def precision_of(value: Any) -> Precision:
    return Precision(f64, u64, 52, 1023) if value.type is Type.F64 else Precision(f32, u32, 23, 127)


def larger(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def is_finite(value: Any) -> Any:
    return ~(isnan(value) | isinf(value))


def exponent_of(size: Any) -> Any:
    """Of a number that is not negative, kept where both the power and its inverse are normal."""
    _, bits, mantissa, bias = precision_of(size)
    return clamp((i32(bitcast(size, bits) >> mantissa) & 2 * bias + 1) - bias, 2 - bias, bias - 2)


def two_to(exponent: Any, like: Any) -> float:
    kind, bits, mantissa, bias = precision_of(like)
    power: float = bitcast(bits(exponent + bias) << mantissa, kind)
    return power


def shrinking(size: Any) -> float:
    """The power of two that brings `size` near 1."""
    return two_to(-exponent_of(size), size)


def restoring(size: Any) -> float:
    """The inverse of `shrinking`, or NaN if `size` is not finite."""
    return select(is_finite(size), two_to(exponent_of(size), size), math.nan)


class Number(tuple[Any, ...]):
    """One part if it is real, and two if complex. A plain real goes to the right of `*` and `/`."""

    __slots__ = ()

    @property
    def real(self) -> Any:
        return self[0]

    def of(self, real: Any) -> Number:
        """A real value as a number of this kind."""
        kind = precision_of(self[0]).kind
        return Number([kind(real), kind(0)][: len(self)])

    def conj(self) -> Number:
        return Number([self[0], *(-part for part in self[1:])])

    def square(self) -> Any:
        """Of the absolute value."""
        return self[0] * self[0] if len(self) == 1 else fma(self[0], self[0], self[1] * self[1])

    def size(self) -> Any:
        """The larger part, or infinity for NaN: near the absolute value, and cannot overflow."""
        sizes = [select(isnan(part), math.inf, abs(part)) for part in self]
        return sizes[0] if len(self) == 1 else larger(*sizes)

    def absolute(self) -> Any:
        if len(self) == 1:
            return abs(self[0])
        size = self.size()
        return sqrt((self * shrinking(size)).square()) * two_to(exponent_of(size), size)

    def phase(self) -> Number:
        """The number over its absolute value, and 1 for zero."""
        if len(self) == 1:
            return self.of(select(self[0] < 0, -1.0, 1.0))
        near_one = self * shrinking(self.size())
        length: float = sqrt(near_one.square())
        return (near_one / length).where(self.size() > 0, self.of(1))

    def where(self, condition: Any, otherwise: Number | None = None) -> Number:
        """This number if the condition holds, else the other one or zero."""
        pairs = zip(self, otherwise or self.of(0), strict=True)
        return Number(select(condition, a, b) for a, b in pairs)

    def __neg__(self) -> Number:
        return Number(-part for part in self)

    def __add__(self, other: Number) -> Number:  # type: ignore[override]
        return Number(a + b for a, b in zip(self, other, strict=True))

    def __sub__(self, other: Number) -> Number:
        return Number(a - b for a, b in zip(self, other, strict=True))

    def __mul__(self, other: Any) -> Number:
        if not isinstance(other, Number):
            return Number(part * other for part in self)
        if len(self) == 1:
            return Number([self[0] * other[0]])
        (a, b), (c, d) = self, other
        return Number([fma(a, c, -(b * d)), fma(a, d, b * c)])

    def plus(self, first: Number, second: Number) -> Number:
        """`self + first * second`, fused."""
        if len(self) == 1:
            return Number([fma(first[0], second[0], self[0])])
        (a, b), (c, d) = first, second
        return Number([fma(a, c, fma(-b, d, self[0])), fma(a, d, fma(b, c, self[1]))])

    def __truediv__(self, other: Any) -> Number:
        if not isinstance(other, Number):
            return Number(part / other for part in self)
        return Divisor.of(other).into(self)


def workgroup_totals(numbers: list[Number]) -> list[Number]:
    parts = len(numbers[0])
    sums = list(workgroup_sum(Vector(part for number in numbers for part in number)))
    return [Number(sums[i : i + parts]) for i in range(0, len(sums), parts)]


class Divisor(NamedTuple):
    """Divides many numbers cheaply. A quotient that can be exact is, which a GPU's own is not."""

    scale: float
    value: Number
    inverse: Number

    @staticmethod
    def of(number: Number) -> Divisor:
        scale = shrinking(number.size())
        value = number * scale
        inverse = Number([1 / value[0]]) if len(value) == 1 else value.conj() / value.square()
        return Divisor(scale, value, inverse)

    def into(self, number: Number) -> Number:
        scaled = number * self.scale
        rough = scaled * self.inverse
        refined = rough.plus(scaled.plus(-rough, self.value), self.inverse)
        return refined.where(is_finite(refined[0]), rough)


class Reflector(NamedTuple):
    """The adjoint of `1 - tau v v*` takes a vector to `(beta, 0, ...)`, with LAPACK's signs.

    `v` is 1, and then the vector's tail times `scale`.
    """

    beta: Number
    tau: Number
    scale: Number

    @staticmethod
    def of(head: Number, tail: Any) -> Reflector:
        """`tail` is the sum of the other squares, in a matrix that was scaled to about 1."""
        rest = tail if len(head) == 1 else fma(head[1], head[1], tail)
        needed = ~(rest <= precision_of(tail).negligible)
        length = sqrt(head.square() + tail)
        beta = head.of(select(needed, select(head.real < 0, length, -length), head.real))
        return Reflector(
            beta, ((beta - head) / beta).where(needed), (head.of(1) / (head - beta)).where(needed)
        )
