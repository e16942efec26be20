"""Reads and writes at places that arrays name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._aten.errors import from_start
from anygpu.torch._aten.scalars import checked
from anygpu.torch._aten.shapes import along
from anygpu.torch._aten.table import Limit, maps


def _masks(indices: Sequence[Any]) -> int:
    return sum(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    masks = (i != 0 if i is not None and i.dtype == dtypes.uint8 else i for i in indices)
    return tuple(slice(None) if index is None else index for index in masks)


@maps("embedding")
def embedding(weight: Array, indices: Array, *for_training: Any, **also_for_training: Any) -> Array:
    return ag.take(weight, from_start(indices), axis=0)


@maps("embedding_dense_backward")
def embedding_backward(
    gradient: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    ids, rows = indices.reshape(-1), gradient.reshape(indices.size, gradient.shape[-1])
    zeros = ag.zeros((num_weights, rows.shape[1]), dtype=rows.dtype, device=rows.device)
    if scale_grad_by_freq:
        ones = ag.ones_like(ids, dtype=dtypes.int32)
        counts = index_add(ag.zeros(num_weights, ones.dtype, device=ids.device), 0, ids, ones)
        rows = rows / counts[ids][:, None].astype(rows.dtype)
    rows = rows if padding_idx < 0 else ag.where((ids == padding_idx)[:, None], 0, rows)
    return index_add(zeros, 0, ids, rows)


@maps("index_select", takes_complex=True)
def index_select(x: Array, dim: int, index: Array) -> Array:
    taken = ag.take(ag.atleast_1d(x), from_start(index).reshape(-1), axis=dim)
    return taken if x.ndim else taken.reshape(())


def _spread(index: Array, dim: int, source: Array) -> Array:
    """A row of indices, as `scatter` takes them."""
    shape = [1] * source.ndim
    shape[dim] = index.size
    return ag.broadcast_to(index.reshape(shape), source.shape)


@maps("index_add", takes_complex=True)
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    source = ag.atleast_1d(source if alpha == 1 else source * checked(alpha, x.dtype))
    return _scattered(x, dim, _spread(from_start(index), dim, source), source, "sum", True)


@maps("index_reduce")
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    source = ag.atleast_1d(source)
    return _scattered(x, dim, _spread(from_start(index), dim, source), source, reduce, include_self)


def copy_slices(x: Array, dim: int, index: Array, source: Array) -> Array:
    target = ag.atleast_1d(x)
    target[along(target, dim, from_start(index).reshape(-1))] = source
    return x


@maps("index_copy", takes_complex=True)
def index_copy(x: Array, dim: int, index: Array, source: Array) -> Array:
    return copy_slices(x.copy(), dim, index, source)


@maps(
    "index.Tensor",
    takes_complex=True,
    reads_values=Limit("with a mask", lambda x, indices: _masks(indices)),
)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_key(indices)]


def _spreads_over_mask(x: Any, indices: Sequence[Any], values: Any, *_: Any, **__: Any) -> bool:
    lone_mask = len(indices) == 1 and indices[0].dtype == torch.bool
    return _masks(indices) > 0 and not (lone_mask and values.ndim == 0)


@maps(
    "index_put",
    takes_complex=True,
    reads_values=Limit("with a mask, unless alone and for one value", _spreads_over_mask),
)
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    key = _key(indices)
    if len(key) == 1 and key[0].dtype == dtypes.bool_ and not values.ndim:
        mask = key[0][(..., *[None] * (x.ndim - key[0].ndim))]
        return ag.where(mask, x + values if accumulate else values, x)
    return put(x.copy(), indices, values, accumulate)


def put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """`index_put`, in place."""
    key = _key(indices)
    if not accumulate:
        x[key] = values
        return x
    places = ag.arange(x.size, dtype=dtypes.int32, device=x.device).reshape(x.shape)[key]
    added = ag.broadcast_to(values, places.shape).reshape(-1)
    x[...] = _scattered(x.reshape(-1), 0, places.reshape(-1), added, "sum", True).reshape(x.shape)
    return x


@maps("gather", takes_complex=True)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:  # which may then have any shape
        return ag.zeros(index.shape, dtype=x.dtype, device=x.device)
    return ag.gather(ag.atleast_1d(x), dim, from_start(ag.atleast_1d(index))).reshape(index.shape)


@maps("scatter.src scatter.value")
def scatter(x: Array, dim: int, index: Array, src: Any) -> Array:
    if not index.size:
        return x
    values = ag.atleast_1d(src) if isinstance(src, Array) else checked(src, x.dtype)
    places = from_start(ag.atleast_1d(index))
    return ag.scatter(ag.atleast_1d(x), dim, places, values).reshape(x.shape)


def _scattered(x: Array, dim: int, index: Array, src: Array, how: Any, include_self: bool) -> Array:
    if not index.size:
        return x
    target, index, src = map(ag.atleast_1d, (x, index, src))
    result = ag.scatter_reduce(target, dim, index, src, how, include_self=include_self)
    return result.reshape(x.shape)


@maps("scatter_reduce.two")
def scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: Any, include_self: bool = True
) -> Array:
    return _scattered(x, dim, from_start(index), src, reduce, include_self)


@maps("scatter_add", takes_complex=True)
def scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return scatter_reduce(x, dim, index, src, "sum")
