"""Resizes both axes of an image in one pass: lines are filtered into shared memory, then mixed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Strided, Writer
from anygpu._core.array import Array
from anygpu._integers import ceil_div
from anygpu._ops.map.fusion import Fusable
from anygpu._runtime.launcher import Command, Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import (
    Const,
    Vector,
    barrier,
    f32,
    group_id,
    i32,
    local_id,
    shared,
    unroll,
)
from anygpu.nn._convolution.filters import Filter
from anygpu.nn._convolution.taps import Table, weighted_sum

_COLUMNS = 128  # of a tile, and the invocations of its workgroup
_LINES = 20  # of the input, that a tile may need
_HEIGHTS = (32, 16, 8)  # of a tile


def tile_height(down: Filter, across: Filter) -> int | None:
    """The most rows whose inputs fit in shared memory. None for narrow or much shrunken images."""
    rows, first, last = down.indices.shape[1], down.indices[0], down.indices[-1]
    if 2 * across.indices.shape[1] < _COLUMNS:
        return None
    for height in _HEIGHTS:
        ends = [min(top + height, rows) - 1 for top in range(0, rows, height)]
        if (last[ends] - first[::height]).max() < _LINES:
            return height
    return None


@Kernel
def _resize(
    out: Writer,
    x: Strided,
    table: Table,
    extents: tuple[i32, ...],
    channels: i32,
    height: Const[int],
    width: Const[int],
) -> None:
    (rows, columns), lines = extents, shared(f32, _LINES * _COLUMNS)
    top, left, plane = group_id(1) * height, group_id(0) * _COLUMNS, group_id(2)
    first = table.taps(2, top)[0][0]
    last = table.taps(2, min(top + height, rows) - 1)[-1][0]
    across = table.taps(3, min(left + local_id(), columns - 1))
    for line in unroll(_LINES):
        place = [*divmod(plane, channels), min(first + line, last)]
        taps = [(Vector(x.load([*place, column], 1)), weight) for column, weight in across]
        lines[line * _COLUMNS + local_id()] = weighted_sum(taps)[0]
    barrier()
    own, column = divmod(local_id() * width, _COLUMNS)
    for turn in (unroll if width > 1 else range)(0, height, width):
        row = top + turn + own
        taps = [
            (lines.load((line - first) * _COLUMNS + column, width), weight)
            for line, weight in table.taps(2, min(row, rows - 1))
        ]
        if row < rows and left + column < columns:
            out.store(plane * rows + row, left + column, weighted_sum(taps))


@dataclass(eq=False)
class Resize(Fusable):
    x: Array
    table: Any
    extents: tuple[int, ...]
    height: int

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[:2]) * self.extents[0]

    def operands(self) -> list[Storage]:
        return [self.x._storage, self.table.entries._storage]

    def commands(self) -> Iterable[Command]:
        (rows, columns), (samples, channels) = self.extents, self.x.shape[:2]
        yield _resize(
            *(self.writer(), fused_io.strided(self.x), self.table, self.extents, channels),
            *(self.height, math.gcd(columns, fused_io.WIDEST)),
            groups=(ceil_div(columns, _COLUMNS), ceil_div(rows, self.height), samples * channels),
            workgroup=_COLUMNS,
            work=32 * self.rows * columns,
        )
