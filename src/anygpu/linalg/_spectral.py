"""The Hermitian eigenproblem and the SVD at any size, from their stages."""

from __future__ import annotations

import math
from typing import Any

from anygpu._core.array import Array
from anygpu.lang import helper, select
from anygpu.linalg import _divide_and_conquer, _jacobi, _qr
from anygpu.linalg._bidiagonal import bidiagonalise
from anygpu.linalg._numbers import Number, restoring
from anygpu.linalg._stack import Stack, adjoint, copied, fill, like, peaks, restored, shrunk
from anygpu.linalg._tridiagonal import tridiagonalise


@helper
def _hermitian(row: int, column: int, out: Stack, a: Stack) -> Number:
    value = a[max(row, column), min(row, column)]
    return value.where(row > column, value.conj().where(row < column, value.of(value.real)))


def _nan_unless_finite(row: int, column: int, out: Stack, x: Stack, peak: Stack) -> Number:
    return x[row, column] * select(peak[0, 0].real < math.inf, 1.0, math.nan)


def eigh(a: Array, with_vectors: bool) -> tuple[Array, ...]:
    """From the lower triangle."""
    if a.shape[1] <= _jacobi.largest_side(a, hermitian=True):
        return _jacobi.diagonalise(a, True, with_vectors)
    a = fill(like(a), _hermitian, a)
    peak = peaks(a, (1, 2))
    bands, reflectors, taus = tridiagonalise(fill(a, shrunk, a, peak))
    values = _divide_and_conquer.solve(bands, a if with_vectors else None)
    fill(values, restored, values, peak)
    if not with_vectors:
        return (values,)
    _qr.reflect(a[:, 1:], reflectors, taus)
    return values, fill(a, _nan_unless_finite, a, peak)


def _not_negative(row: int, column: int, out: Stack, values: Stack, peak: Stack) -> Any:
    value = values[row, 0].real
    return select(value < 0, 0, value) * restoring(peak[0, 0].real)


def _signed(row: int, column: int, out: Stack, q: Stack, r: Stack, peak: Stack) -> Number:
    value = q[row, column].real * select(r[column, column].real < 0, -1.0, 1.0)
    return out.zero().of(select(peak[0, 0].real < math.inf, value, math.nan))


def _square_svd(a: Array, with_vectors: bool) -> tuple[Array, ...]:
    """The singular values, and their negatives, are the eigenvalues of a tridiagonal matrix."""
    count, n, _ = a.shape
    if n <= _jacobi.largest_side(a, hermitian=False):
        return _jacobi.diagonalise(a, False, with_vectors)
    peak = peaks(a, (1, 2))
    bands, lefts, rights = bidiagonalise(fill(like(a), shrunk, a, peak))
    vectors = like(bands, (count, 2 * n, n)) if with_vectors else None
    both = _divide_and_conquer.solve(bands, vectors)
    values = fill(like(both, (count, n)), _not_negative, both[:, ::-1], peak)
    if vectors is None:
        return (values,)
    # An eigenvector interleaves a right singular vector with a left one. Each is only as
    # orthogonal as its value is large, so QR in falling order mends it, at no cost to the residual.
    halves = like(bands, (count, 2, n, n))
    for side in range(2):
        fill(halves[:, side], copied, vectors[:, side::2, ::-1])
    q, r = _qr.factor(halves.reshape(2 * count, n, n), n)
    v, u = (fill(like(a), _signed, q[side::2], r[side::2], peak) for side in range(2))
    _qr.reflect(u, *lefts)
    _qr.reflect(v[:, 1:], *rights)
    return values, u, v


def svd(a: Array, with_vectors: bool, full: bool) -> tuple[Array, ...]:
    """U, the values and the adjoint of V; or only the values."""
    _, m, n = a.shape
    if m < n:
        return tuple(x.mT if x.ndim == 3 else x for x in svd(a.mT, with_vectors, full)[::-1])
    q = None
    if m > n:
        q, a = _qr.factor(a, (m if full else n) * with_vectors)
    values, *vectors = _square_svd(a, with_vectors)
    if not with_vectors:
        return (values,)
    u, v = vectors
    if q is not None:
        u = q[..., :n] @ u
        if full:
            fill(q[..., :n], copied, u)
            u = q
    return u, values, adjoint(v)
