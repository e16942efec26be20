"""The Hermitian eigenproblem and the SVD at any size, from their stages."""

from __future__ import annotations

import math
from typing import Any

from anygpu._array.array import Array
from anygpu.lang import helper, select
from anygpu.linalg import _divide_and_conquer, _jacobi, _qr
from anygpu.linalg._numbers import Number
from anygpu.linalg._stack import Stack, adjoint, copied, fill, like, peaks, restored, shrunk
from anygpu.linalg._tridiagonal import tridiagonalise


@helper
def _hermitian(row: int, column: int, out: Stack, a: Stack) -> Number:
    value = a[max(row, column), min(row, column)]
    return value.where(row > column, value.conj().where(row < column, value.of(value.real)))


def _nan_unless_finite(row: int, column: int, out: Stack, x: Stack, peak: Stack) -> Number:
    return x[row, column] * select(peak[0, 0].real < math.inf, 1.0, math.nan)


def _by_tridiagonal(a: Array, wanted: int) -> tuple[Array, ...]:
    """All eigenvalues, and the vectors of the `wanted` largest. `a` is overwritten."""
    peak = peaks(a, (1, 2))
    bands, reflectors, taus = tridiagonalise(fill(a, shrunk, a, peak))
    values = _divide_and_conquer.solve(bands, a if wanted else None)
    fill(values, restored, values, peak)
    if not wanted:
        return (values,)
    vectors = a[..., -wanted:]
    _qr.reflect(vectors[:, 1:], reflectors, taus)
    return values, fill(vectors, _nan_unless_finite, vectors, peak)


def eigh(a: Array, with_vectors: bool) -> tuple[Array, ...]:
    """From the lower triangle."""
    n = a.shape[1]
    if n <= _jacobi.largest_side(a, hermitian=True):
        return _jacobi.diagonalise(a, True, with_vectors)
    return _by_tridiagonal(fill(like(a), _hermitian, a), n * with_vectors)


@helper
def _doubled(row: int, column: int, out: Stack, a: Stack) -> Number:
    """[[0, A*], [A, 0]], whose eigenvalues are the singular values and their negatives."""
    n, low, high = a.rows, min(row, column), max(row, column)
    value = a[max(high - n, 0), min(low, n - 1)].where((low < n) & (high >= n))
    return value.where(row > column, value.conj())


def _not_negative(row: int, column: int, out: Stack, values: Stack) -> Any:
    value = values[row, 0].real
    return select(value < 0, 0, value)


def _signed(row: int, column: int, out: Stack, q: Stack, r: Stack) -> Number:
    diagonal = r[column, column].real
    return q[row, column] * select(diagonal < 0, -1.0, select(diagonal >= 0, 1.0, math.nan))


def _square_svd(a: Array, with_vectors: bool) -> tuple[Array, ...]:
    count, n, _ = a.shape
    if n <= _jacobi.largest_side(a, hermitian=False):
        return _jacobi.diagonalise(a, False, with_vectors)
    doubled = fill(like(a, (count, 2 * n, 2 * n)), _doubled, a)
    both, *vectors = _by_tridiagonal(doubled, n * with_vectors)
    values = fill(like(both, (count, n)), _not_negative, both[:, ::-1])
    if not with_vectors:
        return (values,)
    # An eigenvector is a right singular vector above a left one. Each half is only as orthogonal
    # as its value is large, so QR in falling order mends it, at no cost to the residual.
    q, r = _qr.factor(vectors[0][..., ::-1].reshape(2 * count, n, n), n)
    fill(q, _signed, q, r)
    return values, q[1::2], q[::2]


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
