"""Rearranging arrays, and adding or removing elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anygpu._core.array import Array
from anygpu._core.layout import as_shape, axis_index, axis_indices
from anygpu._integers import ceil_div
from anygpu._numpy.joining import concat, tile
from anygpu._ops.index.compaction import flatnonzero
from anygpu._ops.index.indexing import take
from anygpu._ops.index.views import atleast_2d, broadcast_to, moveaxis, split
from anygpu._ops.map import arithmetic
from anygpu._ops.map.creation import asarray, result_dtype, zeros
from anygpu._ops.operands import arrays_of, beside

__all__ = [
    "atleast_3d",
    "block",
    "copyto",
    "delete",
    "dsplit",
    "insert",
    "resize",
    "rollaxis",
    "trim_zeros",
]


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """A key that applies `key` to one axis, which is counted from the front."""
    return (*[slice(None)] * axis, key)


def check_target(name: str, x: Any) -> None:
    if not isinstance(x, Array):
        raise TypeError(f"{name} writes to an anygpu array, not to {type(x).__name__}")


def atleast_3d(*arys: Any) -> Any:
    """Views of three dimensions or more: a row becomes (1, n, 1), and a matrix (m, n, 1)."""
    views = [x if x.ndim > 2 else atleast_2d(x)[..., None] for x in arrays_of("atleast_3d", *arys)]
    return views[0] if len(views) == 1 else tuple(views)


def dsplit(ary: Array, indices_or_sections: Any) -> Sequence[Array]:
    """As `split` along the third axis."""
    if ary.ndim < 3:
        raise ValueError(f"dsplit takes three dimensions or more, not shape {ary.shape}")
    return split(ary, indices_or_sections, 2)


def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    """A view with `axis` moved to lie before the one at `start`."""
    axis = axis_index("rollaxis", axis, a.ndim)
    start = start if start == a.ndim else axis_index("rollaxis", start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


def _leaves(nested: Any, depth: int = 0) -> Iterator[tuple[Any, int]]:
    if isinstance(nested, tuple):
        raise TypeError("block arranges lists, not tuples")
    if not isinstance(nested, list):
        yield nested, depth
    elif not nested:
        raise ValueError("block: a list is empty")
    else:
        for item in nested:
            yield from _leaves(item, depth + 1)


def block(arrays: Any) -> Array:
    """One array from nested lists of blocks. The innermost lists join along the last axis."""
    leaves, depths = zip(*_leaves(arrays), strict=True)
    if len(set(depths)) > 1:
        raise ValueError("block: the lists are nested to different depths")
    blocks = arrays_of("block", *leaves)
    ndim, rest = max(depths[0], *(x.ndim for x in blocks)), iter(blocks)

    def joined(nested: Any, axis: int) -> Array:
        if axis:
            return concat([joined(item, axis + 1) for item in nested], axis)
        x = next(rest)
        return x.reshape((1,) * (ndim - x.ndim) + x.shape)

    return joined(arrays, -depths[0]) if depths[0] else blocks[0].copy()


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    """Write `src` into `dst`, where a mask is true."""
    check_target("copyto", dst)
    source = src if type(src) in (int, float, complex) else beside("copyto", dst, src)
    own = source.dtype if isinstance(source, Array) else result_dtype([dst, source])
    if not np.can_cast(own, dst.dtype, casting):
        raise TypeError(f"copyto cannot cast {own} to {dst.dtype} by the rule {casting!r}")
    if where is True:
        dst[...] = source
    else:
        values = asarray(source, dst.dtype, device=dst.device)
        dst[...] = arithmetic.where(beside("copyto", dst, where), values, dst)


def _flat_unless(name: str, x: Array, axis: int | None) -> tuple[Array, int]:
    return (x.reshape(-1), 0) if axis is None else (x, axis_index(name, axis, x.ndim))


def _on_host(key: Any) -> Any:
    """These indices decide a shape, so they have to be read."""
    return np.asarray(key) if isinstance(key, Array) else key


def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    """`arr` without the entries that indices, a slice or a mask name."""
    x, axis = _flat_unless("delete", arr, axis)
    kept = np.delete(np.arange(x.shape[axis]), _on_host(obj))
    return take(x, asarray(kept, device=x.device), axis=axis)


def insert(arr: Array, obj: Any, values: Any, axis: int | None = None) -> Array:
    """`arr` with `values` before the entries that `obj` names."""
    x, axis = _flat_unless("insert", arr, axis)
    length, key = x.shape[axis], _on_host(obj)
    new = asarray(values, x.dtype, device=x.device)
    new = new.reshape((1,) * (x.ndim - new.ndim) + new.shape)
    places = np.arange(*key.indices(length)) if isinstance(key, slice) else np.asarray(key)
    places = np.flatnonzero(places) if places.dtype == bool else places
    if not places.ndim:
        new = moveaxis(new, 0, axis)
    count = new.shape[axis] if places.size == 1 else places.size
    order = np.insert(np.arange(length), key, np.arange(length, length + count))
    new = broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return take(concat([x, new], axis), asarray(order, device=x.device), axis=axis)


def resize(a: Array, new_shape: Any) -> Array:
    """The elements of `a`, repeated or cut off to fill a shape."""
    shape = as_shape(new_shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"resize: shape {shape} has a negative extent")
    if not a.size:
        return zeros(shape, a.dtype, device=a.device)
    count = math.prod(shape)
    return tile(a.reshape(-1), ceil_div(count, a.size))[:count].reshape(shape)


def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    """A view without the zeros at the front ("f") and the back ("b") of each axis."""
    if (trim := trim.lower()) not in ("fb", "bf", "f", "b"):
        raise ValueError(f'trim_zeros: trim is "f", "b" or "fb", not {trim!r}')
    key = [slice(None)] * filt.ndim
    for each in range(filt.ndim) if axis is None else axis_indices("trim_zeros", axis, filt.ndim):
        used = flatnonzero(filt.any(axis=tuple(a for a in range(filt.ndim) if a != each)))
        first, end = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 0)
        key[each] = slice(first if "f" in trim else 0, end if "b" in trim or not end else None)
    return filt[tuple(key)]
