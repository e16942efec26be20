"""The logarithm of the gamma function."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from anygpu.lang import floor, fma, isinf, isnan, polynomial, rint, select
from anygpu.lang._angles import sin_cos_pi
from anygpu.lang._exponential import log
from anygpu.lang._floats import format_of, lesser, like, series

_STIRLING_FROM = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_STIRLING = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]


@functools.cache
def about_two(n: int) -> float:
    """A Taylor coefficient of `log_gamma(2 + t) / t`, from ζ(n + 1) by Euler and Maclaurin."""
    if n == 0:
        return 1 - np.euler_gamma
    k, end = n + 1, 1000.0
    rest = end ** (1 - k) / (k - 1) + end**-k / 2 + k * end ** (-k - 1) / 12
    rest -= k * (k + 1) * (k + 2) * end ** (-k - 3) / 720
    return math.pow(-1, k) * math.fsum([rest, *(float(m) ** -k for m in range(2, int(end)))]) / k


def _of_positive(x: Any) -> Any:
    """Small arguments step to within ½ of 2, so that the zeros at 1 and 2 keep their digits."""
    whole = rint(lesser(x, _STIRLING_FROM))
    t = x - whole
    steps = select(whole == 0.0, fma(x, x, x), select(whole == 1.0, x, 1.0))
    for k in range(2, _STIRLING_FROM):
        steps *= select(whole > k, t + k, 1.0)
    large = x >= _STIRLING_FROM
    logarithm = log(select(large, x, steps))
    near = fma(t, series(t, about_two, 0.5), select(whole < 2.0, -logarithm, logarithm))
    inverse = 1.0 / x
    terms = _STIRLING[: 3 if format_of(x).width == 32 else None]
    rest = fma(inverse, polynomial(inverse * inverse, terms), like(x, (math.log(math.tau) - 1) / 2))
    return select(large, fma(x - 0.5, logarithm - 1.0, rest), near)


def log_gamma(x: Any) -> Any:
    negative = x < 0.0
    direct = _of_positive(select(negative, 1.0 - x, x))
    reflected = -log(abs(sin_cos_pi(x)[0]) * (1 / math.pi)) - direct
    pole = isinf(x) | (x <= 0.0) & (floor(x) == x)
    return select(isnan(x), x, select(pole, math.inf, select(negative, reflected, direct)))
