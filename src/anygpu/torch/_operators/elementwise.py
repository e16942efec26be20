"""Arithmetic, comparisons and activations. Any operand but the first may be a number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import anygpu as ag
from anygpu import nn, special
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._operators.table import maps

promoted = functools.partial(maps, elementwise="promoted")
# These cannot overflow float16 by much more than their arguments do.
bounded = functools.partial(promoted, keeps_float16=True)

_SAME_NAMES = (
    "abs acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 hypot log log10 log1p log2 "
    "reciprocal sin sinh sqrt tan tanh"
)
for _name in _SAME_NAMES.split():
    promoted(_name)(getattr(ag, _name))
for _name in ("erf", "erfc", "erfinv"):
    promoted(_name)(getattr(special, _name))
for _name in ("gelu", "hardsigmoid", "hardswish", "leaky_relu", "sigmoid", "silu"):
    bounded(_name, takes_float64=False)(getattr(nn, _name))
for _name in ("and", "or", "xor"):
    promoted(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(getattr(ag, f"bitwise_{_name}"))
    maps(f"logical_{_name}", elementwise="unconverted")(getattr(ag, f"logical_{_name}"))
for _name in ("isinf", "isnan", "logical_not"):
    maps(_name, elementwise="unconverted")(getattr(ag, _name))
for _name, _function in {
    "eq": ag.equal,
    "ne": ag.not_equal,
    "lt": ag.less,
    "le": ag.less_equal,
    "gt": ag.greater,
    "ge": ag.greater_equal,
}.items():
    maps(f"{_name}.Tensor {_name}.Scalar", elementwise="compared")(_function)

promoted("neg")(ag.negative)
promoted("lgamma")(special.gammaln)
promoted("softplus", takes_float64=False)(nn.softplus)
promoted("bitwise_not")(ag.bitwise_invert)
promoted("maximum")(ag.maximum)
promoted("minimum")(ag.minimum)
promoted("mul.Tensor mul.Scalar")(ag.multiply)
promoted("remainder.Tensor remainder.Scalar")(ag.remainder)
promoted("copysign.Tensor copysign.Scalar")(ag.copysign)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if dtypes.is_float(x.dtype) else x


for _name in ("ceil", "floor", "round", "trunc"):
    promoted(_name)(_rounding(getattr(ag, _name)))


@promoted("sign")
def sign(x: Array) -> Array:
    """Of NaN, 0."""
    return ag.where(x > 0, 1, ag.where(x < 0, -1, 0))


@promoted("rsqrt")
def rsqrt(x: Array) -> Array:
    return 1 / ag.sqrt(x)


@bounded("add.Tensor add.Scalar")
def add(x: Array, other: Any, alpha: float = 1) -> Array:
    return ag.add(x, other if alpha == 1 else other * alpha)


@promoted("sub.Tensor sub.Scalar")
def subtract(x: Array, other: Any, alpha: float = 1) -> Array:
    return ag.subtract(x, other if alpha == 1 else other * alpha)


@promoted("fmod.Tensor fmod.Scalar")
def fmod(x: Array, other: Any) -> Array:
    size = abs(x) % abs(other)
    return ag.where(x < 0, -size, size)


@promoted("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(x: Array, other: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return ag.divide(x, other)
    if rounding_mode == "floor":
        return ag.floor_divide(x, other)
    if dtypes.is_float(x.dtype):
        return ag.trunc(x / other)
    return ag.floor_divide(x - fmod(x, other), other)


_POWERS: dict[float, Callable[[Array], Array]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ag.sqrt,
    -0.5: rsqrt,
}


@promoted("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(x: Any, exponent: Any) -> Array:
    if not isinstance(exponent, Array) and exponent in _POWERS:
        return _POWERS[exponent](x)
    return ag.pow(x, exponent)


@bounded("relu")
def relu(x: Array) -> Array:
    return nn.relu(x) if x.dtype == dtypes.float32 else ag.maximum(x, 0)


@promoted("clamp clamp.Tensor")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    return ag.clip(x, min, max)


@bounded("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return ag.clip(x, min_val, max_val)


@promoted("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return ag.where(x > 0, x * scale, ag.expm1(x * input_scale) * (alpha * scale))


@maps("where.self", elementwise="unconverted")
def where(condition: Array, x: Any, other: Any) -> Array:
    return ag.where(condition, x, other)
