"""The error function, the normal distribution and their inverses.

The tails all come from one polynomial for `erfc(z) * exp(z²)`, which is fitted on first use.
"""

from __future__ import annotations

import decimal
import functools
import math
from decimal import Decimal
from typing import Any

from anygpu.lang import copysign, fma, isnan, polynomial, select, sqrt
from anygpu.lang._angles import exact_pi
from anygpu.lang._exponential import exp_extended, log, log1p
from anygpu.lang._extended import Extended
from anygpu.lang._floats import format_of, iszero, lesser, series

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)
_PIVOT = 3  # (z - 3) / (z + 3) takes all positive numbers into (-1, 1)


def _exact_scaled_erfc(z: Decimal) -> Decimal:
    root_pi = (Decimal(exact_pi().numerator) / exact_pi().denominator).sqrt()
    if z > 4:
        fraction = z
        for k in range(120, 0, -1):
            fraction = z + k / (2 * fraction)
        return 1 / (root_pi * fraction)
    total, term = Decimal(0), z
    for k in range(1, 140):
        total, term = total + term, term * 2 * z * z / (2 * k + 1)
    return (z * z).exp() - 2 * total / root_pi


@functools.cache
def _tail_polynomial(count: int) -> list[float]:
    """Interpolates `(1 + 2z) * erfc(z) * exp(z²)` at Chebyshev's nodes, in Newton's form."""
    with decimal.localcontext(decimal.Context(prec=60)):
        nodes = [Decimal(math.cos(math.pi * (i + 0.5) / count)) for i in range(count)]
        places = [_PIVOT * (1 + t) / (1 - t) for t in nodes]
        differences = [(1 + 2 * z) * _exact_scaled_erfc(z) for z in places]
        for order in range(1, count):
            for i in reversed(range(order, count)):
                rise = differences[i] - differences[i - 1]
                differences[i] = rise / (nodes[i] - nodes[i - order])
        powers: list[Decimal] = []
        for node, difference in zip(nodes[::-1], differences[::-1], strict=True):
            pairs = zip([difference, *powers], [*powers, Decimal(0)], strict=True)
            powers = [raised - node * kept for raised, kept in pairs]
    return [float(power) for power in powers]


def _scaled_erfc(z: Any) -> Any:
    coefficients = _tail_polynomial(12 if format_of(z).width == 32 else 26)
    return polynomial((z - _PIVOT) / (z + _PIVOT), coefficients) / fma(z, 2.0, 1.0)


def _upper_tail(x: Any, variance: float) -> Any:
    """`erfc(abs(x) / sqrt(2 * variance))`. A rounded square would cost `x²` ULP."""
    size = lesser(abs(x), 64.0)
    square, scale = Extended.of(size).times(Extended.of(size)), -0.5 / variance
    decay = exp_extended(Extended(square.head * scale, square.tail * scale))
    return select(isnan(x), x, _scaled_erfc(size * math.sqrt(-scale)) * decay)


def _central_erf(x: Any, reach: float) -> Any:
    def coefficient(n: int) -> float:
        return 2 / _ROOT_PI * math.pow(-1, n) / (math.factorial(n) * (2 * n + 1))

    return x * series(x * x, coefficient, reach**2)


def erf(x: Any) -> Any:
    return copysign(select(abs(x) < 1.0, _central_erf(x, 1), 1.0 - _upper_tail(x, 0.5)), x)


def _complement(x: Any, variance: float) -> Any:
    tail, z = _upper_tail(x, variance), x * math.sqrt(0.5 / variance)
    return select(abs(z) < 0.5, 1.0 - _central_erf(z, 0.5), select(x < 0.0, 2.0 - tail, tail))


def erfc(x: Any) -> Any:
    return _complement(x, 0.5)


def ndtr(x: Any) -> Any:
    return 0.5 * _complement(-x, 1.0)


def log_ndtr(x: Any) -> Any:
    below = fma(-0.5 * x, x, log(0.5 * _scaled_erfc(lesser(abs(x), 2.0**60) * _ROOT_HALF)))
    return select(x < 0.0, below, log1p(-0.5 * _upper_tail(x, 1.0)))


@functools.cache
def _inverse_term(k: int) -> float:
    """The recurrence for the Maclaurin series of `erfinv`."""
    products = (_inverse_term(m) * _inverse_term(k - 1 - m) for m in range(k))
    return math.fsum(p / ((m + 1) * (2 * m + 1)) for m, p in enumerate(products)) if k else 1.0


def _inverse(y: Any, tail: Any) -> Any:
    """`erfinv(y)`, given `1 - abs(y)` with all its digits."""

    def coefficient(k: int) -> float:
        return _inverse_term(k) / (2 * k + 1) * (_ROOT_PI / 2) ** (2 * k + 1)

    # Winitzki's estimate is within 0.4%, and each of Halley's steps triples the digits.
    wanted, spread = log(tail), log(tail * (2.0 - tail))
    middle = fma(spread, 0.5, 2 / (math.pi * 0.147))
    z = sqrt(sqrt(fma(middle, middle, spread * (-1 / 0.147))) - middle)
    for _ in range(format_of(y).width // 32):
        scaled = _scaled_erfc(z)
        step = (fma(-z, z, -wanted) + log(scaled)) * scaled * (_ROOT_PI / 2)
        z += step / fma(step, 1 / _ROOT_PI / scaled - z, 1.0)
    z = select(abs(y) <= 0.6, y * series(y * y, coefficient, 0.37), z)
    result = copysign(select(iszero(tail), math.inf, z), y)
    return select((tail < 0.0) | isnan(y), math.nan, result)


def erfinv(y: Any) -> Any:
    return _inverse(y, 1.0 - abs(y))


def ndtri(p: Any) -> Any:
    return _inverse(fma(p, 2.0, -1.0), 2.0 * lesser(p, 1.0 - p)) * math.sqrt(2)
