"""Picking elements by masks and choices, and writing them back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import Layout
from anygpu._numpy.grids import within
from anygpu._numpy.joining import stack
from anygpu._numpy.manipulation import check_target, resize
from anygpu._numpy.ranges import arange
from anygpu._ops.index.along_axis import take_along_axis
from anygpu._ops.index.compaction import flatnonzero
from anygpu._ops.index.indexing import take
from anygpu._ops.index.views import broadcast_arrays
from anygpu._ops.map.applying import operands_of
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.creation import asarray, result_dtype, zeros_like
from anygpu._ops.operands import arrays_of, beside

__all__ = [
    "choose",
    "compress",
    "extract",
    "fill_diagonal",
    "piecewise",
    "place",
    "put",
    "putmask",
    "select",
]


def choose(a: Any, choices: Any, mode: str = "raise") -> Array:
    """For each element, that of the choice which `a` numbers."""
    index, *options = broadcast_arrays(*arrays_of("choose", a, *choices))
    return take_along_axis(stack(options), within("choose", index, len(options), mode)[None], 0)[
        0, ...
    ]


def compress(condition: Any, a: Any, axis: int | None = None) -> Array:
    """The entries along an axis where a row of conditions is true."""
    x, mask = arrays_of("compress", a, condition)
    if mask.ndim != 1:
        raise ValueError(f"compress takes a row of conditions, not shape {mask.shape}")
    return take(x, flatnonzero(mask), axis=axis)


def extract(condition: Any, arr: Any) -> Array:
    """The elements where `condition` is true, as a row."""
    x, mask = arrays_of("extract", arr, condition)
    return compress(mask.reshape(-1), x)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    """For each element, the choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select takes one or more conditions, and as many choices")
    arrays = [x for x in (*choicelist, default) if isinstance(x, Array)]
    masks = arrays_of("select", *condlist, *arrays)[: len(condlist)]
    if any(mask.dtype != dtypes.bool_ for mask in masks):
        raise TypeError("select takes conditions of bools")
    values = operands_of("select", [masks[0], *choicelist, default])[0][1:]
    dtype = result_dtype([masks[0], *values])
    result = asarray(values.pop(), dtype, device=masks[0].device)
    for mask, value in zip(masks[::-1], values[::-1], strict=True):
        result = where(mask, value, result)
    return result


def piecewise(x: Array, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """Each function, or number, where its condition holds. One more serves where none does."""
    is_lone = np.isscalar(condlist) or (
        x.ndim
        and not isinstance(condlist[0], list | np.ndarray)
        and not getattr(condlist[0], "ndim", 0)
    )
    masks = [
        beside("piecewise", x, mask).astype(bool) for mask in ([condlist] if is_lone else condlist)
    ]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(operator.or_, masks))
    if len(funclist) != len(masks):
        raise ValueError(f"piecewise got {len(masks)} conditions and {len(funclist)} functions")
    result = zeros_like(x)
    for mask, function in zip(masks, funclist, strict=True):
        if not callable(function):
            result[mask] = function
        elif (values := x[mask]).size:
            result[mask] = function(values, *args, **kw)
    return result


def _values_for(name: str, x: Any, values: Any) -> Array:
    check_target(name, x)
    return asarray(values, x.dtype, device=x.device).reshape(-1)


def _mask_for(name: str, x: Array, mask: Any) -> Array:
    found = beside(name, x, mask)
    if found.size != x.size:
        raise ValueError(f"{name}: a mask of shape {found.shape} for an array of {x.shape}")
    return found.astype(bool, copy=False).reshape(x.shape)


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Write `v`, repeated as needed, at flat indices of `a`."""
    values = _values_for("put", a, v)
    index = beside("put", a, ind).reshape(-1)
    if not (index.size and values.size):
        return
    if not a.size:
        raise IndexError("put cannot write to an empty array")
    index = index if mode == "raise" else within("put", index, a.size, mode)
    flat = a.reshape(-1)
    flat[index] = resize(values, index.size)
    if flat._storage is not a._storage:
        a[...] = flat.reshape(a.shape)


def place(arr: Any, mask: Any, vals: Any) -> None:
    """Write `vals` in turn, repeated as needed, where `mask` is true."""
    values, chosen = _values_for("place", arr, vals), _mask_for("place", arr, mask)
    if values.size:
        turns = (chosen.reshape(-1).cumsum() - 1) % values.size
        arr[...] = where(chosen, values[turns].reshape(arr.shape), arr)
    elif chosen.any():
        raise ValueError("place has no values to write")


def putmask(a: Any, /, mask: Any, values: Any) -> None:
    """Where `mask` is true, write the element of `values`, repeated to the size of `a`."""
    if (new := _values_for("putmask", a, values)).size:
        a[...] = where(_mask_for("putmask", a, mask), resize(new, a.shape), a)


def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    """Write `val`, repeated as needed, on the diagonal; with `wrap`, again below its end."""
    values = _values_for("fill_diagonal", a, val)
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal takes a matrix or equal axes, not shape {a.shape}")
    if wrap and a.ndim == 2:
        put(a, arange(0, a.size, a.shape[1] + 1, device=a.device), values)
    elif values.size:
        _, strides, offset = a._layout
        a._view(Layout((min(a.shape),), (sum(strides),), offset))[...] = resize(
            values, min(a.shape)
        )
