"""Triangular systems: small blocks by substitution in shared memory, and the rest by matmul."""

from __future__ import annotations

from anygpu._array.array import Array
from anygpu._array.kernel import launch
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Const, barrier, group_id, local_id, workgroup_size
from anygpu.linalg._stack import Stack, stack, subtract_product
from anygpu.linalg._teams import (
    block_of,
    bucket,
    own,
    set_column,
    team_grid,
    team_index,
    team_memory,
    team_size,
)

_COLUMNS = 16  # right-hand sides that a team takes


@Kernel
def _substitute(
    x: Stack, a: Stack, inverses: Stack | None, block: Const[int], unit: Const[bool]
) -> None:
    """As each row is solved, the whole team takes it out of the rows below."""
    n, lane, sides, given = a.rows, local_id(0), own(x), own(a)
    column = group_id(1) * workgroup_size(0) + lane
    factors, rest = team_memory(a, block, block), team_memory(x, block, workgroup_size(0))
    for place in range(local_id() % team_size(), n * block, team_size()):
        row, j = place // block, place % block
        if j < row:
            factors[row, j] = given[row, j]
        elif j == row and not unit:
            factors[j, j] = given[j, j] if inverses is None else own(inverses)[j, 0]
    set_column(rest, 0, lane, lambda i: sides[i, min(column, x.columns - 1)])
    for j in range(n):
        barrier()
        solved = rest[j, lane]
        if not unit:
            solved = solved / factors[j, j] if inverses is None else solved * factors[j, j]
        for row in range(j + 1 + local_id(1), n, workgroup_size(1)):
            rest[row, lane] = rest[row, lane].plus(-factors[row, j], solved)
        if local_id(1) == 0 and column < x.columns and team_index() < x.count:
            sides[j, column] = solved


def solve_lower(a: Array, x: Array, unit: bool = False, inverses: Array | None = None) -> None:
    """`x` holds the right-hand sides, and gets the solution.

    The diagonal is ones if `unit`, and one over `inverses` if those are given.
    """
    (_, n, columns), block = x.shape, block_of(x)
    if n > block:
        half = -(-n // (2 * block)) * block
        first, second = (
            (None, None) if inverses is None else (inverses[:, :half], inverses[:, half:])
        )
        solve_lower(a[:, :half, :half], x[:, :half], unit, first)
        subtract_product(x[:, half:], a[:, half:, :half], x[:, :half])
        solve_lower(a[:, half:, half:], x[:, half:], unit, second)
        return
    block = bucket(n)
    across = 1 if columns <= 2 else min(block, _COLUMNS)
    down = block if across == 1 else block // 4
    grid = team_grid(x, across, down, block * (block + across + 2))
    grid["groups"] = grid["groups"], -(-columns // across)
    diagonal = None if inverses is None else stack(inverses)
    launch(_substitute(stack(x), stack(a), diagonal, block, unit, work=8 * x.size * n, **grid))


def solve_upper(a: Array, x: Array, unit: bool = False, inverses: Array | None = None) -> None:
    """An upper system is a lower one, read from its far corner."""
    solve_lower(a[:, ::-1, ::-1], x[:, ::-1], unit, None if inverses is None else inverses[:, ::-1])
