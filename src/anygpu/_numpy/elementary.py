"""Roots, exponentials, logarithms and angles of each element. Integers give floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anygpu import lang
from anygpu._autodiff.elementwise import with_gradients, with_slopes
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.complexes import Complex, by_kind
from anygpu._ops.map import analytic
from anygpu._ops.map.applying import Binary, Unary, binary, compute, unary
from anygpu._ops.map.arithmetic import divide, natural_log, where
from anygpu.lang import _exponential as plain
from anygpu.lang import _reals as reals
from anygpu.lang._floats import like

__all__ = [
    "acos",
    "acosh",
    "angle",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cbrt",
    "cos",
    "cosh",
    "deg2rad",
    "degrees",
    "exp",
    "exp2",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "rad2deg",
    "radians",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]


_Function = Callable[[Any], Any]


def _analytic(name: str, on_reals: _Function, slope: _Function, doc: str) -> Unary:
    return unary(name, with_slopes(by_kind(on_reals, getattr(analytic, name)), slope), "Fc", doc)


def _real(name: str, function: _Function, slope: _Function, doc: str, takes: str = "F") -> Unary:
    return unary(name, with_slopes(function, slope), takes, doc)


def _of_two(
    name: str, function: Callable[..., Any], doc: str, *slopes: Callable[..., Any]
) -> Binary:
    return binary(name, with_slopes(function, *slopes), "F", doc)


def _sinc_slope(x: Array) -> Array:
    """Near zero the quotient cancels, and a series takes over."""
    small, t = abs(x) < 0.05, (math.pi * x) ** 2
    series = (
        (-1 / 3 + t * (1 / 30 + t * (-1 / 840 + t * (1 / 45360 - t / 3991680)))) * math.pi**2 * x
    )
    return where(small, series, (cos(math.pi * x) - sinc(x)) / where(small, 1, x))


def _share(x1: Any, x2: Any) -> Array:
    """`x1 / hypot(x1, x2)`, and 0 at the origin."""
    length = hypot(x1, x2)
    return divide(x1, where(length == 0, 1, length))


def _argument(z: Any) -> Any:
    real, imag = z if isinstance(z, Complex) else (z, like(z, 0.0))
    return reals.atan2(imag, real)


with_gradients(_argument, lambda g, z: g * 1j * z / where(z == 0, 1, abs(z) ** 2))


def angle(z: Array, /, deg: bool = False) -> Array:
    """The angle of a complex number from the positive real axis, in radians unless `deg`."""
    result = compute("angle", _argument, z, takes="Fc", gives=dtypes.real_of)
    return rad2deg(result) if deg else result


sqrt: Unary = _analytic("sqrt", reals.sqrt, lambda x: 0.5 / sqrt(x), "The square root.")
exp: Unary = _analytic("exp", plain.exp, lambda x: exp(x), "e to the power `x`.")
expm1: Unary = _analytic(
    "expm1", plain.expm1, lambda x: exp(x), "`exp(x) - 1`, accurate near zero."
)
log = unary("log", natural_log, "Fc", "The natural logarithm.")
log1p: Unary = _analytic(
    "log1p", plain.log1p, lambda x: 1 / (1 + x), "`log(1 + x)`, accurate near zero."
)
log2: Unary = _analytic(
    "log2", plain.log2, lambda x: 1 / (x * math.log(2)), "The logarithm to base two."
)
log10: Unary = _analytic(
    "log10", plain.log10, lambda x: 1 / (x * math.log(10)), "The logarithm to base ten."
)
sin: Unary = _analytic(
    "sin", lang.sin, lambda x: cos(x), "The sine, accurate for angles of any size."
)
cos: Unary = _analytic(
    "cos", lang.cos, lambda x: -sin(x), "The cosine, accurate for angles of any size."
)
tan: Unary = _analytic("tan", reals.tan, lambda x: 1 + tan(x) ** 2, "The tangent.")
asin: Unary = _analytic(
    "asin", reals.asin, lambda x: 1 / sqrt((1 - x) * (1 + x)), "The inverse sine."
)
acos: Unary = _analytic(
    "acos", reals.acos, lambda x: -1 / sqrt((1 - x) * (1 + x)), "The inverse cosine."
)
atan: Unary = _analytic("atan", reals.atan, lambda x: 1 / (1 + x * x), "The inverse tangent.")
sinh: Unary = _analytic("sinh", reals.sinh, lambda x: cosh(x), "The hyperbolic sine.")
cosh: Unary = _analytic("cosh", reals.cosh, lambda x: sinh(x), "The hyperbolic cosine.")
tanh: Unary = _analytic("tanh", plain.tanh, lambda x: 1 - tanh(x) ** 2, "The hyperbolic tangent.")
asinh: Unary = _analytic(
    "asinh", reals.asinh, lambda x: 1 / sqrt(1 + x * x), "The inverse hyperbolic sine."
)
acosh: Unary = _analytic(
    "acosh",
    reals.acosh,
    lambda x: 1 / (sqrt(x - 1) * sqrt(x + 1)),
    "The inverse hyperbolic cosine.",
)
atanh: Unary = _analytic(
    "atanh", reals.atanh, lambda x: 1 / ((1 - x) * (1 + x)), "The inverse hyperbolic tangent."
)

exp2: Unary = _real("exp2", plain.exp2, lambda x: exp2(x) * math.log(2), "Two to the power `x`.")
cbrt: Unary = _real("cbrt", reals.cbrt, lambda x: 1 / (3 * cbrt(x) ** 2), "The real cube root.")
sinc: Unary = _real(
    "sinc", reals.sinc, _sinc_slope, "`sin(pi * x) / (pi * x)`, and 1 at zero.", "D"
)
deg2rad = _real(
    "deg2rad", lambda x: x * (math.pi / 180), lambda x: math.pi / 180, "Degrees as radians."
)
rad2deg = _real(
    "rad2deg", lambda x: x * (180 / math.pi), lambda x: 180 / math.pi, "Radians as degrees."
)
atan2 = _of_two(
    "atan2",
    reals.atan2,
    "The angle of the point (`x2`, `x1`), from -π to π.",
    lambda y, x: x / hypot(y, x) / hypot(y, x),
    lambda y, x: -y / hypot(y, x) / hypot(y, x),
)
hypot: Binary = _of_two(
    "hypot",
    reals.hypot,
    "`sqrt(x1**2 + x2**2)`, without overflow on the way.",
    _share,
    lambda a, b: _share(b, a),
)
logaddexp: Binary = _of_two(
    "logaddexp",
    reals.logaddexp,
    "`log(exp(x1) + exp(x2))`, without overflow.",
    lambda a, b: exp(-logaddexp(b - a, 0)),
    lambda a, b: exp(-logaddexp(a - b, 0)),
)

# NumPy's names.
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
degrees, radians = rad2deg, deg2rad
