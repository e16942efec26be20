"""Reductions, scans and sorts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import anygpu as ag
from anygpu import nn
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._aten.memory_order import cast
from anygpu.torch._aten.table import maps
from anygpu.torch._aten.tensors import our_dtype

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> Any:
    """In ATen an empty list means every axis, and a number has an axis 0."""
    if dim is None or not x.ndim:
        return None
    return dim if isinstance(dim, int) else tuple(dim) or None


def _as(x: Array, dtype: Any) -> Array:
    return x if dtype is None else cast(x, our_dtype(dtype))


def _wide(x: Array) -> Array:
    return cast(x, dtypes.widened(x.dtype))


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
        return function(_as(x, dtype), axis=_axes(x, dim), keepdims=keepdim)

    return reduce


maps("sum.dim_IntList", takes_complex=True)(_reduction(ag.sum))
maps("mean mean.dim", takes_complex=True)(_reduction(ag.mean))
maps("prod prod.dim_int", takes_complex=True)(_reduction(ag.prod))
maps("amax max")(_reduction(ag.max))
maps("amin min")(_reduction(ag.min))
maps("argmax")(_reduction(ag.argmax))
maps("argmin")(_reduction(ag.argmin))


@maps("any any.dim any.dims")
def any_(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    if isinstance(dim, Sequence) and not dim:  # here alone, it means no axis
        return x != 0
    return ag.any(x, axis=_axes(x, dim), keepdims=keepdim)


@maps("max.dim")
def greatest(x: Array, dim: int, keepdim: bool = False) -> Iterator[Array]:
    return (_reduction(function)(x, dim, keepdim) for function in (ag.max, ag.argmax))


@maps("min.dim")
def least(x: Array, dim: int, keepdim: bool = False) -> Iterator[Array]:
    return (_reduction(function)(x, dim, keepdim) for function in (ag.min, ag.argmin))


@maps("var.correction")
def variance(
    x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    lost = 1 if correction is None else correction
    plain = ag.var(_wide(x), axis=_axes(x, dim), keepdims=keepdim)
    count = x.size // max(plain.size, 1)
    return plain * (count / (count - lost) if count > lost else math.inf) if lost else plain


@maps("var_mean.correction")
def variance_and_mean(
    x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Array]:
    return [variance(x, dim, correction, keepdim), _reduction(ag.mean)(x, dim, keepdim)]


@maps("linalg_vector_norm", takes_complex=True)
def vector_norm(
    x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    sizes, over = abs(_wide(_as(x, dtype))), {"axis": _axes(x, dim), "keepdims": keepdim}
    if math.isinf(ord):
        return (ag.max if ord > 0 else ag.min)(sizes, **over)
    if ord in (0, 1):
        return ag.sum(sizes if ord else sizes != 0, dtype=sizes.dtype, **over)
    if ord == 2:
        return ag.sqrt(ag.sum(sizes * sizes, **over))
    return ag.sum(sizes**ord, **over) ** (1 / ord)


def _along_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function that needs an axis take an array without one."""

    @functools.wraps(function)
    def call(x: Array, *arguments: Any, **keywords: Any) -> Any:
        result = function(ag.atleast_1d(x), *arguments, **keywords)
        if x.ndim:
            return result
        return result[0, ...] if isinstance(result, Array) else [part[0, ...] for part in result]

    return call


@maps("cumsum")
@_along_axis
def cumsum(x: Array, dim: int, dtype: Any = None) -> Array:
    return ag.cumsum(_as(x, dtype), dim)


@maps("cumprod")
@_along_axis
def cumprod(x: Array, dim: int, dtype: Any = None) -> Array:
    return ag.cumprod(_as(x, dtype), dim)


@maps("_softmax")
@_along_axis
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return nn.softmax(_wide(x) if half_to_float else x, dim)


@maps("_log_softmax")
@_along_axis
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    if not x.size:
        return x
    shifted = _wide(x) - x.max(axis=dim, keepdims=True)
    return shifted - ag.log(ag.exp(shifted).sum(axis=dim, keepdims=True))


@maps("sort sort.stable")
@_along_axis
def sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Array]:
    if descending and dtypes.is_float(x.dtype):  # NaN comes first, and ties keep their order
        indices = x.shape[dim] - 1 - ag.flip(ag.argsort(ag.flip(x, dim), dim), dim)
    else:
        indices = ag.argsort(x, dim, descending=descending)
    return [ag.take_along_axis(x, indices, dim), indices]


@maps("topk")
@_along_axis
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    return list(ag.topk(x, k, dim, largest=largest))
