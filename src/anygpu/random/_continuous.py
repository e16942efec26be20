"""Samplers of continuous distributions."""

from __future__ import annotations

from typing import Any

from anygpu.lang import exp, helper, rsqrt, select, sqrt
from anygpu.random._draw import Sampler
from anygpu.random._philox import Bits, pick
from anygpu.random._variates import (
    ATTEMPTS,
    log_series_from,
    standard_exponential,
    standard_normals,
    unit_interval,
)


def _uniform(bits: Bits, low: Any, high: Any) -> Any:
    u = unit_interval(bits.own())
    # Across zero the width could overflow.
    value = select((low < 0.0) & (high > 0.0), low * (1.0 - u) + high * u, low + (high - low) * u)
    return select(value < high, value, low)  # rounding must not reach `high`


def _normal(bits: Bits, loc: Any, scale: Any) -> Any:
    return loc + scale * pick(standard_normals(*bits.pair()), bits.slot & 1)


def _exponential(bits: Bits, scale: Any) -> Any:
    return scale * standard_exponential(bits.own())


def _laplace(bits: Bits, loc: Any, scale: Any) -> Any:
    return loc + _exponential(bits, select(bits.own()[-1] & 1 == 0, scale, -scale))


@helper
def _gamma_parts(bits: Bits, shape: Any, which: int) -> tuple[Any, Any]:
    """g and e, where g * exp(-e / shape) is a gamma variate. They stay apart, as it may underflow.

    Marsaglia and Tsang's method (2000). `which` tells apart the variates of one element.
    """
    d = select(shape < 1.0, shape + 2 / 3, shape - 1 / 3)
    c = rsqrt(d) * (1 / 3)
    value, boost = d, d
    for attempt in range(which * ATTEMPTS, (which + 1) * ATTEMPTS):
        radius, angle, test, spare = bits.fresh(attempt)
        t = c * standard_normals(radius, angle)[0]
        boost = standard_exponential(spare)
        # Their test, with the terms that cancel taken out: it then holds for any shape in f32.
        if (t > -1.0) & (-standard_exponential(test) < d * (3.0 * log_series_from(4, t))):
            value = select(abs(t) < 0.25, d + d * (t * (3.0 + t * (3.0 + t))), d * (1.0 + t) ** 3)
            break
    return value, select(shape < 1.0, boost, 0.0)


@helper
def _gamma(bits: Bits, shape: Any, scale: Any) -> Any:
    value, boost = _gamma_parts(bits, shape, 0)
    root = exp(-0.5 * boost / shape)
    return select(shape > 0.0, value * root * scale * root, 0.0)


def _chisquare(bits: Bits, df: Any) -> Any:
    return _gamma(bits, 0.5 * df, 2.0)


@helper
def _two_gammas(bits: Bits, a: Any, b: Any) -> tuple[Any, Any, Any]:
    """x, y and e, where x * exp(e) / y is the ratio of two gamma variates."""
    (x, x_boost), (y, y_boost) = _gamma_parts(bits, a, 0), _gamma_parts(bits, b, 1)
    least = min(a, b)  # taken out, so that two overflows never meet
    return x, y, (y_boost * (least / b) - x_boost * (least / a)) / least


@helper
def _beta(bits: Bits, a: Any, b: Any) -> Any:
    x, y, exponent = _two_gammas(bits, a, b)
    shrink = exp(-abs(exponent))
    x, y = x * select(exponent < 0.0, shrink, 1.0), y * select(exponent < 0.0, 1.0, shrink)
    share = min(x, y) / (x + y)  # one division: a second would favour some floats over others
    return select(x < y, share, 1.0 - share)


def _f(bits: Bits, dfnum: Any, dfden: Any) -> Any:
    a, b = 0.5 * dfnum, 0.5 * dfden
    x, y, exponent = _two_gammas(bits, a, b)
    return (x / a) / (y / b) * exp(exponent)


def _standard_t(bits: Bits, df: Any) -> Any:
    value, boost = _gamma_parts(bits, 0.5 * df, 0)
    return _normal(bits, 0.0, sqrt(0.5 * df / value) * exp(boost / df))


RANDOM = Sampler(lambda bits: unit_interval(bits.own()))
UNIFORM = Sampler(_uniform)
NORMAL = Sampler(_normal)
EXPONENTIAL = Sampler(_exponential)
LAPLACE = Sampler(_laplace)
GAMMA = Sampler(_gamma, loops=True)
CHISQUARE = Sampler(_chisquare, loops=True)
BETA = Sampler(_beta, loops=True)
F = Sampler(_f, loops=True)
STANDARD_T = Sampler(_standard_t, loops=True)
