"""Activation functions. Each is computed in float32, and rounded once to the dtype of `x`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from anygpu._array import dtypes, elementwise
from anygpu._array.arithmetic import lesser_of
from anygpu._array.array import Array
from anygpu._array.creation import as_term
from anygpu._array.layout import axis_index, broadcast_shapes
from anygpu._array.numeric import bounded
from anygpu._array.terms import Call
from anygpu.lang import exp, expm1, isnan, log1p, polynomial, select, sin
from anygpu.nn._checking import check_choice, check_floats

_LAST_TAIL = 14.0  # standard deviations; beyond it the normal tail is no float32
_TAIL_SCALE = 0.35


def _apply(
    name: str, function: Callable[..., Any], numbers: Sequence[float] = (), /, **arrays: Array
) -> Array:
    """`function(*arrays, *numbers)`, in the dtype of the first array."""
    check_floats(name, **arrays)
    for role, value in arrays.items():
        if value is None:
            raise TypeError(f"{name}: {role} must be an anygpu array, not None")
    x, shape = (
        next(iter(arrays.values())),
        broadcast_shapes(name, [a.shape for a in arrays.values()]),
    )
    operands = [as_term(array, shape, array.dtype, x.device) for array in arrays.values()]
    operands += [as_term(float(number), shape, dtypes.float32, x.device) for number in numbers]
    return elementwise.evaluate(name, Call(function, tuple(operands), x.dtype), shape, x.device)


def _sigmoid(x: float) -> float:
    decay = exp(-abs(x))  # cannot overflow
    return select(x < 0.0, decay, 1.0) / (1.0 + decay)


def _silu(x: float) -> float:
    return x * _sigmoid(x)


def _relu(x: float) -> float:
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


def _gelu(x: float) -> float:
    t = 1.0 / (1.0 + _TAIL_SCALE * lesser_of(abs(x), _LAST_TAIL))
    tail: float = exp(-0.5 * x * x) * t * polynomial(2.0 * t - 1.0, _tail_series())
    return x * select(x < 0.0, tail, 1.0 - tail)


def _gelu_tanh(x: float) -> float:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return x * _sigmoid(x * (1.0 + 0.044715 * x * x) * math.sqrt(8 / math.pi))


def _gelu_quick(x: float) -> float:
    return x * _sigmoid(1.702 * x)


def soft_plus(x: float) -> float:
    """`log(1 + exp(x))`, for any kernel. It keeps the digits of a small result."""
    return _relu(x) + log1p(exp(-abs(x)))


def _softplus(x: float, beta: float, threshold: float) -> float:
    scaled = x * beta
    return select(scaled > threshold, x, soft_plus(scaled) / beta)


def _hardsigmoid(x: float) -> float:
    return bounded((x + 3.0) * (1 / 6), 0.0, 1.0)  # type: ignore[no-any-return]


def _hardswish(x: float) -> float:
    return x * _hardsigmoid(x)


def _leaky_relu(x: float, slope: float) -> float:
    return select(x > 0.0, x, x * slope)


def _elu(x: float, alpha: float) -> float:
    return select(x > 0.0, x, alpha * expm1(x))


def _xielu(x: float, positive: float, negative: float, beta: float, eps: float) -> float:
    below = negative * (expm1(lesser_of(x, eps)) - x)
    return select(x > 0.0, positive * x * x, below) + beta * x


def _snake(x: float, alpha: float, scale: float | None = None) -> float:
    wave = sin(alpha * x)
    return x + (1.0 / (alpha + 1e-9) if scale is None else scale) * wave * wave


_GELUS = {"none": _gelu, "tanh": _gelu_tanh, "quick": _gelu_quick}


def sigmoid(x: Array, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", _sigmoid, x=x)


def silu(x: Array, /) -> Array:
    """`x * sigmoid(x)`. Times a second projection, this is the SwiGLU of Llama."""
    return _apply("silu", _silu, x=x)


def relu(x: Array, /) -> Array:
    """`maximum(x, 0)`."""
    return _apply("relu", _relu, x=x)


def leaky_relu(x: Array, /, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _apply("leaky_relu", _leaky_relu, [negative_slope], x=x)


def elu(x: Array, /, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _apply("elu", _elu, [alpha], x=x)


def gelu(x: Array, /, approximate: Literal["none", "tanh", "quick"] = "none") -> Array:
    """`x` times the normal distribution function of `x`.

    "tanh" is the form of GPT-2 and Gemma, and "quick" is CLIP's `x * sigmoid(1.702 * x)`.
    """
    check_choice("gelu", "approximate", approximate, _GELUS)
    return _apply("gelu", _GELUS[approximate], x=x)


def softplus(x: Array, /, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""
    if not beta:
        raise ValueError("softplus: beta must not be 0")
    return _apply("softplus", _softplus, [beta, threshold], x=x)


def hardsigmoid(x: Array, /) -> Array:
    """`clip((x + 3) / 6, 0, 1)`."""
    return _apply("hardsigmoid", _hardsigmoid, x=x)


def hardswish(x: Array, /) -> Array:
    """`x * hardsigmoid(x)`."""
    return _apply("hardswish", _hardswish, x=x)


def xielu(
    x: Array, /, alpha_p: float, alpha_n: float, beta: float = 0.5, eps: float = -1e-6
) -> Array:
    """The activation of Apertus. Both alphas are as a checkpoint holds them, before softplus."""
    positive, negative = np.logaddexp(0.0, [float(alpha_p), float(alpha_n)])
    return _apply("xielu", _xielu, [positive, beta + negative, beta, eps], x=x)


def snake(x: Array, /, alpha: Array, scale: Array | None = None) -> Array:
    """`x + scale * sin(alpha * x) ** 2`, with broadcasting. `scale` defaults to `1 / alpha`."""
    given = {} if scale is None else {"scale": scale}
    return _apply("snake", _snake, x=x, alpha=alpha, **given)


def _halves(name: str, x: Array, axis: int) -> tuple[Array, Array]:
    check_floats(name, x=x)
    axis = axis_index(name, axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"{name}: axis {axis} of shape {x.shape} is odd")
    before = (slice(None),) * axis
    return x[(*before, slice(half))], x[(*before, slice(half, None))]


def _limited(x: float, up: float, limit: float) -> tuple[float, float]:
    return lesser_of(x, limit), bounded(up, -limit, limit)


def _gate(activation: Callable[[float], float]) -> Callable[..., float]:
    def gate(x: float, up: float, limit: float | None = None) -> float:
        if limit is not None:
            x, up = _limited(x, up, limit)
        return activation(x) * up

    return gate


def _swiglu_oai(x: float, up: float, limit: float, alpha: float) -> float:
    x, up = _limited(x, up, limit)
    return x * _sigmoid(alpha * x) * (up + 1.0)


_sigmoid_gate = _gate(_sigmoid)
_GATES: dict[str, Callable[..., float]] = {
    "swiglu": _gate(_silu),
    "geglu": _gate(_gelu_tanh),
    "geglu_erf": _gate(_gelu),
    "geglu_quick": _gate(_gelu_quick),
    "reglu": _gate(_relu),
    "swiglu_oai": _swiglu_oai,
}


def glu(x: Array, /, axis: int = -1) -> Array:
    """The first half of `x` along an axis, times the sigmoid of the second half."""
    up, gate = _halves("glu", x, axis)
    return _apply("glu", _sigmoid_gate, gate=gate, up=up)


def gated(
    x: Array,
    up: Array | None = None,
    /,
    kind: Literal["swiglu", "geglu", "geglu_erf", "geglu_quick", "reglu", "swiglu_oai"] = "swiglu",
    *,
    swapped: bool = False,
    limit: float | None = None,
    alpha: float = 1.702,
) -> Array:
    """An activation of `x`, times `up`. Without `up`, they are the halves of the last axis of `x`.

    "swiglu" applies `silu`, "reglu" `relu`, and "geglu" the tanh form of `gelu`. "swiglu_oai" is
    gpt-oss's `x * sigmoid(alpha * x) * (up + 1)`. `swapped` exchanges `x` and `up`. With a
    `limit`, `x` is first clipped to it from above, and `up` on both sides.
    """
    check_choice("gated", "kind", kind, _GATES)
    check_floats("gated", x=x, up=up)
    if limit is not None and not limit > 0:
        raise ValueError(f"gated: limit is {limit}, but must be positive")
    pair = _halves("gated", x, -1) if up is None else (x, up)
    if pair[0].shape != pair[1].shape:
        raise ValueError(f"gated: x has shape {pair[0].shape}, but up has {pair[1].shape}")
    numbers = [] if limit is None else [limit]
    if kind == "swiglu_oai":
        numbers = [limit or math.inf, alpha]
    return _apply("gated", _GATES[kind], numbers, x=pair[swapped], up=pair[not swapped])
