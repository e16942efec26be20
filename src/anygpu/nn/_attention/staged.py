"""Attention as separate passes over half-float images, for GPUs whose texture path is fastest.

The heads that share keys are folded into the rows of one product. Keys, values and weights are
images with a column for every four keys; scores stay in float32, and only some rows at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from anygpu._compiler.fused_io import Strided, Writer
from anygpu._core import dtypes
from anygpu._core.array import allocate
from anygpu._core.image import DeviceImage
from anygpu._integers import ceil_div
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Image,
    Vector,
    exp2,
    f32,
    fma,
    global_id,
    group_id,
    helper,
    i32,
    local_id,
    select,
    struct,
    unroll,
    workgroup_max,
    workgroup_size,
    workgroup_sum,
)
from anygpu.nn._attention.batch import HIDDEN, LOWEST, KeyLoop, Tile
from anygpu.nn._attention.dense_batch import DenseBatch, Rows, is_broken
from anygpu.nn._attention.results import inverse, sink_score

MOST_SCORES = 8 << 20  # at one time
_ROWS = 8  # of a product, that one invocation takes


@struct
class _Round:
    """Some rows of some groups. A group is one sequence's heads that share keys."""

    first_group: i32
    groups: i32
    first_row: i32
    rows: i32  # a multiple of _ROWS, which may reach past the last query
    kv_heads: i32
    sharing: i32

    def kv_place(self, group: int) -> tuple[int, int]:
        return divmod(self.first_group + group, self.kv_heads)

    @helper
    def place(self, batch: DenseBatch, group: int, row: int) -> tuple[int, int]:
        """The token and head of a row. A row past the end has a token that the batch lacks."""
        sequence, kv_head = self.kv_place(group)
        within, index = divmod(self.first_row + row, batch.count)
        token = select(within < self.sharing, sequence * batch.count + index, batch.tokens)
        return token, kv_head * self.sharing + min(within, self.sharing - 1)


@Kernel
def _pack_keys(keys: Image, rows: Rows, round: _Round, length: i32) -> None:
    """A texel is one channel of four keys. Each takes over NaN from its value: see `repack`."""
    column, channel, group = global_id(0), global_id(1), global_id(2)
    if column >= keys.width or channel >= rows.key_size or group >= round.groups:
        return
    texel: list[float] = []
    for i in unroll(4):
        place = [*round.kv_place(group), min(4 * column + i, length - 1)]
        key = rows.keys.load([*place, channel], 1)[0]
        for start in rows.value_channels(channel):
            value = rows.values.load([*place, min(start, rows.value_size - 1)], 1)[0]
            key = select(is_broken(value, in_float16=True), math.nan, key)
        texel = [*texel, key]
    keys.store(column, group * rows.key_size + channel, texel)


@Kernel
def _pack_values(values: Image, rows: Rows, round: _Round, length: i32) -> None:
    """Four texels down a column are a block of four keys by four channels."""
    channel, position, group = global_id(0) * 4, global_id(1), global_id(2)
    if position < 4 * values.width and channel < rows.value_size and group < round.groups:
        run = rows.value(*round.kv_place(group), min(position, length - 1), channel, 4)
        texel = [select(is_broken(value, in_float16=True), 0.0, value) for value in run]
        values.store(position // 4, group * rows.value_size + channel + position % 4, texel)


@Kernel
def _pack_queries(queries: Image, batch: DenseBatch, round: _Round) -> None:
    column, row, group = global_id(0), global_id(1), global_id(2)
    if column < queries.width and row < round.rows and group < round.groups:
        token, head = round.place(batch, group, row)
        queries.store(column, group * round.rows + row, batch.query(token, head, 4 * column, 4))


def _add_block(
    sums: list[Vector[float]], left: Image, column: int, top: int, block: list[Vector[float]]
) -> list[Vector[float]]:
    """Each row's texel of `left`, times a block of 4 x 4."""
    sums = list(sums)
    for row in range(len(sums)):
        for factor, texel in zip(left.load(column, top + row), block, strict=True):
            sums[row] = fma(factor, texel, sums[row])
    return sums


@Kernel
def _score(scores: Buffer[f32], queries: Image, keys: Image, round: _Round) -> None:
    column, first_row, group = global_id(0), global_id(1) * _ROWS, global_id(2)
    if column >= keys.width or first_row >= round.rows or group >= round.groups:
        return
    top, sums = group * round.rows + first_row, [Vector([0.0] * 4)] * _ROWS
    for step in range(queries.width):
        block = [keys.load(column, 4 * (group * queries.width + step) + i) for i in range(4)]
        sums = _add_block(sums, queries, step, top, block)
    for row, total in enumerate(sums):
        scores.store(4 * ((top + row) * keys.width + column), total)


@Kernel
def _weigh(
    weights: Image,
    factors: Buffer[f32],
    scores: Buffer[f32],
    sinks: Strided | None,
    batch: DenseBatch,
    round: _Round,
) -> None:
    """One workgroup for each row. Weights are divided by their sum later, lest they underflow."""
    line = group_id(1) * round.rows + group_id(0)
    token, head = round.place(batch, group_id(1), group_id(0))
    reach = batch.reach(token, head)

    def masked(column: int) -> Vector[float]:
        products = scores.load(4 * (line * weights.width + column), 4) * batch.scale
        tile = Tile(KeyLoop(token, head, 4, reach), 4 * column)
        adjusted = batch.adjusted(products, token, head, tile, 0)
        seen = [reach.holds(reach.sequence, 4 * column + i) for i in range(4)]
        return Vector(select(seen[i], adjusted[i], HIDDEN) for i in range(4))

    sink = sink_score(sinks, head)
    highest, total = max(LOWEST, sink), 0.0
    for column in range(local_id(), weights.width, workgroup_size()):
        highest = max(highest, max(masked(column)))
    highest = workgroup_max(highest)
    for column in range(local_id(), weights.width, workgroup_size()):
        texel = exp2(masked(column) - highest)
        weights.store(column, line, texel)
        total += sum(texel)
    total = workgroup_sum(total) + exp2(sink - highest)
    if local_id() == 0:
        factors[line] = inverse(total)


@Kernel
def _blend(
    out: Writer,
    weights: Image,
    values: Image,
    factors: Buffer[f32],
    batch: DenseBatch,
    round: _Round,
    size: Const[int],
) -> None:
    channel, first_row, group = global_id(0) * 4, global_id(1) * _ROWS, global_id(2)
    if channel >= size or first_row >= round.rows or group >= round.groups:
        return
    top, sums = group * round.rows + first_row, [Vector([0.0] * 4)] * _ROWS
    for column in range(weights.width):
        block = [values.load(column, group * size + channel + i) for i in range(4)]
        sums = _add_block(sums, weights, column, top, block)
    for row, total in enumerate(sums):
        token, head = round.place(batch, group, first_row + row)
        if token < batch.tokens:
            out.store(token, head * size + channel, total * factors[top + row])


def most_keys(device: Device) -> int:
    return min(4 * device.target.images, MOST_SCORES // _ROWS)


def commands(
    device: Device,
    out: Writer,
    source: Rows,
    batch: DenseBatch,
    sinks: Strided | None,
    kv_heads: int,
    sharing: int,
) -> Iterator[Command]:
    key_size, value_size, side = source.key_size, source.value_size, device.target.images
    columns, all_rows = ceil_div(batch.length, 4), -(-batch.count * sharing // _ROWS) * _ROWS
    all_groups = batch.tokens // batch.count * kv_heads
    lines = min(side, MOST_SCORES // (4 * columns))
    rows = min(all_rows, lines - lines % _ROWS)
    groups = min(all_groups, lines // rows, side // max(key_size, value_size))
    keys, values = (DeviceImage(columns, groups * n, device) for n in (key_size, value_size))
    queries, weights = (DeviceImage(n, groups * rows, device) for n in (key_size // 4, columns))
    scores = allocate((groups * rows, 4 * columns), dtypes.float32, device)
    factors = allocate((groups * rows,), dtypes.float32, device)
    for first_group in range(0, all_groups, groups):
        depth = min(groups, all_groups - first_group)
        for first_row in range(0, all_rows, rows):
            height = min(rows, all_rows - first_row)
            round = _Round(first_group, depth, first_row, height, kv_heads, sharing)
            if first_row == 0:
                grid = (columns, key_size, depth)
                yield _pack_keys(keys, source, round, batch.length, threads=grid)
                grid = (value_size // 4, 4 * columns, depth)
                yield _pack_values(values, source, round, batch.length, threads=grid)
            yield _pack_queries(queries, batch, round, threads=(key_size // 4, height, depth))
            work = 2.0 * depth * height * batch.length
            grid = (columns, height // _ROWS, depth)
            yield _score(scores, queries, keys, round, threads=grid, work=work * key_size)
            yield _weigh(
                weights, factors, scores, sinks, batch, round, groups=(height, depth), workgroup=64
            )
            yield _blend(
                *(out, weights, values, factors, batch, round, value_size),
                threads=(value_size // 4, height // _ROWS, depth),
                work=work * value_size,
            )
