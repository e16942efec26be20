"""One team factors a narrow matrix with partial pivoting: in registers, or in place if too tall."""

from __future__ import annotations

from typing import Any

from anygpu._core.array import Array
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.sizing import power_of_two, simd_lanes
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu.lang import (
    Const,
    barrier,
    helper,
    i32,
    local_id,
    select,
    unroll,
    workgroup_max,
    workgroup_min,
    workgroup_size,
)
from anygpu.linalg._numbers import Divisor, Number
from anygpu.linalg._stack import Stack, stack
from anygpu.linalg._teams import (
    BLOCK,
    bucket,
    in_place_panel,
    in_place_width,
    own,
    set_column,
    team_index,
    team_memory,
    team_size,
)

_HELD_BYTES = 256  # by each invocation
_NARROWEST = 4


def swapped(row: int, one: int, other: int) -> int:
    return select(row == one, other, select(row == other, one, row))


def _size(number: Number) -> Any:
    """LAPACK's measure of a pivot: the sum of the parts."""
    sizes = [Number([part]).size() for part in number]
    return sum(sizes[1:], sizes[0])


@helper
def _first_largest(size: Any, row: int, rows: int) -> int:
    top = workgroup_max(size, team_size())
    return min(workgroup_min(select(size == top, row, rows), team_size()), rows - 1)


def _divisor(pivot: Number) -> Divisor:
    """Below a pivot of zero there are only zeros, which stay."""
    return Divisor.of(pivot.where(pivot.size() > 0, pivot.of(1)))


def _eliminated(row: list[Number], top: list[Number], pivot: Divisor, below: Any) -> list[Number]:
    """The finished column goes to the back, so that the next is first and no index is needed."""
    multiplier = pivot.into(row[0]).where(below)
    rest = [value.plus(-multiplier, above) for value, above in zip(row[1:], top[1:], strict=True)]
    return [*rest, multiplier.where(below, row[0])]


@ProbedKernel
def _lu_in_registers(
    out: Stack, pivots: Stack, a: Stack, first: i32, width: Const[int], held: Const[int]
) -> None:
    """Each invocation holds whole rows. They stay with it, and only their places are swapped."""
    m, n, source, top = a.rows, a.columns, own(a), team_memory(a, 1, width)
    places = [local_id(0) + i * workgroup_size(0) for i in unroll(held)]
    rows = [[source[min(i, m - 1), min(c, n - 1)] for c in unroll(width)] for i in places]
    barrier(True)
    for j in range(n):
        best, found = a.zero().real - 1, m
        for place, row in zip(places, rows, strict=True):
            size = select((place >= j) & (place < m), _size(row[0]), -1)
            better = (size > best) | (size == best) & (place < found)
            best, found = select(better, size, best), select(better, place, found)
        chosen = _first_largest(best, found, m)
        for place, row in zip(places, rows, strict=True):
            if place == chosen:
                for c, value in enumerate(row):
                    top[0, c] = value.where(j + c < n)
        if local_id(0) == 0 and team_index() < a.count:
            own(pivots).store((j, 0), first + chosen)
        barrier()
        above, places = [top[0, c] for c in unroll(width)], [swapped(i, j, chosen) for i in places]
        pivot = _divisor(above[0])
        rows = [_eliminated(rows[i], above, pivot, places[i] > j) for i in unroll(held)]
        barrier()
    for place, row in zip(places, rows, strict=True):
        if place < m and team_index() < a.count:
            for c, value in enumerate(row):
                if c + n >= width:
                    own(out).store((place, c + n - width), value)


def _eliminate(panel: Stack, j: int, column: int, pivot: Divisor, top: Number) -> None:
    set_column(panel, j + 1, column, lambda i: panel[i, column].plus(-pivot.into(panel[i, j]), top))


@ProbedKernel
def _lu_in_place(a: Stack, pivots: Stack, first: i32) -> None:
    """Multipliers are divided by their pivots only at the end, which saves a barrier a column."""
    panel, column, inside = own(a), min(local_id(0), a.columns - 1), local_id(0) < a.columns
    for j in range(a.columns):
        best, found = a.zero().real - 1, j
        for row in range(j + local_id(), a.rows, team_size()):
            size = _size(panel[row, j])
            if size > best:
                best, found = size, row
        chosen = _first_largest(best, found, a.rows)
        lowered, raised, pivot = panel[j, column], panel[chosen, column], _divisor(panel[chosen, j])
        barrier(True)
        if local_id(1) == 0 and inside:
            panel[chosen, column] = lowered
            panel[j, column] = raised
            if column == 0:
                own(pivots).store((j, 0), first + chosen)
        barrier(True)
        if inside and column > j:
            _eliminate(panel, j, column, pivot, raised)
        barrier(True)
    last = _divisor(panel[column, column])
    if inside:
        set_column(panel, column + 1, column, lambda i: last.into(panel[i, column]))


def _team(x: Array) -> tuple[int, int]:
    """Its size, and the rows that each member holds."""
    rows, lanes = bucket(x.shape[1]), simd_lanes(x.device)
    most = lanes or min(512, power_of_two(x.device.target.max_workgroup + 1) // 2)
    size = rows if rows <= BLOCK else min(most, 128) if rows <= 128 else most
    return size, max(1, rows // size)


def _register_width(x: Array) -> int:
    return min(BLOCK, _HELD_BYTES // (_team(x)[1] * x.dtype.itemsize))


def panel_width(x: Array) -> int:
    """How many columns of a matrix this tall are factored at once."""
    width = _register_width(x)
    return width if width >= _NARROWEST else in_place_width(x)


def factor_panel(out: Array, pivots: Array, a: Array, first: int) -> None:
    """`a` is no wider than tall, and is `out` itself unless it has at most `BLOCK` rows."""
    count, _, columns = a.shape
    if bucket(columns) > _register_width(a):
        launch(_lu_in_place(stack(a), stack(pivots), first, **in_place_panel(a).grid))
        return
    size, held = _team(a)
    teams = max(1, (simd_lanes(a.device) or 128) // size)
    arguments = stack(out), stack(pivots), stack(a), first, bucket(columns), held
    grid: dict[str, Any] = {"groups": ceil_div(count, teams), "workgroup": (size, 1, teams)}
    launch(_lu_in_registers(*arguments, work=4 * a.size * columns, **grid))
