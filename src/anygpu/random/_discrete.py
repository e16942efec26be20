"""Samplers of discrete distributions. They work in 32 bits, so that every device agrees."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from anygpu.lang import (
    clamp,
    f32,
    floor,
    helper,
    i32,
    log,
    mul_high,
    polynomial,
    select,
    sqrt,
    u32,
    u64,
    unroll,
)
from anygpu.random._draw import Sampler
from anygpu.random._philox import Bits
from anygpu.random._variates import ATTEMPTS, log_series_from, standard_exponential

LARGEST_COUNT = 10**9  # a draw far out in the tail still fits in 32 bits
_SMALL_MEAN = 10.0  # from here on, Hörmann's hats are valid
_STIRLING = [1 / 12, -1 / 360, 1 / 1260]
_STIRLING_AT_ONE = 1 - math.log(math.tau) / 2


@helper
def _up_to(bits: Bits, last: Any) -> Any:
    """A u32 from 0 to `last`, without bias, by Lemire's multiplication (2019)."""
    word, count = bits.own()[0], last + 1
    if word * count < count:
        surplus = ~last % count
        for attempt in range(ATTEMPTS):
            if word * count >= surplus:
                break
            word = bits.fresh(attempt)[0][0]
    return select(count == 0, word, mul_high(word, count))


@helper
def _far_up_to(bits: Bits, last: Any) -> Any:
    """A u64 from 0 to `last`."""
    if last >> 32 == 0:
        return u64(_up_to(bits, u32(last)))
    mask = last
    for shift in (1, 2, 4, 8, 16, 32):
        mask |= mask >> shift
    value = last
    for attempt in range(ATTEMPTS):
        high, low = bits.fresh(attempt)[:2]
        tried = (u64(high[0]) << 32 | u64(low[0])) & mask
        if tried <= last:
            value = tried
            break
    return value


def _integers(bits: Bits, low: Any, last: Any) -> Any:
    unsigned = u64 if low.type.size == 8 else u32
    return unsigned(low) + unsigned(_up_to(bits, u32(last) - u32(low)))


def _far_integers(bits: Bits, low: Any, last: Any) -> Any:
    return u64(low) + _far_up_to(bits, u64(last) - u64(low))


def _bernoulli(bits: Bits, p: Any) -> Any:
    return (p >= 1.0) | (bits.own()[0] < u32(clamp(p, 0.0, 1 - 2.0**-24) * 2.0**32))


@helper
def _arrivals(bits: Bits, gap: Callable[[Any], Any], end: Any) -> Any:
    """How many gaps, each made from an exponential variate, fit before `end`."""
    count, time = 0, 0.0
    for attempt in range(ATTEMPTS):
        units = bits.fresh(attempt)
        for i in unroll(len(units)):
            time += gap(standard_exponential(units[i]))
            count += i32(time <= end)
        if not time <= end:
            break
    return count


def _log_poisson(k: Any, mean: Any, excess: Any) -> Any:
    """The log of a Poisson probability, in Loader's form (2000), which has no large terms.

    `excess` is k - mean, which f32 could not recover from the two.
    """
    t, count = excess / mean, f32(k)
    deviance = mean * ((1.0 + t) * log_series_from(2, t) + t * t)
    stirling = select(k == 1, _STIRLING_AT_ONE, polynomial(1.0 / count**2, _STIRLING) / count)
    return select(k == 0, -mean, -deviance - stirling - 0.5 * log(math.tau * count))


class _Hat(NamedTuple):
    """The constants of Hörmann's transformed rejection (1993), with his names."""

    a: Any
    b: Any
    shift: float
    squeeze: Any
    alpha: Any


@helper
def _under_hat(
    bits: Bits, hat: _Hat, mean: Any, most: Any, log_density: Callable[[Any, Any], Any]
) -> Any:
    """A count up to `most`. It is found as a step from the mean, where f32 has digits to spare."""
    whole, fraction = i32(mean), mean - floor(mean)
    found = whole
    for attempt in range(ATTEMPTS):
        position, height = bits.fresh(attempt)[:2]
        u, v = (f32(i32(position[0])) + 0.5) * 2.0**-32, (f32(height[0]) + 0.5) * 2.0**-32
        edge = max(0.5 - abs(u), 2.0**-26)
        step = clamp(floor((2.0 * hat.a / edge + hat.b) * u + (fraction + hat.shift)), -1e9, 1e9)
        k = whole + i32(step)
        accepted = (edge >= 0.07) & (v <= hat.squeeze)
        if not accepted and (k >= 0) & (k <= most):
            accepted = log(v * hat.alpha / (hat.a / edge**2 + hat.b)) <= log_density(
                k, step - fraction
            )
        if accepted:
            found = k
            break
    return found


@helper
def _poisson(bits: Bits, lam: Any) -> Any:
    if lam < _SMALL_MEAN:
        return _arrivals(bits, lambda gap: gap, lam)
    b = 0.931 + 2.53 * sqrt(lam)
    squeeze, alpha = 0.9277 - 3.6224 / (b - 2.0), 1.1239 + 1.1328 / (b - 3.4)
    hat = _Hat(-0.059 + 0.02483 * b, b, 0.43, squeeze, alpha)
    return _under_hat(bits, hat, lam, 2**31 - 1, lambda k, excess: _log_poisson(k, lam, excess))


@helper
def _rare_successes(bits: Bits, n: Any, p: Any) -> Any:
    """A binomial variate, for p up to a half."""
    mean = f32(n) * p
    if mean < _SMALL_MEAN:
        trials = 1.0 / max(-log_series_from(1, -p), 1e-30)
        return _arrivals(bits, lambda gap: floor(gap * trials) + 1.0, f32(n))

    def log_weight(k: Any, excess: Any) -> Any:
        return _log_poisson(k, mean, excess) + _log_poisson(n - k, f32(n) - mean, -excess)

    spread = sqrt(mean * (1.0 - p))
    b = 1.15 + 2.53 * spread
    hat = _Hat(-0.0873 + 0.0248 * b + 0.01 * p, b, 0.5, 0.92 - 4.2 / b, (2.83 + 5.1 / b) * spread)
    mode = floor(mean + p)
    peak = log_weight(i32(mode), mode - mean)
    return _under_hat(bits, hat, mean, n, lambda k, excess: log_weight(k, excess) - peak)


@helper
def _binomial(bits: Bits, n: Any, success: Any, failure: Any) -> Any:
    """The odds come as two weights, since 1 - p would lose a rare failure."""
    rare = min(success, failure)
    count = _rare_successes(bits, n, select(rare > 0.0, rare / (success + failure), 0.0))
    return select(success > failure, n - count, count)


WORD = Sampler(lambda bits: bits.own()[0])
INTEGERS = Sampler(_integers)
FAR_INTEGERS = Sampler(_far_integers, loops=True)
BERNOULLI = Sampler(_bernoulli)
POISSON = Sampler(_poisson, loops=True)
BINOMIAL = Sampler(_binomial, loops=True)
