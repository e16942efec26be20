"""Views and copies. No array changes once made, so a copy may be the array itself."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

import anygpu as ag
from anygpu._core.array import Array
from anygpu._core.layout import Layout
from anygpu.torch._aten.memory_order import cast, inverse, memory_order, permuted
from anygpu.torch._aten.scalars import checked
from anygpu.torch._aten.table import maps
from anygpu.torch._aten.tensors import our_dtype, torch_dtype

moves = functools.partial(maps, keeps_float16=True, takes_complex=True)

moves("view _unsafe_view")(ag.reshape)
moves("permute")(ag.permute_dims)
moves("unsqueeze")(ag.expand_dims)
moves("repeat")(ag.tile)


def along(x: Array, dim: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), key, ...)


@moves("alias clone")
def same(x: Array, memory_format: Any = None) -> Array:
    return x


@maps("_to_copy prims::convert_element_type")
def convert(x: Array, dtype: Any = None, **placement: Any) -> Array:
    return x


@maps("copy")
def copy(x: Array, src: Array, non_blocking: bool = False) -> Array:
    return ag.broadcast_to(src, x.shape)


@moves("expand")
def expand(x: Array, size: Sequence[int], implicit: bool = False) -> Array:
    return ag.broadcast_to(
        x, [x.shape[i] if n == -1 else n for i, n in enumerate(size, -len(size))]
    )


@moves("squeeze.dims")
def squeeze(x: Array, dim: Sequence[int]) -> Array:
    return ag.squeeze(x, [axis for axis in dim if x.ndim and x.shape[axis] == 1])


@moves("select.int")
def select(x: Array, dim: int, index: int) -> Array:
    return x[along(x, dim, index)]


@moves("slice.Tensor")
def slice_(
    x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x[along(x, dim, slice(start, end, step))]


@maps("slice_scatter", takes_complex=True)
def slice_scatter(x: Array, src: Array, *place: Any, **named_place: Any) -> Array:
    result = x.copy()
    slice_(result, *place, **named_place)[...] = src
    return result


@moves("split_with_sizes")
def split(x: Array, split_sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return ag.split(x, list(itertools.accumulate(split_sizes[:-1])), dim)


@moves("flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    return ag.flip(x, dims) if x.ndim else x


@moves("diagonal")
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return ag.diagonal(x, offset, dim1, dim2)


@moves("unfold")
def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    last = x.shape[dimension] - size
    shape, strides, offset = x[along(x, dimension, slice(0, last + 1, step))]._layout
    return x._view(Layout((*shape, size), (*strides, x._layout.strides[dimension]), offset))


@moves("cat")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    parts = [part for part in tensors if part.size]  # an empty vector goes with any shape
    parts = parts or [part for part in tensors if part.shape != (0,)] or list(tensors)
    order = memory_order(max(parts, key=lambda part: part.size))
    dtype = our_dtype(
        functools.reduce(torch.promote_types, {torch_dtype(x.dtype) for x in tensors})
    )
    ordered = [permuted(cast(part, dtype), order) for part in parts]
    joined = ag.concat(ordered, order.index(dim % len(order)))
    return permuted(joined, inverse(order))


@moves("constant_pad_nd")
def pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    """Negative widths trim."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    order = memory_order(x)
    added = [[max(n, 0) for n in widths[axis]] for axis in order]
    if any(map(any, added)):
        padded = ag.pad(permuted(x, order), added, constant_values=checked(value, x.dtype))
        x = permuted(padded, inverse(order))
    return x[(*(slice(max(-before, 0), min(after, 0) or None) for before, after in widths), ...)]
