"""Triangular systems: small blocks by substitution in registers, and the rest by matmul."""

from __future__ import annotations

from anygpu._core.array import Array
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.sizing import simd_lanes
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import Const, barrier, group_id, local_id, unroll, workgroup_size
from anygpu.linalg._stack import Stack, stack, subtract_product
from anygpu.linalg._teams import (
    block_of,
    bucket,
    own,
    team_grid,
    team_index,
    team_memory,
)

_COLUMNS = 64  # right-hand sides that a team takes, where there are many


@ProbedKernel
def _substitute(
    x: Stack, a: Stack, inverses: Stack | None, block: Const[int], unit: Const[bool]
) -> None:
    """Each invocation holds a column of `x`, and shifts it up as its rows are solved.

    Row j of `factors` is column j of `a` from the diagonal down, so neither needs an index.
    """
    n, team, sides, given = a.rows, workgroup_size(0), own(x), own(a)
    column, factors = group_id(1) * team + local_id(0), team_memory(a, block, block)
    rest = [sides[min(i, n - 1), min(column, x.columns - 1)] for i in unroll(block)]
    run = min(8, max(1, block * block // team))
    for first in range(0, n * block, run * team):
        places = [divmod(first + i * team + local_id(0), block) for i in unroll(run)]
        values = [given[min(j + below, n - 1), min(j, n - 1)] for j, below in places]
        for (j, below), value in zip(places, values, strict=True):
            if j < n:
                if inverses is not None and below == 0:
                    value = own(inverses)[j, 0]
                factors[j, below] = value
    barrier(True)
    if column < x.columns and team_index() < x.count:
        for j in range(n):
            solved = rest[0]
            if not unit:
                solved = solved / factors[j, 0] if inverses is None else solved * factors[j, 0]
            sides[j, column] = solved
            rest = [*(rest[i].plus(-factors[j, i], solved) for i in unroll(1, block)), solved]


def solve_lower(a: Array, x: Array, unit: bool = False, inverses: Array | None = None) -> None:
    """`x` holds the right-hand sides, and gets the solution.

    The diagonal is ones if `unit`, and one over `inverses` if those are given.
    """
    (_, n, columns), block = x.shape, block_of(x)
    if n > block:
        half = ceil_div(n, 2 * block) * block
        first, second = (
            (None, None) if inverses is None else (inverses[:, :half], inverses[:, half:])
        )
        solve_lower(a[:, :half, :half], x[:, :half], unit, first)
        subtract_product(x[:, half:], a[:, half:, :half], x[:, :half])
        solve_lower(a[:, half:, half:], x[:, half:], unit, second)
        return
    block = bucket(n)
    across = block if columns <= block else simd_lanes(x.device) or _COLUMNS
    grid = team_grid(x, across, 1, block * (block + 1))
    grid["groups"] = grid["groups"], ceil_div(columns, across)
    diagonal = None if inverses is None else stack(inverses)
    launch(_substitute(stack(x), stack(a), diagonal, block, unit, work=8 * x.size * n, **grid))


def solve_upper(a: Array, x: Array, unit: bool = False, inverses: Array | None = None) -> None:
    """An upper system is a lower one, read from its far corner."""
    solve_lower(a[:, ::-1, ::-1], x[:, ::-1], unit, None if inverses is None else inverses[:, ::-1])
