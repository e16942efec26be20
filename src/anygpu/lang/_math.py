"""Mathematical functions, on numbers and vectors alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anygpu._errors import KernelError
from anygpu.lang import _values
from anygpu.lang._builder import builder
from anygpu.lang._ir import Op, Type
from anygpu.lang._packed import mul_high
from anygpu.lang._types import bitcast, f32, i32, u32, u64
from anygpu.lang._values import as_scalar, coerce, common_type, compute, convert, each, extreme

T = TypeVar("T")

# Taylor series: on these short ranges they are within an ULP, and need no fitted constants.
_EXP2 = [math.log(2) ** n / math.factorial(n) for n in range(8)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(6)]
_ATANH = [2 / (2 * n + 1) / math.log(2) for n in range(5)]
_TANH = [-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
# The bits of 1 / 2π, after one word of zeros.
_TURNS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def _float_function(wide: bool) -> Callable[[Callable[[Any], Any]], Callable[[T], T]]:
    """Lift a function of one float over integers and vectors; `wide` if it is right for f64."""

    def lift(function: Callable[[Any], Any]) -> Callable[[T], T]:
        def one(value: Any) -> Any:
            scalar = as_scalar(value)
            if scalar.type is Type.F64 and not wide:
                raise KernelError(f"{function.__name__} takes f32, not f64")
            return function(scalar if scalar.type.is_float else convert(scalar, Type.F32))

        return functools.wraps(function)(lambda value: each(one, value))

    return lift


def select(condition: Any, if_true: T, if_false: T) -> T:
    """Choose without branching; both values are computed."""
    return each(_values.select, condition, if_true, if_false)  # type: ignore[no-any-return]


def clamp(value: T, low: Any, high: Any) -> T:
    """`min(max(value, low), high)`."""
    result: T = each(lambda x, a, b: extreme(Op.MIN, extreme(Op.MAX, x, a), b), value, low, high)
    return result


def fma(a: Any, b: Any, c: T) -> T:
    """`a * b + c` on floats, in one instruction where there is one."""

    def one(*values: Any) -> Any:
        wide = Type.F64 in (common_type(*values[:2]), common_type(*values[1:]))
        kind = Type.F64 if wide else Type.F32
        return compute(Op.FMA, kind, *(coerce(value, kind) for value in values))

    return each(one, a, b, c)  # type: ignore[no-any-return]


def polynomial(x: T, coefficients: Sequence[float]) -> T:
    """The polynomial with these coefficients, the constant one first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total  # type: ignore[no-any-return]


def _beyond_infinity(x: Any) -> tuple[Any, Any]:
    """Drivers may assume that NaN and infinity never occur, so both are found by their bits."""
    if x.type is Type.F64:
        return bitcast(x, u64) << 1, 0x7FF << 53
    return bitcast(x, u32) << 1, 0xFF << 24


def isnan(x: Any) -> Any:
    """Whether a float is NaN."""
    return _float_function(True)(lambda v: (pair := _beyond_infinity(v))[0] > pair[1])(x)


def isinf(x: Any) -> Any:
    """Whether a float is infinite."""
    return _float_function(True)(lambda v: (pair := _beyond_infinity(v))[0] == pair[1])(x)


@_float_function(wide=True)
def floor(x: Any) -> Any:
    """The greatest whole float not above `x`."""
    return compute(Op.FLOOR, x.type, x)


@_float_function(wide=True)
def ceil(x: Any) -> Any:
    """The least whole float not below `x`."""
    return compute(Op.CEIL, x.type, x)


@_float_function(wide=True)
def trunc(x: Any) -> Any:
    """`x` without its fraction."""
    return compute(Op.TRUNC, x.type, x)


@_float_function(wide=True)
def rint(x: Any) -> Any:
    """The nearest whole float, halves going to the even one."""
    return compute(Op.ROUND_EVEN, x.type, x)


@_float_function(wide=True)
def sqrt(x: Any) -> Any:
    """The square root."""
    return compute(Op.SQRT, x.type, x)


@_float_function(wide=True)
def rsqrt(x: Any) -> Any:
    """One over the square root."""
    return compute(Op.RSQRT, x.type, x)


@_float_function(wide=False)
def exp2(x: Any) -> Any:
    """Two to the power `x`."""
    if builder().target.native_exp:
        return compute(Op.EXP2, Type.F32, x)
    # Results below the normal range are zero, as on GPUs: subnormals are very slow on CPUs.
    bounded = clamp(x, -125.0, 128.0)
    whole = rint(bounded)
    half_scale = bitcast((i32(whole) + 126) << 23, f32)
    power = polynomial(bounded - whole, [2 * c for c in _EXP2]) * half_scale
    return select(x >= -125.0, power, select(isnan(x), x, 0.0))


@_float_function(wide=False)
def exp(x: Any) -> Any:
    """e to the power `x`."""
    return exp2(x * math.log2(math.e))


@_float_function(wide=False)
def log2(x: Any) -> Any:
    """The logarithm to base two."""
    if builder().target.native_exp:
        return compute(Op.LOG2, Type.F32, x)
    tiny = x < 2.0**-126
    root_half = 0x3F3504F3  # puts the mantissa in [√½, √2)
    shifted = bitcast(select(tiny, x * 2.0**24, x), i32) - root_half
    mantissa = bitcast((shifted & 0x7FFFFF) + root_half, f32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    exponent = f32((shifted >> 23) - select(tiny, 24, 0))
    result = fma(ratio, polynomial(ratio * ratio, _ATANH), exponent)
    result = select(x > 0.0, result, select(x == 0.0, -math.inf, math.nan))
    return select(x == math.inf, x, result)


@_float_function(wide=False)
def log(x: Any) -> Any:
    """The natural logarithm."""
    return log2(x) * math.log(2)


@_float_function(wide=False)
def tanh(x: Any) -> Any:
    """The hyperbolic tangent. Unlike some drivers' own, it cannot overflow."""
    decay = exp(-2.0 * extreme(Op.MIN, abs(x), 20.0))  # type: ignore[operator]
    size = (1.0 - decay) / (1.0 + decay)
    small = fma(x * (x * x), polynomial(x * x, _TANH), x)
    return select((abs(x) < 0.25) | isnan(x), small, select(x < 0.0, -size, size))


def _sin_cos(angle: Any, quadrant: Any) -> tuple[Any, Any]:
    """Of `angle`, at most π/4 in size, plus whole quarter turns."""
    square = angle * angle
    sine = fma(angle * square, polynomial(square, _SIN), angle)
    cosine = polynomial(square, _COS)
    odd = quadrant & 1 != 0
    sine, cosine = select(odd, cosine, sine), select(odd, sine, cosine)
    return select(quadrant & 2 != 0, -sine, sine), select((quadrant + 1) & 2 != 0, -cosine, cosine)


def _split_phase(phase: Any) -> tuple[Any, Any]:
    quadrant = (phase + (1 << 29)) >> 30
    return f32(i32(phase - (quadrant << 30))) * (math.tau / 2**32), quadrant


def sin_cos_of_phase(phase: int) -> tuple[float, float]:
    """The sine and cosine of a u32 that counts 2^-32 turns."""
    return _sin_cos(*_split_phase(phase))


def _reduced_sin_cos(x: Any) -> tuple[Any, Any]:
    """Drivers promise nothing beyond ±π, so the angle is reduced here, exactly, in integers."""
    bits: Any = bitcast(x, u32)
    mantissa = bits & 0x7FFFFF | 0x800000
    skipped = (bits >> 23 & 0xFF) - 118  # bits of _TURNS that only make whole turns
    words: list[Any] = [u32(word) for word in _TURNS[:3]]
    for first in range(1, 5):
        words = [select(skipped >> 5 == first, u32(_TURNS[first + i]), words[i]) for i in range(3)]
    shift = skipped & 31
    high, low = (words[i] << shift | words[i + 1] >> 1 >> (31 - shift) for i in range(2))
    phase = mantissa * high + mul_high(mantissa, low)
    angle, quadrant = _split_phase(select(x < 0.0, -phase, phase))
    near = abs(x) <= math.pi / 4
    sine, cosine = _sin_cos(select(near, x, angle), select(near, 0, quadrant))
    finite = bits << 1 < 0xFF << 24
    return select(finite, sine, math.nan), select(finite, cosine, math.nan)


@_float_function(wide=False)
def sin(x: Any) -> Any:
    """The sine, accurate for angles of any size."""
    return _reduced_sin_cos(x)[0]


@_float_function(wide=False)
def cos(x: Any) -> Any:
    """The cosine, accurate for angles of any size."""
    return _reduced_sin_cos(x)[1]
