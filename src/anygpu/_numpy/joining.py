"""Arrays made of whole copies of others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.host_values import as_numpy
from anygpu._core.layout import axis_index
from anygpu._ops.index.indexing import take
from anygpu._ops.index.views import atleast_1d, atleast_2d, broadcast_to
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.creation import asarray, assign, result_dtype
from anygpu._ops.operands import arrays_of

__all__ = ["append", "column_stack", "concat", "hstack", "repeat", "stack", "tile", "vstack"]


def _listed(name: str, arrays: Iterable[Array]) -> list[Array]:
    parts = list(arrays)
    if not parts:
        raise ValueError(f"{name} needs at least one array")
    return arrays_of(name, *parts)


@launch_cached
def concat(arrays: Iterable[Array], /, axis: int | None = 0) -> Array:
    """The arrays joined along an axis, or flattened and joined if it is None."""
    parts = _listed("concat", arrays)
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    first = parts[0]
    axis = axis_index("concat", axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part.ndim != first.ndim or (part.shape[:axis], part.shape[axis + 1 :]) != (
            before,
            after,
        ):
            raise ValueError(
                f"concat: shapes {first.shape} and {part.shape} may differ only in axis {axis}"
            )
    dtype = dtypes.promote_all(p.dtype for p in parts)
    result = allocate((*before, sum(p.shape[axis] for p in parts), *after), dtype, first.device)
    start = 0
    for part in parts:
        assign(result[(slice(None),) * axis + (slice(start, start + part.shape[axis]),)], part)
        start += part.shape[axis]
    return result


@launch_cached
def stack(arrays: Iterable[Array], /, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _listed("stack", arrays)
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(f"stack: shapes {parts[0].shape} and {part.shape} differ")
    axis = axis_index("stack", axis, parts[0].ndim + 1)
    return concat([part[(slice(None),) * axis + (None,)] for part in parts], axis)


def append(x: Array, /, values: Any, axis: int | None = None) -> Array:
    """`x` followed by `values` along an axis. With none, both are flattened."""
    check_arrays("append", x)
    if isinstance(values, int | float | complex) and not dtypes.follows_numpy():
        values = asarray(values, result_dtype([x, values]), device=x.device)
    elif not isinstance(values, Array):
        values = asarray(values, device=x.device)
    return concat([x, values], axis)


def vstack(arrays: Iterable[Array], /) -> Array:
    """The arrays joined along their first axis, vectors counting as rows."""
    return concat(map(atleast_2d, _listed("vstack", arrays)))


def hstack(arrays: Iterable[Array], /) -> Array:
    """The arrays joined along their second axis, or vectors end to end."""
    parts = [atleast_1d(part) for part in _listed("hstack", arrays)]
    return concat(parts, int(parts[0].ndim > 1))


def column_stack(arrays: Iterable[Array], /) -> Array:
    """The arrays joined along their second axis, vectors counting as columns."""
    parts = _listed("column_stack", arrays)
    return concat([part if part.ndim > 1 else part.reshape(part.size, 1) for part in parts], 1)


def _counts(name: str, given: int | Sequence[int] | Array) -> list[int]:
    counts = np.atleast_1d(as_numpy(given))  # they decide a shape, so the host must read them
    if counts.ndim > 1 or (counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0)):
        raise ValueError(f"{name}: counts are whole and not negative, unlike {given!r}")
    return [int(count) for count in counts]


@launch_cached
def tile(x: Array, /, repetitions: int | Sequence[int]) -> Array:
    """The whole array repeated so many times along each axis: a b a b."""
    check_arrays("tile", x)
    counts = _counts("tile", repetitions)
    x = x[(None,) * (len(counts) - x.ndim)]
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    wide = tuple(n for pair in pairs for n in pair)
    spread = x._view(x._layout.indexed((None, slice(None)) * x.ndim).broadcast(wide))
    return spread.copy().reshape([math.prod(pair) for pair in pairs])


def repeat(x: Array, /, repeats: int | Sequence[int] | Array, axis: int | None = None) -> Array:
    """Each entry along an axis repeated in place: a a b b. With no axis, `x` is flattened."""
    check_arrays("repeat", x)
    counts = _counts("repeat", repeats)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_index("repeat", axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        spread = broadcast_to(
            x[(slice(None),) * (axis + 1) + (None,)], (*before, length, *counts, *after)
        )
        return spread.copy().reshape(*before, length * counts[0], *after)
    if len(counts) != length:
        raise ValueError(f"repeat: {len(counts)} counts for axis {axis} of shape {x.shape}")
    indices = np.repeat(np.arange(length, dtype=np.int32), counts)
    return take(x, indices, axis=axis)
