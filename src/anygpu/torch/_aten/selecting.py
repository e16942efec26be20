"""Searches, counts and selections, for the eager device. Most have shapes that values decide."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._aten.errors import require
from anygpu.torch._aten.scalars import as_array
from anygpu.torch._aten.table import Limit, eager, reading


@reading("nonzero", takes_complex=True)
def nonzero(x: Array) -> Array:
    return ag.argwhere(x) if x.ndim else ag.argwhere(x[None])[:, :0]


reading("masked_select", takes_complex=True)(ag.masked_select)


@reading("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, output_size: int | None = None) -> Array:
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError("repeats must be a vector of int32 or int64")
    result = ag.repeat(ag.arange(repeats.size, dtype=repeats.dtype, device=repeats.device), repeats)
    if output_size not in (None, result.size):
        raise RuntimeError(f"output_size is {output_size}, but the repeats sum to {result.size}")
    return result


@reading("bincount")
def bincount(x: Array, weights: Array | None = None, minlength: int = 0) -> Array:
    counts = ag.bincount(x, weights, minlength)
    if weights is None or not x.size:
        return counts.astype(dtypes.int64)
    return counts.astype(dtypes.float32 if weights.dtype == dtypes.float32 else dtypes.float64)


def _wanted(parts: Sequence[Array], inverse: bool, counts: bool) -> list[Array]:
    values, places, totals = parts
    nothing = ag.empty(0, dtypes.int64, device=values.device)
    return [values, places if inverse or counts else nothing, totals if counts else nothing]


@reading("_unique2")
def unique(
    x: Array, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[Array]:
    values, _, places, counts = ag.unique_all(x)
    return _wanted([values, places.reshape(x.shape), counts], return_inverse, return_counts)


@reading("unique_dim")
def unique_slices(x: Array, dim: int, *_: bool) -> list[Array]:
    values, places, counts = ag.unique(x, False, True, True, dim, equal_nan=False)
    return [values, places.reshape(-1), counts]


@reading("unique_consecutive")
def unique_consecutive(
    x: Array, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[Array]:
    rows = x.reshape(-1) if dim is None else ag.moveaxis(ag.atleast_1d(x), dim, 0)
    starts = ag.ones(len(rows), dtypes.bool_, device=x.device)
    starts[1:] = ag.any(rows[1:] != rows[:-1], axis=tuple(range(1, rows.ndim)))
    places = ag.cumsum(starts, dtype=dtypes.int64) - 1
    values = rows[starts] if dim is None else ag.moveaxis(rows[starts], 0, dim)
    return [values, places.reshape(x.shape) if dim is None else places, ag.bincount(places)]


@eager("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    rows: Array,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side is {side!r}, and right is {right}")
    right = right or side == "right"
    if not isinstance(values, Array):
        values = ag.asarray(values, device=rows.device)
    if sorter is not None:
        require((sorter >= 0) & (sorter < rows.shape[-1]))
        rows = ag.take_along_axis(rows, sorter, -1)
    if rows.ndim == 1:
        return ag.searchsorted(rows, values, "right" if right else "left")
    each, bounds = values[..., None], rows[..., None, :]
    return ag.sum(~(bounds > each) if right else ~(bounds >= each), axis=-1)


def _ranked(x: Array, dim: int, rank: Any, keepdim: bool) -> Iterator[Array]:
    """The element with this rank along an axis, and its index. NaN is greatest."""
    rows = ag.atleast_1d(x)
    order = ag.argsort(rows, dim)
    places = as_array(rank, order)
    chosen = ag.take_along_axis(order, places.reshape(places.shape or (1,) * rows.ndim), dim)
    for part in (ag.take_along_axis(rows, chosen, dim), chosen):
        yield part if keepdim and x.ndim else ag.squeeze(part, dim)


@eager("kthvalue")
def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Iterator[Array]:
    return _ranked(x, dim, k - 1, keepdim)


def _median(skips_nan: bool, x: Array, dim: int, keepdim: bool = False) -> Iterator[Array]:
    """Of two middle values, the lower."""
    rows = ag.atleast_1d(x)
    if not rows.shape[dim]:
        raise IndexError(f"median: dimension {dim} is empty")
    known = ag.sum(rows == rows, axis=dim, keepdims=True)
    middle = ag.maximum(known - 1, 0) // 2
    rank = middle if skips_nan else ag.where(known < rows.shape[dim], known, middle)
    return _ranked(x, dim, rank, keepdim)


def _median_of_all(skips_nan: bool, x: Array) -> Array:
    return next(_median(skips_nan, x.reshape(-1), 0))


for _name, _skips in (("median", False), ("nanmedian", True)):
    eager(f"{_name}.dim")(functools.partial(_median, _skips))
    eager(_name, limit=Limit("of no values", lambda x: not x.numel()))(
        functools.partial(_median_of_all, _skips)
    )


@eager("mode")
def mode(x: Array, dim: int = -1, keepdim: bool = False) -> Iterator[Array]:
    """The least of the commonest values, at its last place."""
    rows = ag.moveaxis(ag.sort(ag.atleast_1d(x), dim), dim, -1)
    places = ag.arange(rows.shape[-1], dtype=dtypes.int32, device=x.device)
    starts = ag.where(rows == ag.roll(rows, 1, -1), 0, places)
    lengths = places - next(running_extreme(True, starts, -1))
    return _ranked(x, dim, ag.moveaxis(ag.argmax(lengths, -1, keepdims=True), -1, dim), keepdim)


def _doubling(length: int) -> Iterator[int]:
    return (1 << level for level in range(max(length - 1, 0).bit_length()))


def running_extreme(greatest: bool, x: Array, dim: int) -> Iterator[Array]:
    """A scan by doubling. The latest of equal values wins, and NaN beats every number."""
    values = ag.moveaxis(ag.atleast_1d(x), dim, -1)
    places = ag.arange(values.shape[-1], dtype=dtypes.int32, device=x.device)
    places = ag.broadcast_to(places, values.shape)
    for step in _doubling(values.shape[-1]):
        earlier, later = values[..., :-step], values[..., step:]
        keeps = (later >= earlier if greatest else later <= earlier) | (later != later)
        values, places = (
            ag.concat([a[..., :step], ag.where(keeps, a[..., step:], a[..., :-step])], -1)
            for a in (values, places)
        )
    return (ag.moveaxis(part, -1, dim).reshape(x.shape) for part in (values, places))


eager("cummax")(functools.partial(running_extreme, True))
eager("cummin")(functools.partial(running_extreme, False))


@eager("_logcumsumexp")
def logcumsumexp(x: Array, dim: int) -> Array:
    if not dtypes.is_float(x.dtype):
        raise RuntimeError(f"logcumsumexp is not implemented for {x.dtype}")
    sums = ag.moveaxis(ag.atleast_1d(x), dim, -1).astype(
        dtypes.float64
    )  # the gradient subtracts them
    for step in _doubling(sums.shape[-1]):
        sums = ag.concat([sums[..., :step], ag.logaddexp(sums[..., step:], sums[..., :-step])], -1)
    return ag.moveaxis(sums, -1, dim).reshape(x.shape).astype(x.dtype)


@reading("histc")
def histc(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    if min == max and x.size:
        min, max = ag.min(x).item(), ag.max(x).item()
    min, max = (min - 1, max + 1) if min == max else (min, max)
    if bins < 1 or not (math.isfinite(min) and math.isfinite(max) and min < max):
        raise RuntimeError(f"histc cannot make {bins} bins from {min} to {max}")
    inside = x[(x >= min) & (x <= max)].reshape(-1)
    slots = ag.minimum(((inside - min) * bins / (max - min)).astype(dtypes.int32), bins - 1)
    return ag.bincount(slots, minlength=bins).astype(x.dtype)
