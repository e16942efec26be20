"""Arithmetic, comparisons and activations. Any operand but the first may be a number."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import anygpu as ag
from anygpu import nn, special
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.map.arithmetic import truncated_pow
from anygpu.torch._aten.errors import check_divisor
from anygpu.torch._aten.scalars import as_array
from anygpu.torch._aten.table import Limit, maps

promoted = functools.partial(maps, elementwise="promoted")
unconverted = functools.partial(maps, elementwise="unconverted")
analytic = functools.partial(promoted, takes_complex=True)
# These cannot overflow float16 by much more than their arguments do.
bounded = functools.partial(promoted, keeps_float16=True)

_ANALYTIC = (
    "acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 reciprocal sin sinh "
    "sqrt tan tanh"
)
for _name in _ANALYTIC.split():
    analytic(_name)(getattr(ag, _name))
for _name in ("atan2", "exp2", "hypot", "logaddexp", "maximum", "minimum", "sinc"):
    promoted(_name)(getattr(ag, _name))
for _name in ("erf", "erfc", "erfinv"):
    promoted(_name)(getattr(special, _name))
for _name in ("gelu", "hardsigmoid", "hardswish", "leaky_relu", "sigmoid", "silu"):
    bounded(_name)(getattr(nn, _name))
for _name in ("and", "or", "xor"):
    promoted(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(getattr(ag, f"bitwise_{_name}"))
    unconverted(f"logical_{_name}")(getattr(ag, f"logical_{_name}"))
for _name in ("left", "right"):
    promoted(f"bitwise_{_name}_shift.Tensor __{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar")(
        getattr(ag, f"bitwise_{_name}_shift")
    )
for _name in ("abs", "isinf", "isnan", "logical_not"):
    unconverted(_name, takes_complex=True)(getattr(ag, _name))
for _name, _function in {
    "eq": ag.equal,
    "ne": ag.not_equal,
    "lt": ag.less,
    "le": ag.less_equal,
    "gt": ag.greater,
    "ge": ag.greater_equal,
}.items():
    maps(
        f"{_name}.Tensor {_name}.Scalar",
        elementwise="compared",
        numbers="rounded",
        takes_complex=_name in ("eq", "ne"),
    )(_function)

analytic("neg")(ag.negative)
analytic("mul.Tensor mul.Scalar")(ag.multiply)
analytic("_conj_physical")(ag.conj)
analytic("where.self", condition=0)(ag.where)
promoted("lgamma")(special.gammaln)
promoted("special_ndtri")(special.ndtri)
promoted("special_log_ndtr")(special.log_ndtr)
promoted("softplus")(nn.softplus)
promoted("bitwise_not")(ag.bitwise_invert)
promoted("copysign.Tensor copysign.Scalar")(ag.copysign)
promoted("nextafter", limit=Limit("of 16-bit floats", lambda x, _: x.itemsize == 2))(ag.nextafter)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if dtypes.is_float(x.dtype) else x


for _name in ("ceil", "floor", "round", "trunc"):
    promoted(_name)(_rounding(getattr(ag, _name)))


@unconverted("signbit")
def signbit(x: Array) -> Array:
    return ag.signbit(x) if dtypes.is_float(x.dtype) else x < 0


@promoted("sign")
def sign(x: Array) -> Array:
    """Of NaN, 0."""
    if x.dtype == dtypes.bool_:
        return x
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@analytic("rsqrt")
def rsqrt(x: Array) -> Array:
    return 1 / ag.sqrt(x)


def _times(x: Array, other: Any, alpha: Any) -> Any:
    if alpha == 1:
        return other
    return (other if dtypes.is_inexact(x.dtype) else as_array(other, x)) * alpha


@bounded("add.Tensor add.Scalar", takes_complex=True)
def add(x: Any, other: Any, alpha: float = 1) -> Array:
    return ag.add(x, _times(x, other, alpha))


@analytic("sub.Tensor sub.Scalar")
def subtract(x: Any, other: Any, alpha: float = 1) -> Array:
    return ag.subtract(x, _times(x, other, alpha))


@promoted("remainder.Tensor remainder.Scalar", numbers="rounded")
def remainder(x: Array, other: Any) -> Array:
    check_divisor(x, other)
    return ag.remainder(x, other)


def _was_rounded_down(x: Array, other: Array) -> Array:
    """Whether an integer quotient is negative and not exact. `abs` would overflow at the least."""
    return (x % other != 0) & ((x < 0) != (other < 0))


@promoted("fmod.Tensor fmod.Scalar", numbers="rounded")
def fmod(x: Array, other: Any) -> Array:
    if dtypes.is_float(x.dtype):
        return ag.copysign(abs(x) % abs(other), x)
    rest, other = remainder(x, other), as_array(other, x)
    return ag.where(_was_rounded_down(x, other), rest - other, rest)


@promoted("floor_divide")
def floor_divide(x: Array, other: Any) -> Array:
    check_divisor(x, other)
    quotient = ag.floor_divide(x, other)
    if not dtypes.is_float(x.dtype):
        return quotient
    other = as_array(other, x)
    below_zero = ag.isinf(other) & (x * other < 0)  # as in Python, -1 // inf is -1
    return ag.where(ag.isinf(x) & (other != 0), math.nan, ag.where(below_zero, -1, quotient))


@analytic("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(x: Any, other: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return ag.divide(x, other)
    if rounding_mode == "floor":
        return floor_divide(x, other)
    if dtypes.is_float(x.dtype):
        return ag.trunc(x / other)
    return floor_divide(x, other) + _was_rounded_down(x, as_array(other, x))


_POWERS: dict[float, Callable[[Array], Array]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ag.sqrt,
    -0.5: rsqrt,
}


@analytic("pow.Tensor_Scalar", numbers="checked")
def power(x: Array, exponent: Any) -> Array:
    if not dtypes.is_inexact(x.dtype) and exponent < 0:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    if x.dtype == dtypes.bool_:
        return x | (not exponent)
    return _POWERS[exponent](x) if exponent in _POWERS else ag.pow(x, exponent)


promoted("pow.Tensor_Tensor pow.Scalar")(truncated_pow)


@bounded("relu")
def relu(x: Array) -> Array:
    return nn.relu(x) if x.dtype == dtypes.float32 else ag.maximum(x, 0)


@promoted("clamp clamp.Tensor clamp_min clamp_min.Tensor", numbers="checked")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else ag.maximum(x, min)
    return x if max is None else ag.minimum(x, max)


@promoted("clamp_max clamp_max.Tensor", numbers="checked")
def clamp_max(x: Array, max: Any) -> Array:
    return ag.minimum(x, max)


@bounded("hardtanh", numbers="checked")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return clamp(x, min_val, max_val)


@promoted("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return ag.where(x > 0, x * scale, ag.expm1(x * input_scale) * (alpha * scale))


@analytic("masked_fill.Scalar masked_fill.Tensor", condition=1, numbers="checked")
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return ag.where(mask, value, x)


@analytic("addcmul")
def addcmul(x: Array, tensor1: Array, tensor2: Array, value: Any = 1) -> Array:
    return ag.add(x, _times(x, tensor1, value) * tensor2)


@analytic("addcdiv")
def addcdiv(x: Array, tensor1: Array, tensor2: Array, value: Any = 1) -> Array:
    return ag.add(x, _times(x, tensor1, value) / tensor2)


@promoted("lerp.Scalar lerp.Tensor")
def lerp(x: Array, end: Array, weight: Any) -> Array:
    """From the nearer end, so that both are reached exactly."""
    gap, near = end - x, abs(weight) < 0.5
    if isinstance(weight, Array):
        return ag.where(near, x + gap * weight, end - gap * (1 - weight))
    return ag.add(x, gap * weight) if near else ag.subtract(end, gap * (1 - weight))
