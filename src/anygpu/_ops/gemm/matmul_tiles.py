"""How a workgroup reads its tiles of a dense matrix product, and writes its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anygpu._compiler.fused_io import Reader, Strided, Writer
from anygpu.lang import (
    Const,
    Vector,
    barrier,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    struct,
    target,
    u32,
    unroll,
    workgroup_size,
)
from anygpu.lang._packed import matrix_range
from anygpu.lang._target import Target

RUN = 4  # results that an invocation stores at once
PADDING = 4  # words after each row of a shared tile, to spread its columns over the banks
_BAND = 16  # rows of tiles that run together, so that they share their factors in the cache


class Tile(NamedTuple):
    """What one workgroup computes, and how deep each step goes."""

    rows: int
    columns: int
    depth: int
    down: int = 1  # subgroups, or else invocations, along the rows
    across: int = 1
    stages: int = 1  # copies of the shared tiles; with two, a step needs one barrier

    @property
    def extents(self) -> tuple[int, int]:
        return self.rows, self.columns


class Piece(NamedTuple):
    """Neighbouring values of a factor. They count as zeros unless `wanted`.

    Nothing looks at them before they are staged, since that would wait for their load.
    """

    values: Vector[Any]
    wanted: Any


class Run(NamedTuple):
    row: int  # in the tile, as the factor lies in memory
    column: int
    inside: Any  # False where the tile does not divide evenly among the invocations
    pieces: list[Piece]


@helper
def own_cells(rows: int, columns: int) -> list[tuple[int, int, Any]]:
    """An invocation's cells of a grid that its workgroup shares: row, column, and if it exists."""
    own, threads = local_id(), workgroup_size()

    def cell(first: int) -> tuple[int, int, Any]:
        row, column = divmod(first + own, columns)
        if threads % columns == 0:  # said apart, so that only a constant differs between cells
            row, column = own // columns + first // columns, own % columns
        if first + threads <= rows * columns:
            return row, column, True
        return min(row, rows - 1), column, row < rows

    return [cell(first) for first in range(0, rows * columns, threads)]


def _moved(array: Strided, axis: int, count: int) -> Strided:
    stride = (*array.strides, *[1] * array.contiguous)[axis]
    if stride is None:
        return array
    return replace(array, origin=count * stride + (0 if array.origin is None else array.origin))


@struct
class Factor:
    """A batch of matrices, read as (batch * extent, depth) or as (batch * depth, extent)."""

    values: Reader
    extent: i32  # the product's rows for the left factor, and its columns for the right one
    along_depth: Const[bool]
    piece: Const[int]  # divides the length of a row in memory

    def form(self, extent: Any, depth: Any) -> tuple[Any, Any]:
        """A pair in the order of this factor's axes."""
        return (extent, depth) if self.along_depth else (depth, extent)

    def read(self, row: int, column: int, count: int, deeper: int) -> Piece:
        """`deeper` moves the place along the depth. Kept apart, it is all that a step changes."""
        formula = self.values.formula
        axis = -1 if self.along_depth else -2
        moved = replace(formula, arrays=tuple(_moved(a, axis, deeper) for a in formula.arrays))
        return Piece(Vector(moved.evaluate(row, column, count, (), ())), True)


@struct
class Product:
    """Workgroups are laid out as (tile of columns, tile of rows, split of K * batch)."""

    out: Writer
    left: Factor
    right: Factor
    batches: i32
    depth: i32
    span: i32  # of K, in each split
    element: Const[Any]
    whole_runs: Const[bool]  # in the rows of `out`

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return self.left, self.right

    @helper
    def depths(self) -> tuple[int, int]:
        start = group_id(2) // self.batches * self.span
        return start, start + min(self.span, self.depth - start)

    @helper
    def corner(self, tile: Tile) -> tuple[int, int]:
        """This workgroup's first row and column. Tiles are taken down each band, then across."""
        top = group_id(1) // _BAND * _BAND
        turn, height = group_id(1) % _BAND * group_count(0) + group_id(0), group_count(1) - top
        column, row = divmod(u32(turn), u32(min(_BAND, height)))
        return (top + i32(row)) * tile.rows, i32(column) * tile.columns

    @helper
    def _piece(self, side: int, row: int, column: int, count: int, start: int, kept: Any) -> Piece:
        """Places outside repeat the edge. Results beyond the extent are never stored."""
        factor = self.factors[side]
        height = factor.form(factor.extent, self.depth)[0]
        wanted = kept is None or (column if factor.along_depth else row) < kept
        bottom, right = factor.form(factor.extent, self.depth if kept is None else kept)
        row = group_id(2) % self.batches * height + min(row, bottom - 1)
        piece = factor.read(row, min(column, right - count), count, start)
        return Piece(piece.values, piece.wanted & wanted)

    @helper
    def fetch(self, side: int, tile: Tile, length: int, start: int, kept: Any) -> list[Run]:
        """This invocation's runs, from the depth `start`. A short step says how much is `kept`."""
        at = self.corner(tile)[side]
        return self.fetch_block(side, at, tile.extents[side], tile.depth, length, start, kept)

    @helper
    def fetch_block(
        self, side: int, first: int, extent: int, depth: int, length: int, start: int, kept: Any
    ) -> list[Run]:
        factor = self.factors[side]
        (top, left), (height, width) = factor.form(first, 0), factor.form(extent, depth)
        count = min(length, factor.piece)

        def run(row: int, column: int, inside: Any) -> Run:
            starts = [left + column + i for i in range(0, length, count)]
            pieces = [self._piece(side, top + row, at, count, start, kept) for at in starts]
            return Run(row, column, inside, pieces)

        cells = own_cells(height, width // length)
        return [run(row, column * length, inside) for row, column, inside in cells]

    @helper
    def preloaded(self, row: int, column: int, count: int) -> Product:
        """For storing at this one place. What the epilogue reads there starts to load now."""
        if not self.whole_runs:
            return self
        place = group_id(2) * self.left.extent + min(row, self.left.extent - 1)
        out = self.out.preloaded(place, min(column, self.right.extent - count), count)
        return replace(self, out=out)

    @helper
    def store(self, row: int, column: int, values: Sequence[Any]) -> None:
        step = len(values) if self.whole_runs else 1
        if row < self.left.extent:
            for i in unroll(0, len(values), step):
                if column + i < self.right.extent:
                    place = group_id(2) * self.left.extent + row
                    self.out.store(place, column + i, Vector(values[i : i + step]))


def in_software(limits: Target, element: Any) -> bool:
    """Whether arithmetic on this type is emulated, and so is too long to unroll."""
    return element.stored.size == 8 and not (
        limits.float64 if element.stored.is_float else limits.int64
    )


def outer_add(
    multiply_add: Callable[..., Any], left: Sequence[Any], right: Sequence[Any], totals: Any
) -> list[Any]:
    return [
        [multiply_add(a, b, total) for b, total in zip(right, row, strict=True)]
        for a, row in zip(left, totals, strict=True)
    ]


class Method(NamedTuple):
    """What differs between sums in registers and on matrix units."""

    length: int  # of a run
    slice: int  # of the depth, in one multiplication
    stage: Callable[[int, int, Run], None]  # of a side, a stage and a run
    operands: Callable[[int, int], list[Any]]  # of a side, and a depth among the stages
    multiply_add: Callable[[Any, Any, Any], Any]


@helper
def multiply_through_shared(job: Product, tile: Tile, method: Method, totals: list[Any]) -> Any:
    """The next K step is prefetched while this one is summed."""

    def fetch(start: int, kept: int | None) -> list[list[Run]]:
        return [job.fetch(side, tile, method.length, start, kept) for side in range(2)]

    def stage(fetched: list[list[Run]], at: int) -> None:
        for side, runs in enumerate(fetched):
            for run in runs:
                if run.inside:
                    method.stage(side, at, run)

    count: Any = range if in_software(target(), job.element) else unroll
    count = matrix_range() if method.slice > 1 else count
    first, end = job.depths()
    odd = (end - 1 - first) % tile.depth + 1  # the short step is first, so the loop needs no bounds
    last, at = max(end - tile.depth, 0), 0
    stage(fetch(first, odd), at)
    for start in range(first + odd, end + 1, tile.depth):
        barrier()
        fetched = fetch(min(start, last), None)  # in the last turn too: a branch would delay it
        for step in count(0, tile.depth, method.slice):
            left, right = (method.operands(side, at + step) for side in range(2))
            totals = outer_add(method.multiply_add, left, right, totals)
        if tile.stages == 2:
            at = tile.depth - at
        else:
            barrier()
        stage(fetched, at)
    return totals
