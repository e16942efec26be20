"""Sums of values that are kept as logarithms."""

from __future__ import annotations

import math
from typing import Any

from anygpu._array import dtypes, terms
from anygpu._array.array import Array
from anygpu._array.parts import check_ordered
from anygpu._array.reduction import Axes, Over, inexact_dtype
from anygpu._array.shortcuts import with_shortcuts
from anygpu._array.terms import Call, Input
from anygpu._routines.mapping import mapped
from anygpu.lang import exp, isinf, isnan, log, select


def _finite(value: Any) -> Any:
    return select(isinf(value) | isnan(value), 0.0, value)


def _shifted_exp(value: Any, top: Any) -> Any:
    return exp(value - _finite(top))


def _shifted_log(total: Any, top: Any) -> Any:
    return select(isinf(top) | isnan(top), top, log(total) + top)


@with_shortcuts
def logsumexp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow."""
    over = Over.of("logsumexp", x, axis, keepdims)
    check_ordered("logsumexp", x)
    dtype = inexact_dtype(x)
    values = terms.converted(Input(x), dtypes.widened(dtype))
    top = over.fold("max", values, -math.inf)
    total = over.fold("sum", Call(_shifted_exp, (values, over.spread(top)), top.dtype), 0)
    return over.shaped(mapped("logsumexp", _shifted_log, dtype, total, top))
