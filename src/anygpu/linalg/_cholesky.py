"""The Cholesky factorisation: diagonal blocks in registers, and the rest by matmul."""

from __future__ import annotations

import math

from anygpu._core.array import Array
from anygpu._core.kernel import launch
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import Const, barrier, local_id, select, sqrt, unroll, workgroup_size
from anygpu.linalg._stack import (
    Stack,
    adjoint,
    copied,
    fill,
    like,
    stack,
    subtract_product,
    upper_triangle,
)
from anygpu.linalg._teams import BAND, block_of, bucket, own, team_grid, team_index, team_memory
from anygpu.linalg._triangular import solve_lower


@ProbedKernel
def _cholesky_block(out: Stack, a: Stack, mirrored: Const[bool]) -> None:
    """Each invocation holds a column, and shifts it up as its rows are finished.

    Below the upper factor go zeros, or its adjoint if `mirrored`.
    """
    n, size, column, source, result = a.rows, workgroup_size(0), local_id(0), own(a), own(out)
    rest = [source[min(i, min(column, n - 1)), min(column, n - 1)] for i in unroll(size)]
    tops = team_memory(a, 2, size)  # they take turns, which saves a barrier
    barrier(True)
    for j in range(n):
        tops[j & 1, (column - j) % size] = rest[0]
        barrier()
        pivot = tops[j & 1, 0].real
        root = a.zero().of(select(pivot > 0, sqrt(pivot), math.nan))
        factor, ratio = root.where(column == j, rest[0] / root), rest[0] / root.of(pivot)
        ratio = ratio.where(pivot > 0, root)
        rest = [*(rest[i].plus(-tops[j & 1, i].conj(), ratio) for i in unroll(1, size)), ratio]
        if j <= column and column < n and team_index() < a.count:
            result[column, j] = factor.conj() if mirrored else a.zero()
            result[j, column] = factor


def _factor_block(out: Array, a: Array, mirrored: bool) -> None:
    n = a.shape[1]
    size = bucket(n)
    grid = team_grid(a, size, 1, 2 * (size + 1))
    launch(_cholesky_block(stack(out), stack(a), mirrored, work=4 * a.size * n, **grid))


def _factor_band(band: Array, block: int) -> None:
    _, rows, columns = band.shape
    for start in range(0, rows, block):
        end = min(start + block, rows)
        corner, right = band[:, start:end, start:end], band[:, start:end, end:]
        _factor_block(corner, corner, mirrored=True)
        if end < columns:
            solve_lower(corner, right)
        if end < rows:
            subtract_product(band[:, end:, end:], adjoint(right[..., : rows - end]), right)


def factor_upper(out: Array, a: Array) -> None:
    """From the upper triangle of `a`. The last element is NaN unless `a` is positive definite."""
    n, block = a.shape[1], block_of(a)
    if n <= block:
        _factor_block(out, a, mirrored=False)
        return
    work = fill(like(a), copied, a)
    for top in range(0, n, BAND):
        band, done = work[:, top : top + BAND, top:], work[:, :top, top:]
        if top:
            subtract_product(band, adjoint(done[..., :BAND]), done)
        _factor_band(band, block)
    fill(out, upper_triangle, work)
