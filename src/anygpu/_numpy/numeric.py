"""Rounding, signs, bounds and the classes of floats."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import ml_dtypes
import numpy as np

from anygpu import lang
from anygpu._autodiff.elementwise import flat, linear, unchanged, with_gradients, with_slopes
from anygpu._compiler.terms import identity
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.complexes import Complex, by_kind
from anygpu._core.dtypes import DType
from anygpu._ops.map import analytic
from anygpu._ops.map.applying import (
    Binary,
    Operand,
    Unary,
    binary,
    compute,
    operand_dtype,
    operands_of,
    unary,
)
from anygpu._ops.map.arithmetic import greater_of, lesser_of, where
from anygpu._ops.map.creation import result_dtype
from anygpu._ops.map.ufuncs import unary_ufunc
from anygpu.lang import _floats, bitcast, select
from anygpu.lang._extended import Extended

__all__ = [
    "ceil",
    "clip",
    "copysign",
    "floor",
    "heaviside",
    "isfinite",
    "isinf",
    "isnan",
    "nan_to_num",
    "nextafter",
    "reciprocal",
    "rint",
    "round",
    "sign",
    "signbit",
    "square",
    "trunc",
]

Function = Callable[[Any], Any]


def _sign(x: Any) -> Any:
    if x.type.is_float:
        unit = lang.copysign(_floats.like(x, 1.0), x)
        return select(lang.isnan(x), x, select(_floats.iszero(x), 0.0, unit))
    return select(x > 0, 1, select(x < 0, -1, x) if x.type.is_signed else x)


def _heaviside(x: Any, at_zero: Any) -> Any:
    return select(lang.isnan(x), x, select(x == 0.0, at_zero, select(x > 0.0, 1.0, 0.0)))


def _half_away(x: Any) -> Any:
    whole = lang.trunc(x)
    return select(abs(x - whole) >= 0.5, whole + _sign(x), whole)


def _on_parts(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of a real float, or of both parts of a complex number. Integers stay."""

    def apply(x: Any, *more: Any) -> Any:
        if isinstance(x, Complex):
            return Complex(*(function(part, *(z.real for z in more)) for part in x))
        return function(x, *more) if x.type.is_float else x

    return apply


def _whole(rounding: Function) -> Function:
    """Drivers may lose the sign of a zero."""
    return flat(_on_parts(lambda x: select(_floats.isfinite(x), lang.copysign(rounding(x), x), x)))


_ROUNDINGS = {"even": _whole(lang.rint), "away": _whole(_half_away)}


@functools.cache
def _to_decimals(decimals: int, halves: str) -> Function:
    rounding, scale = _ROUNDINGS[halves], 10.0 ** abs(decimals)

    def over_scale(x: Any) -> Any:
        """A GPU's own quotient may be 2.5 ULP out."""
        divisor = Extended.constant(Fraction(10 ** abs(decimals)), _floats.format_of(x))
        return Extended.of(x).over(divisor).rounded()

    def one(x: Any) -> Any:
        scaled = x * scale if decimals > 0 else over_scale(x)
        result = over_scale(rounding(scaled)) if decimals > 0 else rounding(scaled) * scale
        has_fraction = abs(scaled) < 1 / _floats.format_of(x).epsilon
        return select(has_fraction & _floats.isfinite(x), lang.copysign(result, x), x)

    return flat(_on_parts(one))


@functools.cache
def _to_multiple(unit: int, halves: str) -> Function:
    def one(x: Any) -> Any:
        below, rest = divmod(x, unit)
        tie_rises = below & 1 != 0 if halves == "even" else x > 0
        rises = (rest > unit // 2) | (rest == unit // 2) & tie_rises
        return select(rises, below + 1, below) * unit

    return one


def round(
    x: Array,
    /,
    decimals: int = 0,
    *,
    halves: Literal["even", "away"] = "even",
    out: Array | None = None,
) -> Array:
    """The nearest number with that many decimals. Halves go to the even one, or away from zero."""
    if halves not in _ROUNDINGS:
        raise ValueError(f'round: halves is "even" or "away", not {halves!r}')
    dtype, decimals = result_dtype(operands_of("round", [x])[0]), operator.index(decimals)
    inexact = dtypes.is_inexact(dtype)
    if decimals == 0 or (decimals > 0 and not inexact):
        return compute("round", _ROUNDINGS[halves], x, takes="bifc", out=out)
    held = dtypes.widened(dtype)
    most = int(math.log10(1 / float(np.finfo(held).tiny) if inexact else np.iinfo(held).max))
    if abs(decimals) > most:
        raise ValueError(f"round: {dtype} takes from -{most} to {most} decimals, not {decimals}")
    function = _to_decimals(decimals, halves) if inexact else _to_multiple(10**-decimals, halves)
    return compute("round", function, x, takes="ifc", out=out)


def bounded(x: Any, low: Any, high: Any) -> Any:
    """As NumPy's clip: NaN wins."""
    return lesser_of(greater_of(x, low), high)


with_gradients(
    bounded,
    lambda g, x, low, high: where((x < low) | (x > high) | (low > high), 0, g),
    lambda g, x, low, high: where((x < low) & (low <= high), g, 0),
    lambda g, x, low, high: where((x > high) | (low > high), g, 0),
)


@functools.cache
def _keeping(own: DType | None) -> Callable[[DType], DType]:
    """Cached, since a call is only recognised again by the same function."""

    def kept(dtype: DType) -> DType:
        return own if own is not None and dtypes.kind_of(own) == dtypes.kind_of(dtype) else dtype

    return kept


def clip(
    x: Array,
    /,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """`minimum(maximum(x, min), max)`. Either bound may be left out.

    With float32 as the default float, `x` keeps its dtype beside wider bounds of its own kind.
    """
    own = x.dtype if isinstance(x, Array) else None
    if own is not None and own.kind in "iu":
        limits = np.iinfo(own)
        min = builtins.max(min, limits.min) if isinstance(min, int) else min
        max = builtins.min(max, limits.max) if isinstance(max, int) else max
    bounds = [bound for bound in (min, max) if bound is not None]
    one_sided = lesser_of if min is None else greater_of
    function: Any = (identity, one_sided, bounded)[len(bounds)]
    return compute(
        "clip",
        function,
        x,
        *bounds,
        gives=None if dtypes.follows_numpy() else _keeping(own),
        out=out,
    )


@functools.cache
def _next_in(dtype: DType) -> Callable[[Any, Any], Any]:
    """In integers throughout, since a GPU may take subnormal numbers for zero."""
    element, sign_bit = dtypes.ELEMENT[dtype], 1 << 8 * dtype.itemsize - 1
    narrow = dtype.itemsize < 4

    def step(x: Any, goal: Any) -> Any:
        start, end = (element.encode(v) if narrow else _floats.bits_of(v) for v in (x, goal))
        size, wanted = start & sign_bit - 1, end & sign_bit - 1
        grows = ((start ^ end) & sign_bit == 0) & (wanted > size)
        moved = select(size == 0, end & sign_bit | 1, select(grows, start + 1, start - 1))
        bits = select((start == end) | (size | wanted == 0), end, moved)
        result = element.decode(bits) if narrow else bitcast(bits, _floats.format_of(x).element)
        return select(lang.isnan(x) | lang.isnan(goal), math.nan, result)

    return linear(step, unchanged)


def nextafter(x1: Operand, x2: Operand, /, out: Array | None = None) -> Array:
    """The next float after `x1` towards `x2`."""
    operands, _ = operands_of("nextafter", [x1, x2])
    step = _next_in(dtypes.real_of(operand_dtype(operands, "F")))
    return compute("nextafter", step, x1, x2, takes="F", out=out)


@_on_parts
def _finite(x: Any, for_nan: Any, highest: Any, lowest: Any) -> Any:
    limit = select(_floats.signbit(x), lowest, highest)
    return select(lang.isnan(x), for_nan, select(lang.isinf(x), limit, x))


def _where_finite(gradient: Array, x: Array, *_: Any) -> Array:
    if dtypes.is_complex(x.dtype):
        return _where_finite(gradient.real, x.real) + 1j * _where_finite(gradient.imag, x.imag)
    return where(isfinite(x), gradient, 0)


with_gradients(_finite, _where_finite)


def nan_to_num(
    x: Array, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """`x` with NaN replaced, and infinities too: by default, with the largest finite numbers."""
    dtype = result_dtype(operands_of("nan_to_num", [x])[0])
    if not dtypes.is_inexact(dtype):
        return x.copy()
    most = float(ml_dtypes.finfo(dtypes.real_of(dtype)).max)  # type: ignore[no-untyped-call]
    limits = most if posinf is None else posinf, -most if neginf is None else neginf
    numbers = [n.item() if isinstance(n, np.generic) else n for n in (nan, *limits)]
    return compute("nan_to_num", _finite, x, *numbers, takes="fc")


def _one_over(x: Any) -> Any:
    is_whole = not isinstance(x, Complex) and not x.type.is_float
    return select(abs(x) == 1, x, 0) if is_whole else 1.0 / x


def _reciprocal(x: Operand, out: Array | None) -> Array:
    takes = "Ifc" if dtypes.follows_numpy() else "Dc"
    return compute("reciprocal", _one_over, x, takes=takes, out=out)


def _class_test(
    name: str, test: Function, on_complex: Function, of_integers: bool, doc: str
) -> Unary:
    def on_reals(x: Any) -> Any:
        return test(x) if x.type.is_float else of_integers

    return unary(name, by_kind(on_reals, on_complex), "bifc", doc, dtypes.bool_)


def _of_direction(gradient: Array, z: Array) -> Array:
    """Only a turn changes the sign of a complex number."""
    if not dtypes.is_complex(z.dtype):
        return gradient._filled(0)
    return 1j * sign(z) * (sign(z).conj() * gradient).imag / where(z == 0, 1, abs(z))


_SIGN = with_gradients(by_kind(_sign, analytic.sign), _of_direction)
with_slopes(_one_over, lambda x: -1 / x / x)
with_slopes(lang.copysign, lambda a, b: sign(a) * sign(copysign(a, b)))
with_gradients(_heaviside, None, lambda g, x, _: where(x == 0, g, 0))

isnan = _class_test("isnan", lang.isnan, analytic.has_nan, False, "Whether any part is NaN.")
isinf = _class_test("isinf", lang.isinf, analytic.has_inf, False, "Whether any part is infinite.")
isfinite = _class_test(
    "isfinite",
    _floats.isfinite,
    lambda z: _floats.isfinite(z.real) & _floats.isfinite(z.imag),
    True,
    "Whether no part is NaN or infinite.",
)
signbit = unary("signbit", _floats.signbit, "F", "Whether the sign is set, as in -0.", dtypes.bool_)
sign: Unary = unary("sign", _SIGN, "ifc", "`x / abs(x)`, and 0 for zero.")
copysign: Binary = binary("copysign", lang.copysign, "F", "`x1` with the sign of `x2`.")
square = unary("square", with_slopes(lambda x: x * x, lambda x: 2 * x), "Ifc", "`x * x`.")
reciprocal = unary_ufunc("reciprocal", _reciprocal, "`1 / x`; of integers, its whole part.")
floor = unary("floor", _whole(lang.floor), "bif", "The greatest whole number not above `x`.")
ceil = unary("ceil", _whole(lang.ceil), "bif", "The least whole number not below `x`.")
trunc = unary("trunc", _whole(lang.trunc), "bif", "`x` without its fraction.")
rint = unary(
    "rint", _ROUNDINGS["even"], "Fc", "The nearest whole float; halves go to the even one."
)
heaviside = binary(
    "heaviside", _heaviside, "F", "0 where `x1` is negative, 1 where positive, else `x2`."
)
