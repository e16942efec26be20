"""The largest float16 products: both factors are first laid out as the matrix units hold them.

Subgroups then stream their operands from the cache straight into registers. That spares the trip
through shared memory, whose bandwidth bounds `multiply_on_matrix_units`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import allocate
from anygpu._integers import ceil_div
from anygpu._ops.gemm.matmul_kernels import FLOAT16_RUN, staged_form, staged_words, store_tiles
from anygpu._ops.gemm.matmul_tiles import PADDING, Product, Tile, outer_add
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    barrier,
    group_count,
    group_id,
    i32,
    local_id,
    matrix_fill,
    matrix_load,
    matrix_multiply_add,
    shared,
    target,
    u32,
    unroll,
    workgroup_size,
)
from anygpu.lang._packed import as_float16, matrix_items, matrix_of_items

_ROLES: Any = ("left", "right")


def _block(tile: Tile, side: int) -> int:
    """A subgroup's rows or columns. Its stream holds their tiles, slice after slice."""
    return tile.extents[side] // (tile.down, tile.across)[side]


@Kernel
def _lay_out(stream: Buffer[u32], job: Product, tile: Const[Tile], side: Const[int]) -> None:
    """The grid is (steps of the depth, blocks, batch)."""
    sides, lanes = target().matrix or (0, 0, 0), target().subgroup_size
    k = sides[2]
    factor, block = job.factors[side], _block(tile, side)
    height, stride = staged_form(factor.along_depth, block, tile)
    words, start = shared(u32, height * stride), group_id(0) * tile.depth
    kept = min(tile.depth, job.depth - start)
    for run in job.fetch_block(
        side, group_id(1) * block, block, tile.depth, FLOAT16_RUN, start, kept
    ):
        if run.inside:
            words.store(run.row * stride + run.column // 2, staged_words(run.pieces))
    barrier()
    count = block // sides[side] * (tile.depth // k)
    first = ((group_id(2) * group_count(1) + group_id(1)) * group_count(0) + group_id(0)) * count
    for number in range(local_id() // lanes, count, workgroup_size() // lanes):
        depth, within = divmod(number, block // sides[side])
        row, column = factor.form(within * sides[side], depth * k)
        operand = matrix_load(
            _ROLES[side],
            words,
            row * stride + column // 2,
            stride,
            factor.along_depth == bool(side),
        )
        own = as_float16(Vector(matrix_items(operand)))
        stream.store(((first + number) * lanes + local_id() % lanes) * len(own), own)


@Kernel
def _multiply_streams(
    job: Product, streams: tuple[Buffer[u32], ...], slices: i32, tile: Const[Tile]
) -> None:
    """Double-buffered in registers. Barriers, or a deeper pipeline, only slow it."""
    sides, lanes = target().matrix or (0, 0, 0), target().subgroup_size
    k = sides[2]
    subgroup, corner = local_id() // lanes, job.corner(tile)
    own, counts = (subgroup % tile.down, subgroup // tile.down), (tile.down, tile.across)
    tiles = [_block(tile, side) // sides[side] for side in range(2)]

    def load(side: int, at: int) -> list[Vector[int]]:
        blocks = group_count(1 - side) * counts[side]
        block = group_id(2) * blocks + corner[side] // _block(tile, side) + own[side]
        length = sides[side] * k // lanes // 2
        start = ((block * slices + at) * tiles[side] * lanes + local_id() % lanes) * length
        return [streams[side].load(start + i * lanes * length, length) for i in range(tiles[side])]

    def load_both(at: int) -> list[Any]:
        return [load(side, min(at, slices - 1)) for side in range(2)]

    totals = [[matrix_fill(0.0)] * tiles[1]] * tiles[0]
    coming = load_both(0)
    for first in range(0, slices, 2):
        for turn in unroll(2):
            held, coming = coming, load_both(first + turn + 1)
            left, right = (
                [matrix_of_items(_ROLES[s], words) for words in held[s]] for s in range(2)
            )
            totals = outer_add(matrix_multiply_add, left, right, totals)
    store_tiles(job, tile, totals, shared(u32, tile.down * sides[0] * (tile.columns + 2 * PADDING)))


def stream_words(batches: int, extent: int, depth: int, tile: Tile, side: int) -> int:
    """A factor is padded to whole tiles."""
    return batches * (extent + -extent % tile.extents[side]) * (depth + -depth % tile.depth) // 2


def streamed_commands(device: Device, job: Product, tile: Tile, work: float) -> Iterator[Command]:
    lanes, steps = device.target.subgroup_size, ceil_div(job.depth, tile.depth)
    groups = [
        ceil_div(factor.extent, extent)
        for factor, extent in zip(job.factors, tile.extents, strict=True)
    ]
    streams = []
    for side, count in enumerate((tile.down, tile.across)):
        words = stream_words(job.batches, job.factors[side].extent, job.depth, tile, side)
        streams.append(allocate((words,), dtypes.uint32, device))
        grid = (steps, groups[side] * count, job.batches)
        yield _lay_out(
            streams[side], job, tile, side, groups=grid, workgroup=4 * lanes, work=16 * words
        )
    slices = steps * tile.depth // (device.target.matrix or (0, 0, 1))[2]
    yield _multiply_streams(
        *(job, tuple(streams), slices, tile),
        groups=(groups[1], groups[0], job.batches),
        workgroup=tile.down * tile.across * lanes,
        work=work,
    )
