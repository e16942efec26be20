"""Reduces a square matrix to a real bidiagonal one, in one launch for each column and each row."""

from __future__ import annotations

from anygpu._core.array import Array
from anygpu._core.dtypes import real_of
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.sizing import full_workgroup
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import Const, barrier, group_id, i32, local_id, unroll, workgroup_size
from anygpu.linalg._numbers import Number, Reflector, workgroup_totals
from anygpu.linalg._stack import Stack, fill, like, stack, zeros

_ROWS = 8  # of the matrix, for each workgroup


@ProbedKernel
def _reduce_row(
    matrices: Stack,
    reflectors: Stack,
    products: Stack,
    bands: Stack,
    step: i32,
    adjoint: Const[bool],
) -> None:
    """Apply the last reflector from the left, and multiply by the next from the right.

    Every other step does this to the `adjoint`, for which it gets the transpose. Each invocation
    then takes one row and several columns, so that neighbours still read neighbours. Row `step` of
    `reflectors` has the last one, and its tau; the rows of `products` take turns.
    """
    a, vectors, sums, band = [x.at(group_id(1)) for x in (matrices, reflectors, products, bands)]
    n, lane, zero, kept = a.rows, local_id(), a.zero(), a.in_shared(1, 1, _ROWS)
    top, left, skipped = step >> 1, (step + 1) >> 1, 1 + group_id() * _ROWS
    places = [lane % _ROWS] if adjoint else list(unroll(_ROWS))
    run, stride = _ROWS // len(places), workgroup_size() * len(places) // _ROWS
    rows = [min(top + skipped + i, n - 1) for i in places]
    own_row = min(top + skipped + lane % _ROWS, n - 1)
    tau, weights = vectors[step, n], [vectors[step, i] for i in rows]

    def seen(value: Number) -> Number:
        return value.conj() if adjoint else value

    def updated(row: int, column: int, weight: Number) -> Number:
        return seen(a[row, column]).plus(-weight, (tau * sums[step & 1, column]).conj())

    head, first = (
        updated(top, left, zero.of(1)).conj(),
        updated(own_row, left, vectors[step, own_row]),
    )
    totals, tail = [zero] * len(places), zero.real
    for start in range(left + 1 + lane // run, n, run * stride):
        columns = [min(start + i * stride, n - 1) for i in unroll(run)]
        xs = [updated(top, j, zero.of(1)).conj() for j in columns]
        values = [[updated(i, j, w) for i, w in zip(rows, weights, strict=True)] for j in columns]
        for c in unroll(run):
            if start + c * stride < n:
                for i in unroll(len(places)):
                    totals[i] = totals[i].plus(values[c][i], xs[c])
                    if top + skipped + places[i] < n:
                        a[rows[i], columns[c]] = seen(values[c][i])
                if lane % run == 0:
                    tail += xs[c].square()
                    if left + skipped <= columns[c] and columns[c] < left + skipped + _ROWS:
                        kept[0, columns[c] - left - skipped] = xs[c]
    barrier(True)
    if adjoint:
        totals = [totals[0].where(places[0] == i) for i in unroll(_ROWS)]
    totals = workgroup_totals([*totals, zero.of(tail)])
    beta, new_tau, scale = Reflector.of(head, totals[-1].real)
    for i in unroll(_ROWS):
        if lane == i and top + skipped + i < n:
            a[own_row, left] = seen(first)
            sums[1 - (step & 1), own_row] = first.plus(totals[i], scale)
    if lane < _ROWS and left + skipped + lane < n:
        vectors[step + 1, left + skipped + lane] = kept[0, lane] * scale
    if group_id() == 0 and lane == 0:
        vectors[step + 1, left], vectors[step + 1, n] = zero.of(1), new_tau
        band[step, 1] = beta.real


def bidiagonalise(a: Array) -> tuple[Array, tuple[Array, Array], tuple[Array, Array]]:
    """Bands, then the left reflectors with their taus, and the right ones for rows 1 on.

    The bands are those of a tridiagonal matrix of twice the size: zeros, beside the two diagonals
    in turns. `a` must be scaled to about 1, and is overwritten.
    """
    count, n, _ = a.shape
    vectors, products = like(a, (count, 2 * n, n + 1)), fill(like(a, (count, 2, n)), zeros)
    fill(vectors[:, :1], zeros)
    bands = fill(like(a, (count, 2 * n, 2), real_of(a.dtype)), zeros)
    views, others = (stack(a.mT), stack(a)), [stack(x) for x in (vectors, products, bands)]
    threads = full_workgroup(a.device)
    for step in range(2 * n - 1):
        left = n - step // 2
        arguments = views[step % 2], *others, step, step % 2 == 0
        grid = (max(1, ceil_div(left - 1, _ROWS)), count)
        workgroup = threads if left > threads // 2 else min(threads, 32)
        launch(_reduce_row(*arguments, groups=grid, workgroup=workgroup, work=16 * count * left**2))
    lefts, rights = vectors[:, 1::2], vectors[:, 2::2]
    return bands, (lefts[..., :n].mT, lefts[..., n]), (rights[..., 1:n].mT, rights[..., n])
