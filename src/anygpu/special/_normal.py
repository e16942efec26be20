"""The normal distribution, and the inverses of it and of the error function."""

from __future__ import annotations

import functools
import math
from typing import Any

from anygpu.lang import copysign, fma, isnan, select, sqrt
from anygpu.lang._erf import complement, scaled_erfc, upper_tail
from anygpu.lang._exponential import log, log1p
from anygpu.lang._floats import format_of, iszero, lesser, series

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)


def ndtr(x: Any) -> Any:
    return 0.5 * complement(-x, 1.0)


def log_ndtr(x: Any) -> Any:
    below = fma(-0.5 * x, x, log(0.5 * scaled_erfc(lesser(abs(x), 2.0**60) * _ROOT_HALF)))
    return select(x < 0.0, below, log1p(-0.5 * upper_tail(x, 1.0)))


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
        scaled = scaled_erfc(z)
        step = (fma(-z, z, -wanted) + log(scaled)) * scaled * (_ROOT_PI / 2)
        z += step / fma(step, 1 / _ROOT_PI / scaled - z, 1.0)
    z = select(abs(y) <= 0.6, y * series(y * y, coefficient, 0.37), z)
    result = copysign(select(iszero(tail), math.inf, z), y)
    return select((tail < 0.0) | isnan(y), math.nan, result)


def erfinv(y: Any) -> Any:
    return _inverse(y, 1.0 - abs(y))


def ndtri(p: Any) -> Any:
    return _inverse(fma(p, 2.0, -1.0), 2.0 * lesser(p, 1.0 - p)) * math.sqrt(2)
