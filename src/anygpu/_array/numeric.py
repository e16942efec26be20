"""Rounding, signs, bounds, and the functions that stay accurate near zero."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from anygpu import lang
from anygpu._array.arithmetic import Operand, binary, compute, greater_of, lesser_of, unary
from anygpu._array.array import Array
from anygpu._array.terms import identity
from anygpu.lang import isnan, polynomial, select

_EXPM1 = [1 / math.factorial(n) for n in range(1, 10)]
_LOG1P = [2 / (2 * n + 1) for n in range(8)]


def exp_minus_one(x: Any) -> Any:
    direct = lang.exp(x) - 1.0
    return select(abs(x) < 0.5, x * polynomial(x, _EXPM1), direct)


def log_one_plus(x: Any) -> Any:
    """Drivers bound only the absolute error of `log` between ½ and 2, so a series covers that."""
    ratio = x / (2.0 + x)
    series = ratio * polynomial(ratio * ratio, _LOG1P)
    return select((x >= -0.5) & (x <= 1.0), series, lang.log(1.0 + x))


def _sign(x: Any) -> Any:
    one = 1.0 if x.type.is_float else 1
    return select(x > 0, one, select(x < 0, -one, x) if x.type.is_float or x.type.is_signed else x)


def _heaviside(x: Any, at_zero: Any) -> Any:
    return select(isnan(x), x, select(x == 0.0, at_zero, select(x > 0.0, 1.0, 0.0)))


def _half_away(x: Any) -> Any:
    whole = lang.trunc(x)
    return select(abs(x - whole) >= 0.5, whole + _sign(x), whole)


def _on_floats(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if x.type.is_float else x


def bounded(x: Any, low: Any, high: Any) -> Any:
    """As NumPy's clip: NaN wins."""
    return lesser_of(greater_of(x, low), high)


_ROUNDINGS = {"even": _on_floats(lang.rint), "away": _on_floats(_half_away)}


def round(
    x: Array, /, *, halves: Literal["even", "away"] = "even", out: Array | None = None
) -> Array:
    """The nearest whole number. Halves go to the even one as in NumPy, or away from zero."""
    if halves not in _ROUNDINGS:
        raise ValueError(f'round: halves is "even" or "away", not {halves!r}')
    return compute("round", _ROUNDINGS[halves], x, out=out)


def clip(
    x: Array,
    /,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """`minimum(maximum(x, min), max)`. Either bound may be left out."""
    if min is None:
        upper = () if max is None else (max,)
        return compute("clip", lesser_of if upper else identity, x, *upper, out=out)
    if max is None:
        return compute("clip", greater_of, x, min, out=out)
    return compute("clip", bounded, x, min, max, out=out)


sign = unary("sign", _sign, "if", "-1, 0 or 1, by the sign of `x`; NaN stays NaN.")
square = unary("square", lambda x: x * x, "if", "`x * x`.")
expm1 = unary("expm1", exp_minus_one, "F", "`exp(x) - 1`, accurate near zero.")
log1p = unary("log1p", log_one_plus, "F", "`log(1 + x)`, accurate near zero.")
floor = unary("floor", _on_floats(lang.floor), "bif", "The greatest whole number not above `x`.")
ceil = unary("ceil", _on_floats(lang.ceil), "bif", "The least whole number not below `x`.")
trunc = unary("trunc", _on_floats(lang.trunc), "bif", "`x` without its fraction.")
heaviside = binary(
    "heaviside", _heaviside, "F", "0 where `x1` is negative, 1 where positive, else `x2`."
)
