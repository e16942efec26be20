"""Matrices of special forms."""

from __future__ import annotations

import itertools
from typing import Any

import anygpu as ag
from anygpu._core.array import Array
from anygpu._ops.operands import arrays_of
from anygpu.scipy._arguments import refuse


def _rows(name: str, *given: Any) -> list[Array]:
    rows = [ag.atleast_1d(x) for x in arrays_of(name, *given)]
    if any(row.ndim > 1 or not row.size for row in rows):
        raise NotImplementedError(f"{name} on anygpu arrays takes rows that are not empty")
    return rows


def _windows(row: Array, width: int) -> Array:
    return ag.lib.stride_tricks.sliding_window_view(row, width)


def toeplitz(c: Any, r: Any = None) -> Array:
    """Constant diagonals, from a first column and row; without a row, a Hermitian matrix."""
    column, row = _rows("toeplitz", c, ag.asarray(c).conj() if r is None else r)
    return _windows(ag.concat([column[::-1], row[1:]]), len(row))[::-1].copy()


def circulant(c: Any) -> Array:
    """Each column is the one before, rolled down by one."""
    (column,) = _rows("circulant", c)
    return toeplitz(column, ag.roll(column[::-1], 1))


def hankel(c: Any, r: Any = None) -> Array:
    """Constant antidiagonals, from a first column and a last row."""
    column, row = _rows("hankel", c, ag.zeros_like(ag.asarray(c)) if r is None else r)
    return _windows(ag.concat([column, row[1:]]), len(row)).copy()


def block_diag(*arrs: Any) -> Array:
    """Matrices along the diagonal."""
    blocks = [ag.atleast_2d(x) for x in arrays_of("block_diag", *arrs or [[]])]
    refuse("block_diag", stacks=any(block.ndim > 2 for block in blocks))
    ends = list(itertools.accumulate(block.shape[1] for block in blocks))
    return ag.concat(
        [
            ag.pad(x, {1: (end - x.shape[1], ends[-1] - end)})
            for x, end in zip(blocks, ends, strict=True)
        ]
    )
