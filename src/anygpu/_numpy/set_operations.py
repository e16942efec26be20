"""Unions and differences of sets, and orders that need not be whole."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.default_float import default_float
from anygpu._core.layout import axis_index
from anygpu._numpy.joining import concat
from anygpu._numpy.sets import isin, lexsort, unique
from anygpu._ops.index.along_axis import take_along_axis
from anygpu._ops.operands import arrays_of
from anygpu._ops.sort.sorting import argsort, sort

__all__ = [
    "argpartition",
    "intersect1d",
    "partition",
    "setdiff1d",
    "setxor1d",
    "sort_complex",
    "union1d",
]


def _rows(name: str, *values: Any) -> list[Array]:
    return [x.reshape(-1) for x in arrays_of(name, *values)]


def union1d(ar1: Any, ar2: Any) -> Array:
    """The values in either array, sorted."""
    return cast(Array, unique(concat(_rows("union1d", ar1, ar2))))


def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """The values in both arrays, sorted, and perhaps where each first occurs in them."""
    (a, in_a), (b, in_b) = (unique(x, return_index=True) for x in _rows("intersect1d", ar1, ar2))
    shared = isin(a, b)
    values = a[shared].astype(dtypes.promote(a.dtype, b.dtype), copy=False)
    return (values, in_a[shared], in_b[isin(b, a)]) if return_indices else values


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    """The values in the first array only: sorted, unless they are assumed to be unique."""
    a, b = _rows("setdiff1d", ar1, ar2)
    a = a if assume_unique else unique(a)
    return a[isin(a, b, invert=True)]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    """The values in exactly one of the arrays, sorted."""
    a, b = _rows("setxor1d", ar1, ar2)
    return sort(concat([setdiff1d(a, b, assume_unique), setdiff1d(b, a, assume_unique)]))


def _to_partition(name: str, x: Array, kth: Any, axis: int | None, kind: str) -> tuple[Array, int]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_index(name, axis, x.ndim))
    ranks, length = np.asarray(kth), x.shape[axis]
    if ranks.dtype.kind not in "iu" or kind != "introselect":
        raise TypeError(f'{name} takes integers as kth, and the kind "introselect"')
    if x.size and ((ranks < -length) | (ranks >= length)).any():
        raise ValueError(f"{name}: kth {kth} is out of range for {length} elements")
    return x, axis


def partition(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Array:
    """A copy with the `kth` smallest in its place. It is wholly sorted, which suits a GPU."""
    return sort(*_to_partition("partition", a, kth, axis, kind))


def argpartition(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Array:
    """The indices that `partition` takes."""
    return argsort(*_to_partition("argpartition", a, kth, axis, kind))


def sort_complex(a: Array) -> Array:
    """As complex numbers, sorted by the real part and then by the imaginary."""
    if not dtypes.is_complex(a.dtype):
        is_small = a.dtype.kind in "iu" and a.itemsize <= 2
        return sort(a).astype(dtypes.complex64 if is_small else dtypes.complex_of(default_float()))
    return take_along_axis(a, lexsort([a.imag, a.real]))
