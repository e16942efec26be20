"""LU with partial pivoting: a workgroup factors each panel, and matmul updates the rest."""

from __future__ import annotations

import math
from typing import Any

from anygpu._array import dtypes
from anygpu._array.array import Array
from anygpu._array.dtypes import real_of
from anygpu._array.kernel import launch
from anygpu._array.rows import full_workgroup
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Const,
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
    workgroup_max,
    workgroup_min,
    workgroup_size,
)
from anygpu.linalg._numbers import Divisor, Number, exponent_of, precision_of, shrinking, two_to
from anygpu.linalg._stack import Stack, copied, fill, like, stack, subtract_product
from anygpu.linalg._teams import (
    BLOCK,
    own,
    panel_of,
    panel_width,
    set_column,
    staged,
    team_index,
    team_size,
)
from anygpu.linalg._triangular import solve_lower, solve_upper


@helper
def _pivot_row(panel: Stack, j: int) -> int:
    """The first of the largest in column `j`, by LAPACK's measure: the sum of the parts."""
    best, found = panel.zero().real - 1, j
    for row in range(j + local_id() % team_size(), panel.rows, team_size()):
        size = sum(Number([part]).size() for part in panel[row, j])
        if size > best:
            best, found = size, row
    top = workgroup_max(best, team_size())
    return min(workgroup_min(select(best == top, found, panel.rows), team_size()), panel.rows - 1)


def _divisor(pivot: Number) -> Divisor:
    """Below a pivot of zero there are only zeros, which stay."""
    return Divisor.of(pivot.where(pivot.size() > 0, pivot.of(1)))


def _eliminate(panel: Stack, j: int, column: int, pivot: Divisor, top: Number) -> None:
    set_column(panel, j + 1, column, lambda i: panel[i, column].plus(-pivot.into(panel[i, j]), top))


@Kernel
def _lu_panel(out: Stack, pivots: Stack, a: Stack, first: i32, height: Const[int]) -> None:
    """Multipliers are divided by their pivots only at the end, which saves a barrier a column."""
    panel, result, swaps = staged(a, height), own(out), own(pivots)
    column, real = min(local_id(0), a.columns - 1), team_index() < a.count
    inside = local_id(0) < a.columns
    for j in range(min(a.rows, a.columns)):
        chosen = _pivot_row(panel, j)
        lowered, raised, pivot = panel[j, column], panel[chosen, column], _divisor(panel[chosen, j])
        barrier(not height)
        if local_id(1) == 0 and inside:
            panel[chosen, column] = lowered
            panel[j, column] = raised
            if column == 0 and real:
                swaps[j, 0] = first + chosen
        barrier(not height)
        if inside and column > j:
            _eliminate(panel, j, column, pivot, raised)
        barrier(not height)
    last = _divisor(panel[min(column, a.rows - 1), column])
    barrier(not height)
    if inside and real:
        set_column(
            result,
            0,
            column,
            lambda i: last.into(panel[i, column]).where(i > column, panel[i, column]),
        )


@Kernel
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
        sources = [_swapped(row, first + j, swaps[j]) for row in sources]
    values = [matrix[row, min(column, a.columns - 1)] for row in sources]
    barrier(True)
    if column < a.columns:
        for row, value in zip(rows, values, strict=True):
            matrix[row, column] = value


def _swapped(row: int, one: int, other: int) -> int:
    return select(row == one, other, select(row == other, one, row))


def factor(a: Array) -> tuple[Array, Array]:
    """Both factors in one matrix, and for each step the row that was swapped in."""
    count, m, n = a.shape
    steps, width = min(m, n), panel_width(a)
    lu, pivots = like(a), like(a, (count, steps), dtypes.int32)
    if not a.size:
        return lu, pivots
    if n <= width and (whole := panel_of(a)).height:
        launch(_lu_panel(stack(lu), stack(pivots), stack(a), 0, whole.height, **whole.grid))
        return lu, pivots
    fill(lu, copied, a)
    threads = full_workgroup(a.device)
    across = min(32, threads)
    for start in range(0, steps, width):
        end = min(start + width, steps)
        panel, swaps = lu[:, start:, start:end], stack(pivots[:, start:end])
        height, grid = panel_of(panel)
        launch(_lu_panel(stack(panel), swaps, stack(panel), start, height, **grid))
        if others := n - (end - start):
            grid = {
                "groups": (-(-others // across), count),
                "workgroup": (across, threads // across),
            }
            launch(_swap_rows(stack(lu), swaps, start, **grid))
        if end < n:
            solve_lower(lu[:, start:end, start:end], lu[:, start:end, end:], unit=True)
        if end < min(m, n):
            subtract_product(lu[:, end:, end:], lu[:, end:, start:end], lu[:, start:end, end:])
    return lu, pivots


@helper
def _source_row(row: int, column: int, out: Stack, pivots: Stack) -> int:
    for j in range(pivots.rows - 1, -1, -1):
        row = _swapped(row, j, pivots[j, 0].real)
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


@Kernel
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
