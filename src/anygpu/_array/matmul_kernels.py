"""Tiles of a dense matrix product: in registers, on matrix units, and in a CPU's vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygpu._array.hooks import Reader, Writer
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Const,
    Vector,
    barrier,
    bitcast,
    f32,
    fma,
    group_id,
    helper,
    i32,
    local_id,
    matrix_fill,
    matrix_load,
    matrix_multiply_add,
    matrix_store,
    pack_halves,
    private,
    select,
    shared,
    struct,
    target,
    u32,
    unroll,
    workgroup_size,
)

RUN = 4  # values that an invocation moves at once
PADDING = 4  # words after each row of a shared tile, to spread its columns over the banks
ACROSS = 16  # invocations along a row of `multiply_tiles`


class Tile(NamedTuple):
    """What one workgroup computes, and how deep each step goes."""

    rows: int
    columns: int
    depth: int


@struct
class Factor:
    """A batch of matrices, read as (batch * extent, depth) or as (batch * depth, extent)."""

    values: Reader
    extent: i32  # the product's rows for the left factor, and its columns for the right one
    along_depth: Const[bool]
    whole_runs: Const[bool]

    def form(self, extent: int, depth: int) -> tuple[int, int]:
        """A pair in the order of this factor's axes."""
        return (extent, depth) if self.along_depth else (depth, extent)

    def places(self, extent: int, depth: int) -> list[tuple[int, int]]:
        """Where in a tile this invocation's runs start. The last may lie below the tile."""
        height, width = self.form(extent, depth)
        turns = range(0, height * width // RUN, workgroup_size())
        runs = [first + local_id() for first in turns]
        return [(run // (width // RUN), run % (width // RUN) * RUN) for run in runs]


@struct
class Product:
    """Workgroups are laid out as (tile of columns, tile of rows, part of the depth * batch)."""

    out: Writer
    left: Factor
    right: Factor
    batches: i32
    depth: i32
    span: i32  # of the depth, in each part
    element: Const[Any]
    whole_runs: Const[bool]  # in the rows of `out`

    @helper
    def depths(self) -> tuple[int, int]:
        start = group_id(2) // self.batches * self.span
        return start, start + min(self.span, self.depth - start)

    @helper
    def fetch(self, factor: Factor, axis: int, extent: int, start: int, depth: int) -> list[Any]:
        """This invocation's runs of a tile, with zeros beyond the matrix and the part."""
        top, left = factor.form(group_id(axis) * extent, start)
        bottom, right = factor.form(factor.extent, self.depths()[1])
        bottom = min(bottom, top + factor.form(extent, depth)[0])
        batch = group_id(2) % self.batches * factor.form(factor.extent, self.depth)[0]
        step, zero = RUN if factor.whole_runs else 1, self.element(0)

        def load(row: int, column: int) -> Vector[Any]:
            values = factor.values.load(
                batch + min(row, bottom - 1), min(column, right - step), step
            )
            return select((row < bottom) & (column < right), values, Vector([zero] * step))

        return [
            [value for i in range(0, RUN, step) for value in load(top + row, left + column + i)]
            for row, column in factor.places(extent, depth)
        ]

    def fetch_both(self, tile: Tile, start: int) -> list[Any]:
        return [
            self.fetch(self.left, 1, tile.rows, start, tile.depth),
            self.fetch(self.right, 0, tile.columns, start, tile.depth),
        ]

    @helper
    def store(self, row: int, column: int, values: Sequence[Any]) -> None:
        step = len(values) if self.whole_runs else 1
        if row < self.left.extent:
            for i in unroll(0, len(values), step):
                if column + i < self.right.extent:
                    place = group_id(2) * self.left.extent + row
                    self.out.store(place, column + i, Vector(values[i : i + step]))


def _multiply_add(a: Any, b: Any, total: Any) -> Any:
    return fma(a, b, total) if total.type.is_float else a * b + total


def _outer_add(left: Sequence[Any], right: Sequence[Any], totals: Sequence[Any]) -> list[Any]:
    return [
        [_multiply_add(a, b, total) for b, total in zip(right, row, strict=True)]
        for a, row in zip(left, totals, strict=True)
    ]


@Kernel
def multiply_tiles(job: Product, tile: Const[Tile]) -> None:
    """Both tiles pass through shared memory, depth first; each invocation keeps a few sums."""
    factors, extents = (job.left, job.right), (tile.rows, tile.columns)
    staged = [shared(job.element, tile.depth * (extent + PADDING)) for extent in extents]
    counts, own = (workgroup_size() // ACROSS, ACROSS), (local_id() // ACROSS, local_id() % ACROSS)
    runs = [min(RUN, extents[side] // counts[side]) for side in range(2)]
    starts = [
        [first + own[side] * runs[side] for first in range(0, extents[side], counts[side] * run)]
        for side, run in enumerate(runs)
    ]

    def stage(side: int, fetched: list[Any]) -> None:
        factor, stride = factors[side], extents[side] + PADDING
        for (row, column), values in zip(
            factor.places(extents[side], tile.depth), fetched, strict=True
        ):
            if row < factor.form(extents[side], tile.depth)[0]:
                if factor.along_depth:
                    for i in unroll(RUN):
                        staged[side][(column + i) * stride + row] = values[i]
                else:
                    staged[side].store(row * stride + column, values)

    def line(side: int, step: int) -> list[Any]:
        top = step * (extents[side] + PADDING)
        return [value for at in starts[side] for value in staged[side].load(top + at, runs[side])]

    totals = [[job.element(0)] * (tile.columns // counts[1])] * (tile.rows // counts[0])
    first, end = job.depths()
    for start in range(first, end + tile.depth, tile.depth):
        fetched = job.fetch_both(tile, start)  # arrives while the tile before it is summed
        if start > first:
            for step in range(tile.depth):
                totals = _outer_add(line(0, step), line(1, step), totals)
        barrier()
        stage(0, fetched[0])
        stage(1, fetched[1])
        barrier()
    for i in range(len(totals)):  # a real loop, so that the store hook is compiled once
        sums = Vector(totals[0])
        for other in unroll(1, len(totals)):
            sums = select(i == other, Vector(totals[other]), sums)
        row = group_id(1) * tile.rows + starts[0][0] + i // runs[0] * counts[0] * runs[0]
        for j, column in enumerate(starts[1]):
            values = list(sums)[j * RUN : (j + 1) * RUN]
            job.store(row + i % runs[0], group_id(0) * tile.columns + column, values)


@Kernel
def multiply_on_matrix_units(job: Product, tile: Const[Tile]) -> None:
    """Tiles are staged as they lie in memory, in f16. Two rows of subgroups share them."""
    shape, lanes = target().matrix, target().subgroup_size
    assert shape is not None
    m, n, k = shape
    factors, extents = (job.left, job.right), (tile.rows, tile.columns)
    forms = [factors[side].form(extents[side], tile.depth) for side in range(2)]
    strides = [width // 2 + PADDING for _, width in forms]
    staged = [shared(u32, forms[side][0] * strides[side]) for side in range(2)]
    subgroup, subgroups = local_id() // lanes, workgroup_size() // lanes
    height, width = tile.rows // 2, tile.columns // (subgroups // 2)
    top, left = subgroup % 2 * height, subgroup // 2 * width

    def stage(side: int, fetched: list[Any]) -> None:
        places = factors[side].places(extents[side], tile.depth)
        for (row, column), values in zip(places, fetched, strict=True):
            if row < forms[side][0]:
                words = [pack_halves(*values[i : i + 2]) for i in range(0, RUN, 2)]
                staged[side].store(row * strides[side] + column // 2, words)

    def load(side: int, at: int, step: int) -> Any:
        row, column = factors[side].form(at, step)
        return matrix_load(
            "right" if side else "left",
            staged[side],
            row * strides[side] + column // 2,
            strides[side],
            column_major=factors[side].along_depth == bool(side),
        )

    totals = [[matrix_fill(0.0)] * (width // n)] * (height // m)
    first, end = job.depths()
    for start in range(first, end + tile.depth, tile.depth):
        fetched = job.fetch_both(tile, start)
        if start > first:
            for step in range(0, tile.depth, k):
                lefts = [load(0, top + i, step) for i in range(0, height, m)]
                rights = [load(1, left + j, step) for j in range(0, width, n)]
                totals = [
                    [matrix_multiply_add(a, b, total) for b, total in zip(rights, row, strict=True)]
                    for a, row in zip(lefts, totals, strict=True)
                ]
        barrier()
        stage(0, fetched[0])
        stage(1, fetched[1])
        barrier()
    # A tile's layout is the driver's secret, so it reaches the store hook through shared memory.
    finished, tiles = shared(u32, subgroups * m * n), [total for row in totals for total in row]
    for turn in range(len(tiles)):
        for number, total in enumerate(tiles):
            if turn == number:
                matrix_store(total, finished, subgroup * m * n, n)
        barrier()
        row = group_id(1) * tile.rows + top + turn // (width // n) * m
        column = group_id(0) * tile.columns + left + turn % (width // n) * n
        for at in range(local_id() % lanes * RUN, m * n, lanes * RUN):
            values: Any = bitcast(finished.load(subgroup * m * n + at, RUN), f32)
            job.store(row + at // n, column + at % n, list(values))
        barrier()


@Kernel
def multiply_panels(job: Product, tile: Const[Tile], block: i32) -> None:
    """One subgroup copies a panel of columns to cache, and runs `block` rows past it."""
    lanes, batch = workgroup_size(), group_id(2) % job.batches
    vectors, rows = tile.columns // lanes, job.left.extent
    columns = [group_id(0) * tile.columns + v * lanes + local_id() for v in range(vectors)]
    panel = private(job.element, tile.depth * vectors)
    first, end = job.depths()
    for step in range(first, end):
        for v, column in enumerate(columns):
            value = job.element(0)
            if column < job.right.extent:
                value = job.right.values.load(batch * job.depth + step, column)[0]
            panel[(step - first) * vectors + v] = value
    for top in range(group_id(1) * block, min(rows, (group_id(1) + 1) * block), tile.rows):
        places = [batch * rows + min(top + i, rows - 1) for i in range(tile.rows)]
        totals = [[job.element(0)] * vectors] * tile.rows
        for step in range(first, end):
            rights = [panel[(step - first) * vectors + v] for v in range(vectors)]
            # Row by row, so that only one value of the left factor takes up a register.
            totals = [
                _outer_add([job.left.values.load(place, step)[0]], rights, [row])[0]
                for place, row in zip(places, totals, strict=True)
            ]
        for i, sums in enumerate(totals):
            for column, total in zip(columns, sums, strict=True):
                job.store(top + i, column, [total])
