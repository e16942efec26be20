"""Activation functions of single values, in the kernel language."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from anygpu._numpy.numeric import bounded
from anygpu._ops.map.arithmetic import lesser_of
from anygpu.lang import exp, expm1, isnan, log1p, polynomial, select, sin
from anygpu.lang._floats import format_of
from anygpu.special._normal import ndtr

_LAST_TAIL = 14.0  # standard deviations; beyond it the normal tail is no float32
_TAIL_SCALE = 0.35


def sigmoid(x: float) -> float:
    decay = exp(-abs(x))  # cannot overflow
    return select(x < 0.0, decay, 1.0) / (1.0 + decay)


def silu(x: float) -> float:
    return x * sigmoid(x)


def relu(x: float) -> float:
    return select((x > 0.0) | isnan(x), x, 0.0)


@functools.cache
def _tail_series() -> list[float]:
    """Fits the normal tail beyond z, times exp(z² / 2) / t, as a polynomial in 2t - 1."""
    least = 1 / (1 + _TAIL_SCALE * _LAST_TAIL)
    t = least + (1 - least) * (1 + np.cos(np.linspace(0, math.pi, 64))) / 2
    tails = [
        math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) for z in (1 / t - 1) / _TAIL_SCALE
    ]
    return [float(c) for c in np.polyfit(2 * t - 1, tails / t, 9)[::-1]]


def gelu(x: float) -> float:
    if format_of(x).width == 64:
        return x * ndtr(x)  # type: ignore[no-any-return]
    t = 1.0 / (1.0 + _TAIL_SCALE * lesser_of(abs(x), _LAST_TAIL))
    tail: float = exp(-0.5 * x * x) * t * polynomial(2.0 * t - 1.0, _tail_series())
    return x * select(x < 0.0, tail, 1.0 - tail)


def gelu_tanh(x: float) -> float:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return x * sigmoid(x * (1.0 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def gelu_quick(x: float) -> float:
    return x * sigmoid(1.702 * x)


def soft_plus(x: float) -> float:
    """`log(1 + exp(x))`, for any kernel. It keeps the digits of a small result."""
    return relu(x) + log1p(exp(-abs(x)))


def scaled_softplus(x: float, beta: float, threshold: float) -> float:
    scaled = x * beta
    return select(scaled > threshold, x, soft_plus(scaled) / beta)


def hardsigmoid(x: float) -> float:
    return bounded((x + 3.0) * (1 / 6), 0.0, 1.0)  # type: ignore[no-any-return]


def hardswish(x: float) -> float:
    return x * hardsigmoid(x)


def leaky_relu(x: float, slope: float) -> float:
    return select(x > 0.0, x, x * slope)


def elu(x: float, alpha: float) -> float:
    return select(x > 0.0, x, alpha * expm1(x))


def xielu(x: float, positive: float, negative: float, beta: float, eps: float) -> float:
    below = negative * (expm1(lesser_of(x, eps)) - x)
    return select(x > 0.0, positive * x * x, below) + beta * x


def snake(x: float, alpha: float, scale: float | None = None) -> float:
    wave = sin(alpha * x)
    return x + (1.0 / (alpha + 1e-9) if scale is None else scale) * wave * wave


def _limited(x: float, up: float, limit: float) -> tuple[float, float]:
    return lesser_of(x, limit), bounded(up, -limit, limit)


def gate_of(activation: Callable[[float], float]) -> Callable[..., float]:
    def gate(x: float, up: float, limit: float | None = None) -> float:
        if limit is not None:
            x, up = _limited(x, up, limit)
        return activation(x) * up

    return gate


def swiglu_oai(x: float, up: float, limit: float, alpha: float) -> float:
    x, up = _limited(x, up, limit)
    return x * sigmoid(alpha * x) * (up + 1.0)
