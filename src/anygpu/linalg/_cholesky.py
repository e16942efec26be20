"""The Cholesky factorisation: diagonal blocks in shared memory, and the rest by matmul."""

from __future__ import annotations

import math

from anygpu._array.array import Array
from anygpu._array.kernel import launch
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Const, barrier, local_id, select, sqrt, workgroup_size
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
from anygpu.linalg._teams import block_of, bucket, own, staged, team_grid, team_index
from anygpu.linalg._triangular import solve_lower


@Kernel
def _cholesky_block(out: Stack, a: Stack, mirrored: Const[bool]) -> None:
    """Below the upper factor go zeros, or its adjoint if `mirrored`."""
    column, line, down = local_id(0), local_id(1), workgroup_size(1)
    block, result = staged(a, workgroup_size(0)), own(out)
    for j in range(a.rows):
        if j <= column and column < a.rows:
            pivot = block[j, j].real
            root = block.zero().of(select(pivot > 0, sqrt(pivot), math.nan))
            factor = root.where(column == j, block[j, column] / root)
            ratio = block[j, column] / block.zero().of(pivot)
            for row in range(j + 1 + line, column + 1, down):
                block[row, column] = block[row, column].plus(-block[j, row].conj(), ratio)
            if line == 0 and team_index() < a.count:
                result[column, j] = factor.conj() if mirrored else block.zero()
                result[j, column] = factor
        barrier()


def _factor_block(out: Array, a: Array, mirrored: bool) -> None:
    n = a.shape[1]
    size = bucket(n)
    grid = team_grid(a, size, max(1, size // 8), size * (size + 1))
    launch(_cholesky_block(stack(out), stack(a), mirrored, work=4 * a.size * n, **grid))


def factor_upper(out: Array, a: Array) -> None:
    """From the upper triangle of `a`. The last element is NaN unless `a` is positive definite."""
    n, block = a.shape[1], block_of(a)
    if n <= block:
        _factor_block(out, a, mirrored=False)
        return
    work = fill(like(a), copied, a)
    for start in range(0, n, block):
        here, rest = slice(start, start + block), slice(start + block, n)
        _factor_block(work[:, here, here], work[:, here, here], mirrored=True)
        if start + block < n:
            solve_lower(work[:, here, here], work[:, here, rest])
            subtract_product(work[:, rest, rest], adjoint(work[:, here, rest]), work[:, here, rest])
    fill(out, upper_triangle, work)
