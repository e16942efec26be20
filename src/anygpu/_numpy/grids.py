"""Arrays of indices and coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import Shape, as_shape, dense_strides
from anygpu._numpy.joining import concat, stack
from anygpu._numpy.ranges import arange, linspace
from anygpu._ops.index.compaction import flatnonzero, nonzero, refuse_while_tracing
from anygpu._ops.index.views import broadcast_arrays
from anygpu._ops.map.arithmetic import add
from anygpu._ops.map.creation import DeviceLike, asarray, empty, ones, result_dtype
from anygpu._ops.operands import arrays_of
from anygpu._ops.sort.searching import searchsorted

__all__ = [
    "c_",
    "diag_indices",
    "diag_indices_from",
    "indices",
    "ix_",
    "mask_indices",
    "mgrid",
    "ogrid",
    "r_",
    "ravel_multi_index",
    "tril_indices",
    "tril_indices_from",
    "triu_indices",
    "triu_indices_from",
]


def _opened(rows: Sequence[Array]) -> tuple[Array, ...]:
    """Each along an axis of its own."""
    return tuple(
        row.reshape([row.size if axis == own else 1 for axis in range(len(rows))])
        for own, row in enumerate(rows)
    )


def _of_slice(key: slice) -> Array:
    """An imaginary step is a count of points, which include the end."""
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if isinstance(step, complex | np.complexfloating):
        return linspace(start, key.stop, int(abs(complex(step))))
    return arange(start, key.stop, step)


class _Grid:
    """Index it with slices, for a grid: a dense one from `mgrid`, an open one from `ogrid`."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _of_slice(key)
        rows = [_of_slice(each) for each in key]
        dtype = result_dtype(rows)
        opened = _opened([row.astype(dtype, copy=False) for row in rows])
        return opened if self._sparse else stack(broadcast_arrays(*opened))


class _Joiner:
    """Index it with arrays, numbers and slices, to join them: `r_` end to end, `c_` as columns."""

    def __init__(self, axis: int, ndim: int, place: int) -> None:
        self._settings = [axis, ndim, place]

    def __getitem__(self, key: Any) -> Array:
        items, settings = list(key) if isinstance(key, tuple) else [key], self._settings
        if isinstance(items[0], str):
            if (directive := items.pop(0)) in ("r", "c"):
                raise ValueError(f"anygpu has no matrix class, which {directive!r} asks for")
            given = [int(number) for number in directive.split(",")]
            settings = given + settings[len(given) :]
        axis, ndim, place = settings
        items = [_of_slice(item) if isinstance(item, slice) else item for item in items]
        pieces = arrays_of("r_", *items)
        # Python's numbers take the dtype of the arrays, as in arithmetic.
        weak = [type(item) in (int, float, complex) for item in items]
        kinds = [item if w else piece for item, piece, w in zip(items, pieces, weak, strict=True)]
        dtype = result_dtype(pieces if all(weak) else kinds)
        joined = []
        for piece in pieces:
            spare = max(ndim - piece.ndim, 0)
            before = place % (spare + 1)
            shape = (1,) * before + piece.shape + (1,) * (spare - before)
            joined.append(piece.astype(dtype, copy=False).reshape(shape))
        return concat(joined, axis)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)


def ix_(*args: Any) -> tuple[Array, ...]:
    """Indices that pick every combination of these rows of indices, or of masks."""
    rows = arrays_of("ix_", *args)
    if any(row.ndim != 1 for row in rows):
        raise ValueError("ix_ takes arrays of one dimension")
    rows = [flatnonzero(row) if row.dtype == dtypes.bool_ else row for row in rows]
    return _opened([row if row.size else row.astype(dtypes.int64) for row in rows])


def indices(
    dimensions: Sequence[int], dtype: Any = int, sparse: bool = False, *, device: DeviceLike = None
) -> Any:
    """The index of each element of a shape, along each axis."""
    opened = _opened([arange(n, dtype=dtype, device=device) for n in dimensions])
    if sparse:
        return opened
    return stack(broadcast_arrays(*opened)) if opened else empty(0, dtype, device=device)


def diag_indices(n: int, ndim: int = 2, *, device: DeviceLike = None) -> tuple[Array, ...]:
    """The indices of the main diagonal."""
    return (arange(n, device=device),) * ndim


def diag_indices_from(arr: Array) -> tuple[Array, ...]:
    """The indices of the main diagonal of `arr`, whose axes are equally long."""
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise ValueError(f"diag_indices_from takes two or more equal axes, not shape {arr.shape}")
    return diag_indices(len(arr), arr.ndim, device=arr.device)


def mask_indices(
    n: int, mask_func: Callable[[Array, int], Array], k: int = 0, *, device: DeviceLike = None
) -> tuple[Array, ...]:
    """The indices that a function such as `triu` keeps of a square matrix."""
    return nonzero(mask_func(ones((n, n), dtypes.int64, device=device), k))


def _between(first: NDArray[Any], end: NDArray[Any], device: DeviceLike) -> tuple[Array, Array]:
    """Each row's columns from `first` to `end`. The host counts them, so `jit` can trace this."""
    counts = np.maximum(end - first, 0)
    ends, shifts = (asarray(v, device=device) for v in (counts.cumsum(), end - counts.cumsum()))
    places = arange(int(counts.sum()), device=device)
    rows = searchsorted(ends, places, side="right")
    return rows, places + shifts[rows]


def tril_indices(
    n: int, k: int = 0, m: int | None = None, *, device: DeviceLike = None
) -> tuple[Array, Array]:
    """The indices on and below diagonal `k` of an `n` by `m` matrix."""
    return _between(
        np.zeros(n, int), np.clip(np.arange(n) + k + 1, 0, n if m is None else m), device
    )


def triu_indices(
    n: int, k: int = 0, m: int | None = None, *, device: DeviceLike = None
) -> tuple[Array, Array]:
    """The indices on and above diagonal `k` of an `n` by `m` matrix."""
    return _between(np.maximum(np.arange(n) + k, 0), np.full(n, n if m is None else m), device)


def _matrix_shape(name: str, x: Array) -> Shape:
    if x.ndim != 2:
        raise ValueError(f"{name} takes a matrix, not shape {x.shape}")
    return x.shape


def tril_indices_from(arr: Array, k: int = 0) -> tuple[Array, Array]:
    """As `tril_indices`, for the shape of `arr`."""
    n, m = _matrix_shape("tril_indices_from", arr)
    return tril_indices(n, k, m, device=arr.device)


def triu_indices_from(arr: Array, k: int = 0) -> tuple[Array, Array]:
    """As `triu_indices`, for the shape of `arr`."""
    n, m = _matrix_shape("triu_indices_from", arr)
    return triu_indices(n, k, m, device=arr.device)


def within(name: str, index: Array, length: int, mode: str) -> Array:
    """Indices brought into `range(length)` by NumPy's modes. "raise" reads them, to see."""
    if index.dtype.kind not in "biu":
        raise TypeError(f"{name} takes integers as indices, not {index.dtype}")
    index = index.astype(dtypes.int64, copy=False)
    if mode == "wrap":
        return index % length
    if mode == "clip":
        return index.clip(0, length - 1)
    if mode != "raise":
        raise ValueError(f'{name}: mode is "raise", "wrap" or "clip", not {mode!r}')
    refuse_while_tracing(name, 'pass `mode="clip"`')
    if ((index < 0) | (index >= length)).any():
        raise ValueError(f"{name}: an index is not from 0 to {length - 1}")
    return index


def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Array:
    """Flat indices, from an array of indices for each axis."""
    name, shape = "ravel_multi_index", as_shape(dims)
    rows = arrays_of(name, *multi_index)
    modes = [mode] * len(shape) if isinstance(mode, str) else list(mode)
    if not len(rows) == len(modes) == len(shape) > 0:
        raise ValueError(f"{name} needs indices and a mode for each axis of {shape}")
    if order not in ("C", "F") or math.prod(shape) >= 2**63:
        raise ValueError(f"{name} cannot number shape {shape} in order {order!r}")
    strides = dense_strides(shape) if order == "C" else dense_strides(shape[::-1])[::-1]
    parts = zip(rows, shape, modes, strides, strict=True)
    return functools.reduce(add, (within(name, row, n, how) * step for row, n, how, step in parts))
