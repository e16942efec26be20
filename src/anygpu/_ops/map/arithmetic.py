"""Arithmetic, logic and comparisons on each element."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any, overload

from anygpu import lang
from anygpu._compiler.terms import Call, Term, identity
from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays
from anygpu._core.complexes import Complex, by_kind, choose
from anygpu._core.layout import broadcast_shapes
from anygpu._ops.launch_cache import cached_call
from anygpu._ops.map import analytic
from anygpu._ops.map.applying import Binary, Operand, binary, compute, finish, operands_of, unary
from anygpu._ops.map.creation import as_term, has_dtype, result_dtype
from anygpu.lang import helper, i32, i64, isinf, isnan, select

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "bitwise_xor",
    "conj",
    "divide",
    "equal",
    "floor_divide",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "positive",
    "pow",
    "remainder",
    "subtract",
    "where",
]


def greater_of(a: Any, b: Any) -> Any:
    """As NumPy's maximum: NaN wins."""
    return select((a > b) | isnan(a) if a.type.is_float else a > b, a, b)


def lesser_of(a: Any, b: Any) -> Any:
    return select((a < b) | isnan(a) if a.type.is_float else a < b, a, b)


@helper
def _float_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """By long division, in which every subtraction is exact."""
    undefined = isnan(a) | isinf(a) | isnan(b) | (b == 0.0)
    rest, unit = select(undefined, 0.0, builtins.abs(a)), select(undefined, 1.0, builtins.abs(b))
    step = unit
    while step <= rest * 0.5:
        step *= 2.0
    while rest >= unit and step >= unit:
        rest -= select(rest >= step, step, 0.0)
        step *= 0.5
    rest = select(a < 0.0, -rest, rest)
    wraps = (rest != 0.0) & ((a < 0.0) != (b < 0.0))
    plain = a / b
    quotient = lang.copysign(lang.rint((a - rest) / b) - select(wraps, 1.0, 0.0), plain)
    # With an infinity, the standard prefers `floor(a / b)` to Python's answers.
    quotient = select(undefined | isinf(b), plain, quotient)
    return quotient, select(undefined, math.nan, lang.copysign(select(wraps, rest + b, rest), b))


@helper
def _whole_divmod(a: Any, b: Any) -> Any:
    b = select(b == 0, 1, b)  # or a driver may take it to be nonzero, and drop later tests of it
    if a.type.size == 8 and a.type.is_signed and (builtins.abs(a) | builtins.abs(b)) >> 31 == 0:
        short = divmod(i32(a), i32(b))  # which vector units can do, unlike the long one
        return i64(short[0]), i64(short[1])
    return divmod(a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    return _float_divmod(a, b)[0] if a.type.is_float else select(b == 0, 0, _whole_divmod(a, b)[0])


def _remainder(a: Any, b: Any) -> Any:
    return _float_divmod(a, b)[1] if a.type.is_float else _whole_divmod(a, b)[1]


@helper
def _power(base: Any, exponent: Any) -> Any:
    if not base.type.is_float:
        result = base * 0 + 1
        if base.type.is_signed:  # a fraction is cut to 0, as in PyTorch; only ±1 give none
            result = select((exponent < 0) & (builtins.abs(base) != 1), 0, result)
            exponent = select(exponent < 0, exponent & 1, exponent)
        while exponent > 0:
            result *= select(exponent & 1 != 0, base, 1)
            base, exponent = base * base, exponent >> 1
        return result
    return lang.power(base, exponent)


_POWER = by_kind(_power, analytic.power)
_SMALL_POWERS = {n: (lambda x, n=n: x**n) for n in range(5)}


def pow(x1: Operand, x2: Operand, /, out: Array | None = None) -> Array:
    """`x1 ** x2`."""
    exact = isinstance(x1, Array) and (isinstance(x2, int) or dtypes.is_inexact(x1.dtype))
    if exact and isinstance(x2, int | float) and not has_dtype(x2) and x2 in _SMALL_POWERS:
        return compute("pow", _SMALL_POWERS[int(x2)], x1, takes="ifc", out=out)
    if isinstance(x1, Array) and isinstance(x2, int) and x2 < 0 and not dtypes.is_inexact(x1.dtype):
        raise ValueError(f"pow: integers have no negative power, such as {x2}")
    return compute("pow", _POWER, x1, x2, takes="ifc", out=out)


@overload
def where(condition: Array, /) -> tuple[Array, ...]: ...
@overload
def where(condition: Array, x1: Operand, x2: Operand, /) -> Array: ...
def where(condition: Array, x1: Any = None, x2: Any = None, /) -> Any:
    """`x1` where `condition` holds, and `x2` elsewhere. With neither, as `nonzero`."""
    if x1 is None and x2 is None:
        check_arrays("where", condition)
        return condition.nonzero()
    if x1 is None or x2 is None:
        raise TypeError("where takes both choices, or neither")
    return cached_call(where, (condition, x1, x2), _where, condition, x1, x2)


def _where(condition: Array, x1: Operand, x2: Operand) -> Array:
    (test, *choices), device = operands_of("where", [condition, x1, x2])
    dtype = result_dtype(choices)
    shape = broadcast_shapes("where", [v.shape for v in (test, *choices) if isinstance(v, Array)])
    parts: list[Term] = [as_term(test, shape, dtypes.bool_, device)]
    parts += [as_term(choice, shape, dtype, device) for choice in choices]
    return finish("where", Call(choose, tuple(parts), dtype), shape, device, None)


def _comparison(name: str, function: Callable[..., Any], takes: str, doc: str) -> Binary:
    within_range = binary(name, function, takes, doc, dtypes.bool_)

    @functools.wraps(within_range)
    def compare(x1: Operand, x2: Operand, /, out: Array | None = None) -> Array:
        try:
            return within_range(x1, x2, out=out)
        except OverflowError:  # an integer beyond the array's dtype compares as infinity does
            left, right = (
                (math.inf if x > 0 else -math.inf) if isinstance(x, Integral) else x
                for x in (x1, x2)
            )
            return within_range(left, right, out=out)

    return compare


add = binary("add", operator.add, "bifc", "`x1 + x2`.")
subtract = binary("subtract", operator.sub, "ifc", "`x1 - x2`.")
multiply = binary("multiply", operator.mul, "bifc", "`x1 * x2`.")
divide = binary("divide", operator.truediv, "Dc", "`x1 / x2`.")
floor_divide = binary("floor_divide", _floor_divide, "if", "`x1 // x2`; an integer over 0 is 0.")
remainder = binary("remainder", _remainder, "if", "`x1 % x2`, with the sign of `x2`.")
maximum = binary("maximum", greater_of, "bif", "The greater of each pair; NaN propagates.")
minimum = binary("minimum", lesser_of, "bif", "The lesser of each pair; NaN propagates.")
bitwise_and = binary("bitwise_and", operator.and_, "bi", "`x1 & x2`.")
bitwise_or = binary("bitwise_or", operator.or_, "bi", "`x1 | x2`.")
bitwise_xor = binary("bitwise_xor", operator.xor, "bi", "`x1 ^ x2`.")
equal = _comparison("equal", operator.eq, "bifc", "`x1 == x2`.")
not_equal = _comparison("not_equal", operator.ne, "bifc", "`x1 != x2`.")
less = _comparison("less", operator.lt, "bif", "`x1 < x2`.")
less_equal = _comparison("less_equal", operator.le, "bif", "`x1 <= x2`.")
greater = _comparison("greater", operator.gt, "bif", "`x1 > x2`.")
greater_equal = _comparison("greater_equal", operator.ge, "bif", "`x1 >= x2`.")

positive = unary("positive", identity, "ifc", "`+x`.")
negative = unary("negative", operator.neg, "ifc", "`-x`.")
abs = unary(
    "abs", by_kind(builtins.abs, analytic.magnitude), "bifc", "The absolute value.", dtypes.real_of
)
conj = unary("conj", by_kind(identity, Complex.conjugate), "bifc", "The complex conjugate.")
bitwise_invert = unary("bitwise_invert", operator.invert, "bi", "`~x`.")
