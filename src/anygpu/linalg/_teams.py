"""How invocations share a narrow matrix: each keeps to one column, and takes every few rows.

A workgroup has the shape (columns, lines, teams), with one team for each matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from anygpu._core.array import Array
from anygpu._integers import ceil_div
from anygpu._ops.sizing import power_of_two, simd_lanes
from anygpu.lang import barrier, group_id, helper, local_id, unroll, workgroup_size
from anygpu.linalg._numbers import Number
from anygpu.linalg._stack import Stack

BLOCK = 32  # columns that are factored or solved in one launch
BAND = 256  # columns whose update of the rest is one deep product
_RUN = 4  # rows whose loads are in flight together
_MOST_TURNS = 1 << 14  # of one invocation's loops; a software driver ends them at 65,535


def block_of(x: Array) -> int:
    """The side of a square block, two of which fit in shared memory."""
    fits = 2 * BLOCK * (BLOCK + 1) * x.dtype.itemsize <= x.device.target.shared_bytes
    return BLOCK if fits else BLOCK // 2


def bucket(extent: int) -> int:
    """Extents are compiled in only as one of a few sizes."""
    return max(4, power_of_two(extent))


def team_grid(x: Array, across: int, down: int, numbers: int) -> dict[str, Any]:
    """The launch for teams of at most this shape, which each keep `numbers` in shared memory."""
    target, lanes = x.device.target, simd_lanes(x.device)
    down = max(1, min(down, (lanes or min(256, target.max_workgroup)) // across))
    teams = max(1, (lanes or 128) // (across * down))
    while teams > 1 and teams * numbers * x.dtype.itemsize > target.shared_bytes * 3 // 4:
        teams //= 2
    return {"groups": ceil_div(x.shape[0], teams), "workgroup": (across, down, teams)}


class Panel(NamedTuple):
    """`height` is the rows kept in shared memory, or 0 for work in place."""

    height: int
    grid: dict[str, Any]


def _tall_team(x: Array) -> int:
    # Wide numbers take the registers that 1,024 invocations would need.
    most = min(x.device.target.max_workgroup, 1024 if x.dtype.itemsize == 4 else 512)
    return BLOCK if simd_lanes(x.device) else power_of_two(most + 1) // 2


def in_place_width(x: Array) -> int:
    """How many columns of a tall matrix one workgroup factors at once."""
    rows, width = x.shape[1], BLOCK if x.shape[1] <= 1024 else BLOCK // 2
    if simd_lanes(x.device):
        return BLOCK
    while width > 1 and rows * width**2 > _MOST_TURNS * _tall_team(x):
        width //= 2
    return width


def in_place_panel(x: Array) -> Panel:
    count, _, columns = x.shape
    across = bucket(columns) if columns > 1 else 1
    shape = (across, max(1, _tall_team(x) // across), 1)
    return Panel(0, {"groups": count, "workgroup": shape, "work": 8.0 * x.size * columns})


def panel_of(x: Array) -> Panel:
    _, rows, columns = x.shape
    across, work = bucket(columns), 8.0 * x.size * columns
    height = max(across, next((h for h in (4, 8, 16, 32, 64, 256) if h >= rows), 0))
    numbers = (height + 10) * (across + 1)
    if rows <= height and numbers * x.dtype.itemsize + 4096 <= x.device.target.shared_bytes:
        return Panel(height, team_grid(x, across, max(1, height // 8), numbers) | {"work": work})
    return in_place_panel(x)


def team_size() -> int:
    return workgroup_size(0) * workgroup_size(1)


def team_index() -> int:
    return group_id() * workgroup_size(2) + local_id(2)


@helper
def own(x: Stack) -> Stack:
    """This team's matrix. A spare team repeats the last one, and must not store."""
    return x.at(min(team_index(), x.count - 1))


def team_memory(x: Stack, rows: int, columns: int) -> Stack:
    return x.in_shared(workgroup_size(2), rows, columns).at(local_id(2))


@helper
def set_column(x: Stack, first: int, column: int, value: Callable[[int], Number]) -> None:
    """Set this invocation's rows of a column, from row `first` down."""
    down = workgroup_size(1)
    for top in range(first + local_id(1), x.rows, _RUN * down):
        values = [value(min(top + i * down, x.rows - 1)) for i in unroll(_RUN)]
        for i in unroll(_RUN):
            if top + i * down < x.rows:
                x[top + i * down, column] = values[i]


@helper
def staged(x: Stack, height: int) -> Stack:
    """This team's matrix, copied to shared memory unless `height` is 0."""
    source, column = own(x), local_id(0)
    if not height:
        return source
    copy = team_memory(x, height, workgroup_size(0))
    if column < x.columns:
        set_column(copy, 0, column, lambda row: source[row, column])
    barrier()
    return copy


@helper
def column_products(x: Stack, j: int, column: int, first: int, sums: Stack) -> None:
    """Row 0 of `sums` gets the adjoint of column `j` times each column, from row `first` down."""
    down, line, totals = workgroup_size(1), local_id(1), [x.zero()] * _RUN
    for top in range(first + line, x.rows, _RUN * down):
        for i in unroll(_RUN):
            row = min(top + i * down, x.rows - 1)
            added = totals[i].plus(x[row, j].conj(), x[row, column])
            totals[i] = added.where(top + i * down < x.rows, totals[i])
    total = sum(totals[1:], totals[0])
    sums[line, local_id(0)] = total
    barrier()
    if down > 1:
        if line == 0:
            for start in range(0, down, min(down, 8)):
                for i in unroll(min(down, 8)):
                    total = total + sums[start + i, local_id(0)].where(start + i > 0)
            sums[0, local_id(0)] = total
        barrier()
