"""The error function. Its tails come from one polynomial for `erfc(z) * exp(z²)`."""

from __future__ import annotations

import decimal
import functools
import math
from decimal import Decimal
from typing import Any

import numpy as np

from anygpu.lang._angles import exact_pi
from anygpu.lang._exponential import exp_extended
from anygpu.lang._extended import Extended
from anygpu.lang._floats import (
    bounded_polynomial,
    clamp,
    copysign,
    float_function,
    fma,
    format_of,
    isnan,
    lesser,
    polynomial,
    select,
    series,
)
from anygpu.lang._math import exp2

_ROOT_PI = math.sqrt(math.pi)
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


def scaled_erfc(z: Any) -> Any:
    coefficients = _tail_polynomial(12 if format_of(z).width == 32 else 26)
    return bounded_polynomial((z - _PIVOT) / (z + _PIVOT), coefficients) / fma(z, 2.0, 1.0)


def upper_tail(x: Any, variance: float) -> Any:
    """`erfc(abs(x) / sqrt(2 * variance))`. A rounded square would cost `x²` ULP."""
    size = lesser(abs(x), 64.0)
    square, scale = Extended.of(size).times(Extended.of(size)), -0.5 / variance
    decay = exp_extended(Extended(square.head * scale, square.tail * scale))
    return select(isnan(x), x, scaled_erfc(size * math.sqrt(-scale)) * decay)


def _central_erf(x: Any, reach: float) -> Any:
    def coefficient(n: int) -> float:
        return 2 / _ROOT_PI * math.pow(-1, n) / (math.factorial(n) * (2 * n + 1))

    return x * series(x * x, coefficient, reach**2)


@functools.cache
def _log_tail_polynomial() -> list[float]:
    """Fits `log2(erfc(1 + t))` up to where `erf` is 1, each place weighted by what it adds."""
    t = 1.5 * (1 - np.cos(np.linspace(0, math.pi, 64)))
    tails = np.array([math.erfc(1 + place) for place in t])
    return [float(c) for c in np.polyfit(t, np.log2(tails), 7, w=tails + 1e-6)[::-1]]


def _rough_tail(x: Any) -> Any:
    """`erfc(abs(x))` from 1 on, with as many digits as `1 -` it keeps."""
    if format_of(x).width != 32:
        return upper_tail(x, 0.5)
    tail = exp2(polynomial(clamp(abs(x), 1.0, 4.0) - 1.0, _log_tail_polynomial()))
    return select(isnan(x), x, tail)


@float_function
def erf(x: Any) -> Any:
    """The error function."""
    return copysign(select(abs(x) < 1.0, _central_erf(x, 1), 1.0 - _rough_tail(x)), x)


def complement(x: Any, variance: float) -> Any:
    tail, z = upper_tail(x, variance), x * math.sqrt(0.5 / variance)
    return select(abs(z) < 0.5, 1.0 - _central_erf(z, 0.5), select(x < 0.0, 2.0 - tail, tail))


@float_function
def erfc(x: Any) -> Any:
    """`1 - erf(x)`, accurate for large `x`."""
    return complement(x, 0.5)
