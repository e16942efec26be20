"""Products of floats that overflow only if their result does.

A tree of partial products could meet both infinity and zero in `[2, 0.5, 2, 0.5, ...]`. So the
exponents are summed apart, and only mantissas are multiplied, a few at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Input, Term
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import DType
from anygpu._core.layout import Shape
from anygpu._ops.map import elementwise, scaling
from anygpu._ops.map.creation import assign
from anygpu._ops.reduce.reducing import fold_of

_AT_ONCE = 64  # so many mantissas, each below 2√2, multiply within float32


def _by_halves(out: Array, factors: Array) -> None:
    """Along the middle axis, for complex numbers, which no fold takes."""
    while (length := factors.shape[1]) > 1:
        half = length // 2
        products = factors[:, :half] * factors[:, half : 2 * half]
        if length % 2:
            products[:, 0] *= factors[:, -1]
        factors = products
    assign(out, factors)


def scaled_product(rows: Array, dtype: DType, reduce_into: Callable[..., None]) -> Array:
    """Along the last axis of a matrix that is not empty, as a column."""
    wide, count, device = dtypes.widened(dtype), len(rows), rows.device

    def of(function: Callable[[Any], Any], x: Array, gives: DType) -> Term:
        return Call(function, (terms.converted(terms.converted(Input(x), own), wide),), gives)

    def multiply(out: Array, x: Array, shape: Shape) -> None:
        mantissas = of(scaling.mantissa, x.reshape(shape), wide)
        if dtypes.is_complex(wide):
            _by_halves(out[:, None], elementwise.evaluate("prod", mantissas, shape, device))
        else:
            reduce_into(out[:, None], fold_of("prod", wide), mantissas, shape, (1,))

    own = dtype
    exponents: list[Array] = []
    while not exponents or rows.shape[1] > 1:
        exponents.append(allocate((count, 1), dtypes.int64, device))
        term = of(scaling.exponent, rows, dtypes.int64)
        reduce_into(exponents[-1], fold_of("sum", dtypes.int64), term, rows.shape, (1,))
        groups, rest = divmod(rows.shape[1], _AT_ONCE)
        fewer = allocate((count, groups + bool(rest)), wide, device)
        if groups:
            multiply(fewer[:, :groups], rows[:, rest:], (count, _AT_ONCE, groups))
        if rest:
            multiply(fewer[:, groups:], rows[:, :rest], (count, rest, 1))
        rows, own = fewer, wide
    return scaling.times_two_to(rows, sum(exponents[1:], exponents[0]), dtype)
