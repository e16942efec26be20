"""Sums of values that are kept as logarithms."""

from __future__ import annotations

import math
from typing import Any

from anygpu._autodiff.primitive import primitive
from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Input
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._numpy import elementary
from anygpu._ops.components import check_ordered
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.mapping import mapped
from anygpu._ops.reduce.reduction import Axes, Over, inexact_dtype
from anygpu.lang import exp, isinf, isnan, log, select


def _finite(value: Any) -> Any:
    return select(isinf(value) | isnan(value), 0.0, value)


def _shifted_exp(value: Any, top: Any) -> Any:
    return exp(value - _finite(top))


def _shifted_log(total: Any, top: Any) -> Any:
    return select(isinf(top) | isnan(top), top, log(total) + top)


def _weighted(gradient: Array, result: Array, x: Array, axis: Axes, keepdims: bool) -> tuple[Array]:
    kept, wide = Over.of("logsumexp", x, axis, keepdims).kept, dtypes.widened(x.dtype)
    if wide != x.dtype:  # the result has too few digits for an exponent
        x = x.astype(wide)
        result = logsumexp(x, axis)
    return (gradient.reshape(kept) * elementary.exp(x - result.reshape(kept)),)


@primitive(_weighted)
@launch_cached
def logsumexp(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow."""
    over = Over.of("logsumexp", x, axis, keepdims)
    check_ordered("logsumexp", x)
    dtype = inexact_dtype(x)
    values = terms.converted(Input(x), dtypes.widened(dtype))
    top = over.fold("max", values, -math.inf)
    total = over.fold("sum", Call(_shifted_exp, (values, over.spread(top)), top.dtype), 0)
    return over.shaped(mapped("logsumexp", _shifted_log, dtype, total, top))
