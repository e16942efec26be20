"""Reads and writes at places that arrays name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._operators.table import Limit, maps


def _masks(indices: Sequence[Any]) -> int:
    return sum(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@maps("embedding")
def embedding(weight: Array, indices: Array, *for_training: Any, **also_for_training: Any) -> Array:
    return ag.take(weight, indices, axis=0)


@maps("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return ag.take(x, index.reshape(-1), axis=dim) if x.ndim else x


@maps("index.Tensor", limit=Limit("with a mask", lambda x, indices: _masks(indices)))
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_key(indices)]


def _spreads_over_mask(x: Any, indices: Sequence[Any], values: Any, *_: Any, **__: Any) -> bool:
    lone_mask = len(indices) == 1 and indices[0].dtype == torch.bool
    return _masks(indices) > 0 and not (lone_mask and values.ndim == 0)


@maps("index_put", limit=Limit("with a mask, unless alone and for one value", _spreads_over_mask))
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    key = _key(indices)
    if isinstance(key[0], Array) and key[0].dtype == dtypes.bool_:
        mask = key[0][(..., *[None] * (x.ndim - key[0].ndim))]
        return ag.where(mask, x + values if accumulate else values, x)
    if accumulate:
        places = ag.arange(x.size, device=x.device).reshape(x.shape)[key]
        added = ag.broadcast_to(values, places.shape).reshape(-1)
        return scatter_add(x.reshape(-1), 0, places.reshape(-1), added).reshape(x.shape)
    result = x.copy()
    result[key] = values
    return result


@maps("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    if not index.size:  # which may then have any shape
        return ag.zeros(index.shape, dtype=x.dtype, device=x.device)
    return ag.gather(ag.atleast_1d(x), dim, ag.atleast_1d(index)).reshape(index.shape)


@maps("scatter.src scatter.value")
def scatter(x: Array, dim: int, index: Array, src: Any) -> Array:
    values = ag.atleast_1d(src) if isinstance(src, Array) else src
    return ag.scatter(ag.atleast_1d(x), dim, ag.atleast_1d(index), values).reshape(x.shape)


@maps("scatter_reduce.two")
def scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: Any, include_self: bool = True
) -> Array:
    target, index, src = map(ag.atleast_1d, (x, index, src))
    result = ag.scatter_reduce(target, dim, index, src, reduce, include_self=include_self)
    return result.reshape(x.shape)


@maps("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return scatter_reduce(x, dim, index, src, "sum")
