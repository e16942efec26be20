"""Truth values and shifts, on each element."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from anygpu._core.dtypes import bool_
from anygpu._ops.map.applying import binary, unary
from anygpu.lang import select
from anygpu.lang._ir import Type

__all__ = [
    "bitwise_left_shift",
    "bitwise_right_shift",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
]


def _truth(x: Any) -> Any:
    return x if getattr(x, "type", None) is Type.BOOL else x != 0


def _on_truths(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*map(_truth, values))


def _within_word(count: Any) -> Any:
    """Hardware takes a count modulo the width, where NumPy shifts everything out."""
    return (count >= 0) & (count < 8 * count.type.size)


def _left_shift(x: Any, count: Any) -> Any:
    return select(_within_word(count), x << count, 0)


def _right_shift(x: Any, count: Any) -> Any:
    sign = x >> (8 * x.type.size - 1) if x.type.is_signed else 0
    return select(_within_word(count), x >> count, sign)


logical_and = binary("logical_and", _on_truths(operator.and_), "bifc", "Whether both hold.", bool_)
logical_or = binary("logical_or", _on_truths(operator.or_), "bifc", "Whether either holds.", bool_)
logical_xor = binary("logical_xor", _on_truths(operator.xor), "bifc", "Whether one holds.", bool_)
logical_not = unary("logical_not", _on_truths(operator.invert), "bifc", "Whether `x` is 0.", bool_)
bitwise_left_shift = binary("bitwise_left_shift", _left_shift, "I", "`x1 << x2`.")
bitwise_right_shift = binary("bitwise_right_shift", _right_shift, "I", "`x1 >> x2`.")
