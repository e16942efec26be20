"""The one kernel of sparse matrices: for each row, the sum of its entries or of their products.

A team of invocations shares a row. Rows that are too long for one team are cut into pieces, whose
sums a further launch adds up. So uneven rows are balanced, and no atomics make the result vary.
"""

from __future__ import annotations

import math
from typing import Any

import anygpu as ag
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.complexes import Complex
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._ops.rows import row_writer
from anygpu._ops.sizing import full_workgroup, simd_lanes
from anygpu._runtime.launcher import MAX_ELEMENTS, Kernel
from anygpu.lang import Buffer, Const, Vector, global_id, i32, local_id, workgroup_sum
from anygpu.scipy._arguments import reader_as

_MOST_TURNS = 32  # of one invocation


@Kernel
def _sum_rows(
    out: Writer,
    pointers: Buffer[i32],
    data: Reader,
    order: Buffer[i32] | None,
    columns: Buffer[i32] | None,
    x: Reader | None,
    rows: i32,
    width: i32,
    team: Const[int],
    dtype: Const[DType],
) -> None:
    """A `team` of 0 means that `x` is a matrix, and that each invocation takes one column."""
    lanes = max(team, 1)
    row, column = (global_id(0) // lanes, 0) if team else (global_id(1), global_id(0))
    total, inside = dtypes.ELEMENT[dtype](0), (row < rows) & (column < width)
    if inside:
        first, end = pointers[row], pointers[row + 1]
        for entry in range(first + local_id(0) % lanes, end, lanes):
            place = entry if order is None else order[entry]
            if columns is not None and x is not None:
                factor = x.load(0, columns[entry]) if team else x.load(columns[entry], column)
                total = total + data.load(0, place)[0] * factor[0]
            else:
                total = total + (data.load(0, place) if team else data.load(place, column))[0]
    if lanes > 1:
        total = _team_sum(total, lanes)
    if inside & (local_id(0) % lanes == 0):
        out.store(*((0, row) if team else (row, column)), Vector([total]))


def _team_sum(value: Any, lanes: int) -> Any:
    if isinstance(value, Complex):
        return Complex(*(workgroup_sum(part, lanes) for part in value))
    return workgroup_sum(value, lanes)


def starts_of(counts: Array) -> Array:
    """Pointers to runs of these lengths, and to their end."""
    return ag.cumulative_sum(counts, dtype=dtypes.int32, include_initial=True)


def owners(pointers: Array, count: int) -> Array:
    """The run that each of `count` entries is in."""
    entries = ag.arange(count, dtype=dtypes.int32, device=pointers.device)
    return ag.searchsorted(pointers[1:], entries, side="right").astype(dtypes.int32)


def ragged(firsts: Array, counts: Array, step: int = 1) -> tuple[Array, Array, Array]:
    """Ranges laid end to end: pointers to them, the range of each entry, and its value."""
    if (total := int(counts.sum())) > MAX_ELEMENTS:
        raise ValueError(f"a sparse matrix holds at most 2**31 - 1 entries, not {total:,}")
    pointers = starts_of(counts)
    runs = owners(pointers, total)
    within = ag.arange(total, dtype=dtypes.int32, device=runs.device) - pointers[runs]
    return pointers, runs, firsts[runs] + within * step


class RowSums:
    """The plan for rows that lie between these pointers, which have been checked."""

    def __init__(self, pointers: Array, entries: int) -> None:
        self._rows, device = pointers.size - 1, pointers.device
        mean = entries / max(self._rows, 1)
        teams = (1, simd_lanes(device)) if simd_lanes(device) else (1, 4, 8, 32)
        self._team = max(team for team in teams if team == 1 or team <= mean / 1.5)
        self._pointers, self._pieces = pointers, None
        most, lengths = _MOST_TURNS * max(self._team, 2), ag.diff(pointers)
        if entries > most and int(lengths.max()) > most:
            outer, _, starts = ragged(pointers[:-1], (lengths - 1) // most + 1, most)
            self._pointers = ag.concat([starts, pointers[-1:]])
            self._pieces = RowSums(outer, starts.size)

    def __call__(
        self,
        data: Array,
        order: Array | None = None,
        columns: Array | None = None,
        x: Array | None = None,
    ) -> Array:
        """Sums of `data[order]`, each times `x[columns]` if there is one."""
        last = data if x is None else x
        dtype = dtypes.promote(data.dtype, last.dtype)
        wide, device, rows = dtypes.widened(dtype), data.device, self._pointers.size - 1
        if not data.size or not rows or not last.size:
            return ag.zeros((self._rows, *last.shape[1:]), dtype, device=device)
        sums, width = allocate((rows, *last.shape[1:]), wide, device), math.prod(last.shape[1:])
        grid: dict[str, Any] = {"threads": (width, rows)}
        if last.ndim == 1:
            grid = {"threads": rows * self._team, "workgroup": full_workgroup(device)}
        factors = None if x is None else reader_as(x, wide)
        entries = self._pointers, reader_as(data, wide), order, columns, factors
        team = self._team if last.ndim == 1 else 0
        work = 16 * (len(data) + rows) * width
        launch(_sum_rows(row_writer(sums), *entries, rows, width, team, wide, work=work, **grid))
        return (self._pieces(sums) if self._pieces else sums).astype(dtype, copy=False)
