"""Reduces a Hermitian matrix to a real tridiagonal one, in one launch for each column."""

from __future__ import annotations

from typing import Any

from anygpu._core.array import Array
from anygpu._core.dtypes import real_of
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.sizing import full_workgroup
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import (
    barrier,
    group_id,
    i32,
    local_id,
    unroll,
    workgroup_size,
)
from anygpu.linalg._numbers import Number, Reflector, workgroup_totals
from anygpu.linalg._stack import Stack, fill, like, stack, zeros

_ROWS = 8  # of the matrix, for each workgroup


@ProbedKernel
def _reduce_column(
    matrices: Stack, reflectors: Stack, products: Stack, bands: Stack, k: i32
) -> None:
    """Apply reflector k - 1, and multiply by reflector k, in one pass over the matrix.

    Row k of `reflectors` has the former from column k on, and its tau in the last column. The
    rows of `products` take turns to hold the matrix times a reflector. Every workgroup works out
    the new reflector for itself, which is cheaper than another launch.
    """
    a, vectors, sums, band = [x.at(group_id(1)) for x in (matrices, reflectors, products, bands)]
    n, lane, zero = a.rows, local_id(), a.zero()
    tau, overlap = vectors[k, n], zero
    start, kept = k + 1 + group_id() * _ROWS, a.in_shared(1, 1, _ROWS)
    rows = [min(start + i, n - 1) for i in unroll(_ROWS)]
    following = min(k + 1, n - 1)
    known = [(vectors[k, i], sums[k & 1, i]) for i in [k, following, *rows]]
    firsts = [a[i, following] for i in [k, *rows]]
    for j in range(k + lane, n, workgroup_size()):
        overlap = overlap.plus(sums[k & 1, j].conj(), vectors[k, j])
    shift = workgroup_totals([overlap])[0].real * tau.square() * -0.5

    def terms(v: Number, product: Number) -> tuple[Number, Number]:
        return v, tau * product + v * shift

    def updated(value: Number, row: Any, column: Any) -> Number:
        return value.plus(-row[0], column[1].conj()).plus(-row[1], column[0].conj())

    top, second = terms(*known[0]), terms(*known[1])
    own = [terms(*pair) for pair in known[2:]]
    totals, tail = [zero] * _ROWS, zero.real
    for j in range(k + 2 + lane, n, workgroup_size()):
        column = terms(vectors[k, j], sums[k & 1, j])
        x = updated(a[k, j], top, column).conj()
        values = [updated(a[rows[i], j], own[i], column) for i in unroll(_ROWS)]
        totals = [total.plus(value, x) for total, value in zip(totals, values, strict=True)]
        tail += x.square()
        # This may be all rounding error, so working it out again could give another reflector.
        if start <= j and j < start + _ROWS:
            kept[0, j - start] = x
        for i in unroll(_ROWS):
            if start + i < n:
                a[rows[i], j] = values[i]
    barrier()
    totals = workgroup_totals([*totals, zero.of(tail)])
    beta, new_tau, scale = Reflector.of(updated(firsts[0], top, second).conj(), totals[-1].real)
    for i in unroll(_ROWS):
        if lane == i and start + i < n:
            value = updated(firsts[1 + i], own[i], second)
            if rows[i] == following:  # the rest of this column is not read again
                a[following, following] = value
            sums[1 - (k & 1), rows[i]] = value.plus(totals[i], scale)
            vectors[k + 1, rows[i]] = (kept[0, i] * scale).where(rows[i] > following, zero.of(1))
    if group_id() == 0 and lane == 0:
        band[k, 0] = updated(a[k, k], top, top).real
        band[k, 1] = beta.where(k + 1 < n).real
        vectors[k + 1, n] = new_tau


def tridiagonalise(a: Array) -> tuple[Array, Array, Array]:
    """The diagonal beside the subdiagonal, and the reflectors of rows 1 on with their taus.

    Both triangles of `a` are read, and overwritten. It must be scaled to about 1.
    """
    count, n, _ = a.shape
    vectors, products = like(a, (count, n + 1, n + 1)), fill(like(a, (count, 2, n)), zeros)
    fill(vectors[:, :1], zeros)
    bands = like(a, (count, n, 2), real_of(a.dtype))
    stacks, threads = [stack(x) for x in (a, vectors, products, bands)], full_workgroup(a.device)
    for k in range(n):
        left = n - k
        grid = (max(1, ceil_div(left - 1, _ROWS)), count)
        workgroup = threads if left > threads else min(threads, 32)
        launch(
            _reduce_column(*stacks, k, groups=grid, workgroup=workgroup, work=16 * count * left**2)
        )
    return bands, vectors[:, 1:n, 1:n].mT, vectors[:, 1:n, n]
