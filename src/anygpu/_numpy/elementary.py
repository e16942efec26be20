"""Roots, exponentials, logarithms and angles of each element. Integers give floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anygpu import lang
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.complexes import Complex, by_kind
from anygpu._ops.map import analytic
from anygpu._ops.map.applying import Unary, binary, compute, unary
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


def _analytic(name: str, on_reals: Callable[[Any], Any], doc: str) -> Unary:
    return unary(name, by_kind(on_reals, getattr(analytic, name)), "Fc", doc)


def _argument(z: Any) -> Any:
    real, imag = z if isinstance(z, Complex) else (z, like(z, 0.0))
    return reals.atan2(imag, real)


def angle(z: Array, /, deg: bool = False) -> Array:
    """The angle of a complex number from the positive real axis, in radians unless `deg`."""
    result = compute("angle", _argument, z, takes="Fc", gives=dtypes.real_of)
    return rad2deg(result) if deg else result


sqrt = _analytic("sqrt", reals.sqrt, "The square root.")
exp = _analytic("exp", plain.exp, "e to the power `x`.")
expm1 = _analytic("expm1", plain.expm1, "`exp(x) - 1`, accurate near zero.")
log = _analytic("log", plain.log, "The natural logarithm.")
log1p = _analytic("log1p", plain.log1p, "`log(1 + x)`, accurate near zero.")
log2 = _analytic("log2", plain.log2, "The logarithm to base two.")
log10 = _analytic("log10", plain.log10, "The logarithm to base ten.")
sin = _analytic("sin", lang.sin, "The sine, accurate for angles of any size.")
cos = _analytic("cos", lang.cos, "The cosine, accurate for angles of any size.")
tan = _analytic("tan", reals.tan, "The tangent.")
asin = _analytic("asin", reals.asin, "The inverse sine.")
acos = _analytic("acos", reals.acos, "The inverse cosine.")
atan = _analytic("atan", reals.atan, "The inverse tangent.")
sinh = _analytic("sinh", reals.sinh, "The hyperbolic sine.")
cosh = _analytic("cosh", reals.cosh, "The hyperbolic cosine.")
tanh = _analytic("tanh", plain.tanh, "The hyperbolic tangent.")
asinh = _analytic("asinh", reals.asinh, "The inverse hyperbolic sine.")
acosh = _analytic("acosh", reals.acosh, "The inverse hyperbolic cosine.")
atanh = _analytic("atanh", reals.atanh, "The inverse hyperbolic tangent.")

exp2 = unary("exp2", plain.exp2, "F", "Two to the power `x`.")
cbrt = unary("cbrt", reals.cbrt, "F", "The real cube root.")
sinc = unary("sinc", reals.sinc, "D", "`sin(pi * x) / (pi * x)`, and 1 at zero.")
deg2rad = unary("deg2rad", lambda x: x * (math.pi / 180), "F", "Degrees as radians.")
rad2deg = unary("rad2deg", lambda x: x * (180 / math.pi), "F", "Radians as degrees.")
atan2 = binary("atan2", reals.atan2, "F", "The angle of the point (`x2`, `x1`), from -π to π.")
hypot = binary("hypot", reals.hypot, "F", "`sqrt(x1**2 + x2**2)`, without overflow on the way.")
logaddexp = binary("logaddexp", reals.logaddexp, "F", "`log(exp(x1) + exp(x2))`, without overflow.")

# NumPy's names.
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
degrees, radians = rad2deg, deg2rad
