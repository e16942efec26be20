"""LU with partial pivoting: a workgroup factors each panel, and matmul updates the rest."""

from __future__ import annotations

import math
from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import real_of
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.sizing import full_workgroup
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import (
    barrier,
    clamp,
    global_id,
    group_id,
    helper,
    i32,
    local_id,
    log,
    select,
    shared,
    unroll,
    workgroup_size,
)
from anygpu.linalg._lu_panel import factor_panel, panel_width, swapped
from anygpu.linalg._numbers import Number, exponent_of, precision_of, shrinking, two_to
from anygpu.linalg._stack import Stack, copied, fill, like, stack, subtract_product
from anygpu.linalg._teams import BAND, BLOCK
from anygpu.linalg._triangular import solve_lower, solve_upper

_MOST_ROWS = 1 << 20  # one workgroup searches a whole column
_SWAPPED = 8  # columns for each workgroup


@ProbedKernel
def _swap_rows(a: Stack, pivots: Stack, first: i32) -> None:
    """A panel's swaps, on the other columns. Each row is traced to its source, and moves once."""
    matrix, width, swaps = a.at(group_id(1)), pivots.rows, shared(i32, BLOCK)
    column = global_id(0) + select(global_id(0) >= first, width, 0)
    for j in range(local_id(), width, workgroup_size()):
        swaps[j] = pivots.at(group_id(1))[j, 0].real
    barrier()
    steps = [min(j + local_id(1), width - 1) for j in unroll(0, BLOCK, workgroup_size(1))]
    rows = [first + j for j in steps] + [swaps[j] for j in steps]
    sources = rows
    for j in range(width - 1, -1, -1):
        sources = [swapped(row, first + j, swaps[j]) for row in sources]
    values = [matrix[row, min(column, a.columns - 1)] for row in sources]
    barrier(True)
    if column < a.columns:
        for row, value in zip(rows, values, strict=True):
            matrix[row, column] = value


def _exchange(lu: Array, pivots: Array, first: int) -> None:
    count, others = lu.shape[0], lu.shape[2] - pivots.shape[1]
    groups, shape = (
        (ceil_div(others, _SWAPPED), count),
        (_SWAPPED, full_workgroup(lu.device) // _SWAPPED),
    )
    if others:
        launch(_swap_rows(stack(lu), stack(pivots), first, groups=groups, workgroup=shape))


def _eliminate(lu: Array, start: int, end: int, last: int) -> None:
    """Take the factored columns from `start` to `end` out of those up to `last`."""
    if end < last:
        right = lu[:, start:end, end:last]
        solve_lower(lu[:, start:end, start:end], right, unit=True)
        if end < lu.shape[1]:
            subtract_product(lu[:, end:, end:last], lu[:, end:, start:end], right)


def factor(a: Array) -> tuple[Array, Array]:
    """Both factors in one matrix, and for each step the row that was swapped in."""
    count, m, n = a.shape
    if m > _MOST_ROWS:
        raise ValueError(f"LU takes matrices of at most {_MOST_ROWS:,} rows, not {m:,}")
    steps = min(m, n)
    lu, pivots = like(a.mT).mT, like(a, (count, steps), dtypes.int32)  # panels read down columns
    if not a.size:
        return lu, pivots
    if n <= min(m, panel_width(a)) and m <= BLOCK:
        factor_panel(lu, pivots, a, 0)
        return lu, pivots
    fill(lu, copied, a)
    for left in range(0, steps, BAND):
        right, width = min(left + BAND, steps), panel_width(lu[:, left:])
        for start in range(left, right, width):
            end = min(start + width, right)
            panel = lu[:, start:, start:end]
            factor_panel(panel, pivots[:, start:end], panel, start)
            _exchange(lu, pivots[:, start:end], start)
            _eliminate(lu, start, end, right)
        _eliminate(lu, left, right, n)
    return lu, pivots


@helper
def _source_row(row: int, column: int, out: Stack, pivots: Stack) -> int:
    for j in range(pivots.rows - 1, -1, -1):
        row = swapped(row, j, pivots[j, 0].real)
    return row


def row_order(pivots: Array, rows: int) -> Array:
    """Which row of the matrix each row of the factors' product is."""
    order = like(pivots, (pivots.shape[0], rows))
    return fill(order, _source_row, pivots, cost=8 * pivots.shape[1])


def _gathered(row: int, column: int, out: Stack, x: Stack, order: Stack) -> Number:
    return x[clamp(order[row, 0].real, 0, x.rows - 1), column]


def permutation(row: int, column: int, out: Stack, order: Stack) -> Number:
    return out.zero().of(order[row, 0].real == column)


def lower_factor(row: int, column: int, out: Stack, lu: Stack) -> Number:
    return lu[row, column].where(row > column, out.zero().of(row == column))


def solve(lu: Array, pivots: Array, b: Array | None) -> Array:
    """Without `b`, the inverse."""
    order = row_order(pivots, lu.shape[1])
    x = fill(like(lu), permutation, order) if b is None else fill(like(b), _gathered, b, order)
    if x.size:
        solve_lower(lu, x, unit=True)
        solve_upper(lu, x)
    return x


@helper
def is_singular(row: int, column: int, out: Stack, lu: Stack) -> Any:
    found = False
    for j in range(lu.rows):
        found = found | (lu[j, j].size() == 0)
    return found


@ProbedKernel
def _determinant(out: Stack, logarithms: Stack | None, lu: Stack, pivots: Stack) -> None:
    """The exponent is kept apart, so only a result that is out of range overflows."""
    if global_id() < lu.count:
        factors, swaps, result = lu.at(global_id()), pivots.at(global_id()), out.at(global_id())
        product, exponent = lu.zero().of(1), 0
        for j in range(lu.rows):
            pivot = factors[j, j].where(swaps[j, 0].real == j, -factors[j, j])
            product = product * (pivot * shrinking(pivot.size()))
            exponent += exponent_of(pivot.size()) + exponent_of(product.size())
            product = product * shrinking(product.size())
        size, zero = product.absolute(), product.size() == 0
        if logarithms is None:
            most = precision_of(size).bias - 2
            half = clamp(exponent >> 1, -most, most)
            scaled = (
                product * two_to(half, size) * two_to(clamp(exponent - half, -most, most), size)
            )
            result[0, 0] = scaled.where(~zero)
        else:
            result[0, 0] = product.phase().where(~zero)
            total = log(size) + precision_of(size).kind(exponent) * math.log(2)
            logarithms.at(global_id()).store((0, 0), select(zero, -math.inf, total))


def determinant(a: Array, logarithm: bool) -> tuple[Array, ...]:
    """The determinant, or its phase and the logarithm of its size."""
    (lu, pivots), (count, n, _) = factor(a), a.shape
    out, sizes = like(a, (count, 1)), like(a, (count, 1), real_of(a.dtype))
    stacks = stack(out), stack(sizes) if logarithm else None, stack(lu), stack(pivots)
    launch(_determinant(*stacks, threads=count, work=32 * count * n))
    return (out[:, 0], sizes[:, 0]) if logarithm else (out[:, 0],)
