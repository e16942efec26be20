"""Norms of sparse matrices."""

from __future__ import annotations

import math
from typing import Any, cast

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.scipy._arguments import one_of
from anygpu.scipy.sparse._arithmetic import Arithmetic
from anygpu.scipy.sparse.linalg._spectra import svds


def norm(x: Any, ord: Any = None, axis: int | None = None) -> Array:
    """Frobenius's norm, or that of order 1, 2 or infinity; with an axis, those of its vectors."""
    if not isinstance(x, Arithmetic):
        raise TypeError(f"sparse.linalg.norm takes a sparse matrix, not {type(x).__name__}")
    sizes = abs(x.astype(dtypes.inexact(x.dtype), copy=False))
    if axis is not None:
        one_of("norm", "with an axis, ord", ord, (None, 1, 2))
        return (sizes.sum(axis) if ord == 1 else ag.sqrt(sizes.power(2).sum(axis))).reshape(-1)
    one_of("norm", "ord", ord, (None, "fro", 1, -1, 2, math.inf, -math.inf))
    if ord in (None, "fro"):
        return ag.linalg.vector_norm(sizes.data)
    if ord == 2:
        return cast(Array, svds(x, 1, return_singular_vectors=False)[0])
    sums = sizes.sum(0 if abs(ord) == 1 else 1)
    return sums.max() if ord > 0 else sums.min()
