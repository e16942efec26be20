"""Activation functions. Each is computed in float32 or float64, and has the dtype of `x`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from anygpu._autodiff.elementwise import with_gradients, with_slopes
from anygpu._autodiff.primitive import has_gradient
from anygpu._compiler.terms import Call
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import axis_index, broadcast_shapes
from anygpu._numpy.elementary import exp, expm1, sin
from anygpu._numpy.numeric import clip
from anygpu._ops.map import elementwise
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.creation import as_term
from anygpu.nn import _activation_formulas as formulas
from anygpu.nn._checking import check_choice, check_floats
from anygpu.nn._plain import has_float64, wide
from anygpu.special import ndtr


def _apply(
    name: str, function: Callable[..., Any], numbers: Sequence[float] = (), /, **arrays: Array
) -> Array:
    """`function(*arrays, *numbers)`, in the dtype of the first array."""
    check_floats(name, **arrays)
    for role, value in arrays.items():
        if value is None:
            raise TypeError(f"{name}: {role} must be an anygpu array, not None")
    x = next(iter(arrays.values()))
    shape = broadcast_shapes(name, [array.shape for array in arrays.values()])
    is_wide = has_float64(*arrays.values())
    dtype = dtypes.float64 if is_wide else dtypes.float32
    operands = [as_term(a, shape, dtype if is_wide else a.dtype, x.device) for a in arrays.values()]
    operands += [as_term(float(number), shape, dtype, x.device) for number in numbers]
    return elementwise.evaluate(name, Call(function, tuple(operands), x.dtype), shape, x.device)


_GELUS = {"none": formulas.gelu, "tanh": formulas.gelu_tanh, "quick": formulas.gelu_quick}


def _gated_slope(x: Array, inner: Array, inner_slope: Any) -> Array:
    """Of `x * sigmoid(inner)`."""
    gate = sigmoid(inner)
    return gate * (1 + x * (1 - gate) * inner_slope)  # type: ignore[no-any-return]


def _gelu_tanh_slope(x: Array) -> Array:
    scale = math.sqrt(8 / math.pi)
    return _gated_slope(x, scale * x * (1 + 0.044715 * x * x), scale * (1 + 3 * 0.044715 * x * x))


def _hardswish_slope(x: Array) -> Array:
    return where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5))


def _xielu_slope(x: Array, positive: float, negative: float, beta: float, eps: float) -> Array:
    return where(x > 0, 2 * positive * x, negative * where(x < eps, expm1(x), -1)) + beta


with_slopes(formulas.sigmoid, lambda x: sigmoid(x) * sigmoid(-x))
with_slopes(formulas.silu, lambda x: _gated_slope(x, x, 1))
with_slopes(formulas.gelu, lambda x: ndtr(x) + x * exp(-0.5 * x * x) * (math.tau**-0.5))
with_slopes(formulas.gelu_tanh, _gelu_tanh_slope)
with_slopes(formulas.gelu_quick, lambda x: _gated_slope(x, 1.702 * x, 1.702))
with_slopes(formulas.elu, lambda x, alpha: where(x > 0, 1, alpha * exp(where(x > 0, 0, x))))
with_slopes(formulas.scaled_softplus, lambda x, b, most: where(x * b > most, 1, sigmoid(x * b)))
with_slopes(formulas.hardswish, _hardswish_slope)
with_slopes(formulas.xielu, _xielu_slope)
with_gradients(formulas.relu, lambda g, x: where(x <= 0, 0, g))
with_gradients(formulas.leaky_relu, lambda g, x, slope: where(x > 0, g, g * slope))
with_gradients(formulas.hardsigmoid, lambda g, x: where(abs(x) < 3, g / 6, 0))


def sigmoid(x: Array, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", formulas.sigmoid, x=x)


def silu(x: Array, /) -> Array:
    """`x * sigmoid(x)`. Times a second projection, this is the SwiGLU of Llama."""
    return _apply("silu", formulas.silu, x=x)


def relu(x: Array, /) -> Array:
    """`maximum(x, 0)`."""
    return _apply("relu", formulas.relu, x=x)


def leaky_relu(x: Array, /, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _apply("leaky_relu", formulas.leaky_relu, [negative_slope], x=x)


def elu(x: Array, /, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _apply("elu", formulas.elu, [alpha], x=x)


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
    return _apply("softplus", formulas.scaled_softplus, [beta, threshold], x=x)


def hardsigmoid(x: Array, /) -> Array:
    """`clip((x + 3) / 6, 0, 1)`."""
    return _apply("hardsigmoid", formulas.hardsigmoid, x=x)


def hardswish(x: Array, /) -> Array:
    """`x * hardsigmoid(x)`."""
    return _apply("hardswish", formulas.hardswish, x=x)


def xielu(
    x: Array, /, alpha_p: float, alpha_n: float, beta: float = 0.5, eps: float = -1e-6
) -> Array:
    """The activation of Apertus. Both alphas are as a checkpoint holds them, before softplus."""
    positive, negative = np.logaddexp(0.0, [float(alpha_p), float(alpha_n)])
    return _apply("xielu", formulas.xielu, [positive, beta + negative, beta, eps], x=x)


def snake(x: Array, /, alpha: Array, scale: Array | None = None) -> Array:
    """`x + scale * sin(alpha * x) ** 2`, with broadcasting. `scale` defaults to `1 / alpha`."""
    if has_gradient(x, alpha, scale):
        check_floats("snake", x=x, alpha=alpha, scale=scale)
        height = 1 / (wide(alpha) + 1e-9) if scale is None else scale
        return (x + height * sin(alpha * wide(x)) ** 2).astype(x.dtype, copy=False)
    given = {} if scale is None else {"scale": scale}
    return _apply("snake", formulas.snake, x=x, alpha=alpha, **given)


def _halves(name: str, x: Array, axis: int) -> tuple[Array, Array]:
    check_floats(name, x=x)
    axis = axis_index(name, axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"{name}: axis {axis} of shape {x.shape} is odd")
    before = (slice(None),) * axis
    return x[(*before, slice(half))], x[(*before, slice(half, None))]


_sigmoid_gate = formulas.gate_of(formulas.sigmoid)
_GATING = {
    "swiglu": formulas.silu,
    "geglu": formulas.gelu_tanh,
    "geglu_erf": formulas.gelu,
    "geglu_quick": formulas.gelu_quick,
    "reglu": formulas.relu,
}
_GATES: dict[str, Callable[..., float]] = {
    **{kind: formulas.gate_of(activation) for kind, activation in _GATING.items()},
    "swiglu_oai": formulas.swiglu_oai,
}


def _gated_plainly(x: Array, up: Array, kind: str, limit: float | None, alpha: float) -> Array:
    gate, up = wide(x), wide(up)
    if limit is not None:
        gate, up = clip(gate, -math.inf, limit), clip(up, -limit, limit)
    if kind == "swiglu_oai":
        return (gate * sigmoid(alpha * gate) * (up + 1)).astype(x.dtype, copy=False)
    return (_apply("gated", _GATING[kind], x=gate) * up).astype(x.dtype, copy=False)


def glu(x: Array, /, axis: int = -1) -> Array:
    """The first half of `x` along an axis, times the sigmoid of the second half."""
    up, gate = _halves("glu", x, axis)
    if has_gradient(x):
        return sigmoid(gate) * up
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
    if has_gradient(*pair):
        return _gated_plainly(pair[swapped], pair[not swapped], kind, limit, alpha)
    numbers = [] if limit is None else [limit]
    if kind == "swiglu_oai":
        numbers = [limit or math.inf, alpha]
    return _apply("gated", _GATES[kind], numbers, x=pair[swapped], up=pair[not swapped])
