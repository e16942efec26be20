"""The kernels of a dense matrix product: in registers, on matrix units, and in a CPU's vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anygpu._ops.gemm.matmul_tiles import (
    PADDING,
    RUN,
    Method,
    Piece,
    Product,
    Run,
    Tile,
    multiply_through_shared,
    outer_add,
    own_cells,
)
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
    private,
    select,
    shared,
    target,
    u32,
    unroll,
    workgroup_size,
)
from anygpu.lang._packed import as_float16

FLOAT16_RUN = 8  # 16 bytes


def _multiply_add(a: Any, b: Any, total: Any) -> Any:
    return fma(a, b, total) if total.type.is_float else a * b + total


@Kernel
def multiply_tiles(job: Product, tile: Const[Tile]) -> None:
    """Both tiles pass through shared memory, depth first; each invocation keeps a few sums."""
    extents, counts, zero = tile.extents, (tile.down, tile.across), job.element(0)
    staged = [shared(job.element, tile.stages * tile.depth * (n + PADDING)) for n in extents]
    # Invocations stand in squares of four, whose pairs read the same values at half the cost.
    own = (local_id() // (2 * tile.across) * 2 + local_id() % 2, local_id() // 2 % tile.across)
    runs = [min(RUN, extents[side] // counts[side]) for side in range(2)]
    starts = [
        [first + own[side] * runs[side] for first in range(0, extents[side], counts[side] * run)]
        for side, run in enumerate(runs)
    ]

    def stage(side: int, at: int, run: Run) -> None:
        values = [select(wanted, value, zero) for piece, wanted in run.pieces for value in piece]
        stride = extents[side] + PADDING
        if job.factors[side].along_depth:
            for i in unroll(RUN):
                staged[side][(at + run.column + i) * stride + run.row] = values[i]
        else:
            staged[side].store((at + run.row) * stride + run.column, values)

    def line(side: int, step: int) -> list[Any]:
        top = step * (extents[side] + PADDING)
        return [value for at in starts[side] for value in staged[side].load(top + at, runs[side])]

    totals = [[zero] * (tile.columns // tile.across)] * (tile.rows // tile.down)
    totals = multiply_through_shared(job, tile, Method(RUN, 1, stage, line, _multiply_add), totals)
    top, left = job.corner(tile)
    for turn in range(len(starts[0])):  # a real loop, so that the epilogue is compiled less often
        first = top + starts[0][0] + turn * counts[0] * runs[0]
        places = [(first + i, left + column) for i in range(runs[0]) for column in starts[1]]
        stores = [job.preloaded(*place, RUN) for place in places]
        sums = Vector(total for row in totals[: runs[0]] for total in row)
        for other in unroll(1, len(starts[0])):
            rows = totals[other * runs[0] : (other + 1) * runs[0]]
            sums = select(turn == other, Vector(total for row in rows for total in row), sums)
        for i, (place, own_job) in enumerate(zip(places, stores, strict=True)):
            own_job.store(*place, list(sums)[i * RUN : (i + 1) * RUN])


def staged_form(along_depth: bool, extent: int, tile: Tile) -> tuple[int, int]:
    """The rows of one factor's f16 tiles in shared memory, and the words in each."""
    depth = tile.stages * tile.depth
    rows, columns = (extent, depth) if along_depth else (depth, extent)
    return rows, columns // 2 + PADDING


def matrix_words(tile: Tile, height: int, along_depth: Sequence[bool]) -> int:
    """Shared memory for both factors, and later for `height` rows of each subgroup's results."""
    forms = (staged_form(*side, tile) for side in zip(along_depth, tile.extents, strict=True))
    return max(sum(map(math.prod, forms)), tile.down * height * (tile.columns + 2 * PADDING))


def staged_words(pieces: list[Piece]) -> Vector[Any]:
    """Zeros are chosen after packing, which costs nothing for values that were f16 in memory."""
    if len(pieces) == FLOAT16_RUN:
        return as_float16(Vector(select(wanted, values[0], 0.0) for values, wanted in pieces))
    return Vector(select(wanted, x, 0) for values, wanted in pieces for x in as_float16(values))


@Kernel
def multiply_on_matrix_units(job: Product, tile: Const[Tile]) -> None:
    """Tiles are staged as they lie in memory, in f16. Each subgroup keeps a block of sums."""
    (m, n, k), factors = target().matrix or (0, 0, 0), job.factors
    forms = [staged_form(factors[s].along_depth, tile.extents[s], tile) for s in range(2)]
    bases = [0, forms[0][0] * forms[0][1]]
    words = shared(u32, matrix_words(tile, m, [factor.along_depth for factor in factors]))
    subgroup = local_id() // target().subgroup_size
    own = subgroup % tile.down, subgroup // tile.down
    block = tile.rows // tile.down, tile.columns // tile.across

    def word(side: int, row: int, column: int) -> int:
        return row * forms[side][1] + column // 2

    def stage(side: int, at: int, run: Run) -> None:
        start = bases[side] + word(side, *factors[side].form(0, at))
        words.store(start + word(side, run.row, run.column), staged_words(run.pieces))

    def operands(side: int, step: int) -> list[Any]:
        factor, stride = factors[side], forms[side][1]
        role: Any = ("left", "right")[side]
        start = bases[side] + word(side, *factor.form(own[side] * block[side], step))
        tiles = [word(side, *factor.form(i, 0)) for i in range(0, block[side], (m, n)[side])]
        column_major = factor.along_depth == bool(side)
        return [matrix_load(role, words, start + at, stride, column_major) for at in tiles]

    method = Method(FLOAT16_RUN, k, stage, operands, matrix_multiply_add)
    totals = [[matrix_fill(0.0)] * (block[1] // n)] * (block[0] // m)
    store_tiles(job, tile, multiply_through_shared(job, tile, method, totals), words)


@helper
def store_tiles(job: Product, tile: Tile, totals: list[list[Any]], words: Any) -> None:
    """Results reach the epilogue through shared memory, one row of tiles a subgroup a turn."""
    (m, n, _), subgroup = target().matrix or (0, 0, 0), local_id() // target().subgroup_size
    own = subgroup % tile.down, subgroup // tile.down
    block = tile.rows // tile.down, tile.columns // tile.across
    (top, left), stride = job.corner(tile), tile.columns + 2 * PADDING
    cells = own_cells(tile.down * m, tile.columns // RUN)
    for turn in range(len(totals)):
        places = [
            (top + line // m * block[0] + turn * m + line % m, left + run * RUN)
            for line, run, _ in cells
        ]
        stores = [job.preloaded(*place, RUN) for place in places]
        barrier()
        for number, row_of_tiles in enumerate(totals):
            if turn == number:
                for j, total in enumerate(row_of_tiles):
                    start = own[0] * m * stride + own[1] * block[1] + j * n
                    matrix_store(total, words, start, stride)
        barrier()
        sums: Any = [
            bitcast(words.load(line * stride + run * RUN, RUN), f32) for line, run, _ in cells
        ]
        for i, (_, _, inside) in enumerate(cells):
            if inside:
                stores[i].store(*places[i], list(sums[i]))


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
                outer_add(_multiply_add, [job.left.values.load(place, step)[0]], rights, [row])[0]
                for place, row in zip(places, totals, strict=True)
            ]
        for i, sums in enumerate(totals):
            for column, total in zip(columns, sums, strict=True):
                job.store(top + i, column, [total])
