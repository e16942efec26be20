"""Flash attention for many tokens without matrix units, as two register-tiled products.

Invocations stand in rows of `ACROSS`. Each row of them has a few query rows; within it an
invocation has some of a tile's keys for the scores, and some of the channels for the output.
Queries and weights pass through shared memory. Keys and values come straight from the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygpu._integers import ceil_div
from anygpu._ops.gemm.matmul_tiles import PADDING
from anygpu._ops.sizing import shared_budget
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    barrier,
    exp2,
    f32,
    fma,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    select,
    shared,
    workgroup_max,
    workgroup_sum,
)
from anygpu.nn._attention.batch import (
    HIDDEN,
    LOWEST,
    NO_SEQUENCE,
    Batch,
    KeyLoop,
    Reach,
    Source,
    Tile,
    larger,
)
from anygpu.nn._attention.matrix import heads_together
from anygpu.nn._attention.results import Results

THREADS, ACROSS = 128, 16
_DOWN = THREADS // ACROSS
_SPARE_BYTES = 512  # of shared memory, for reductions within subgroups
_BOOKKEEPING = 32  # registers
# An invocation's rows and keys, best first. More rows repay the loads of keys and values better.
_BLOCKS = ((4, 4), (4, 2), (2, 2), (1, 2))

Sums = list[list[Vector[float]]]  # by row, then by run of channels


class Tiling(NamedTuple):
    own_rows: int
    own_keys: int
    heads: int
    key_size: int
    value_size: int
    threads: int = THREADS

    @property
    def rows(self) -> int:
        return self.own_rows * _DOWN

    @property
    def keys(self) -> int:
        return self.own_keys * ACROSS

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    @property
    def width(self) -> int:
        """Of a run of channels."""
        return 8 if self.value_size % (8 * ACROSS) == 0 else 4

    @property
    def registers(self) -> int:
        channels = ceil_div(self.value_size, self.width * ACROSS) * self.width
        return self.own_rows * (channels + self.own_keys + 6) + 8 * self.own_keys + _BOOKKEEPING

    @property
    def shared_bytes(self) -> int:
        """Queries, what each row sees, and weights."""
        return 4 * (self.rows * (self.key_size + PADDING + 4) + self.keys * (self.rows + PADDING))


def tilings(device: Device, sharing: int, key_size: int, value_size: int) -> Iterator[Tiling]:
    """Those that fit, best first."""
    if device.capabilities.simd_registers:
        return
    for rows, keys in _BLOCKS:
        tiling = Tiling(rows, keys, heads_together(sharing), key_size, value_size)
        scratch = 0 if device.target.subgroup_size >= ACROSS else 4 * (2 * rows + 3) * THREADS
        if (
            tiling.shared_bytes <= shared_budget(device, THREADS)
            and tiling.shared_bytes + scratch + _SPARE_BYTES <= device.target.shared_bytes
            and tiling.registers <= device.capabilities.profile.registers
        ):
            yield tiling


class _Work(NamedTuple):
    """What stays the same throughout a workgroup's loop over keys."""

    source: Source
    batch: Batch
    tiling: Tiling
    first_token: int
    first_head: int
    kv_head: int

    def place(self, row: int) -> tuple[int, int]:
        """A row's token and head. Rows left over have a token that the batch lacks."""
        token, head = divmod(row, self.tiling.heads)
        token = select(token < self.tiling.tokens, self.first_token + token, self.batch.tokens)
        return token, self.first_head + head

    @property
    def own_rows(self) -> list[int]:
        return [
            local_id() // ACROSS * self.tiling.own_rows + i for i in range(self.tiling.own_rows)
        ]

    @property
    def own_keys(self) -> list[int]:
        return [first + local_id() % ACROSS for first in range(0, self.tiling.keys, ACROSS)]

    @property
    def own_channels(self) -> list[int]:
        """Where each run starts. The last may be outside."""
        size, width = self.tiling.value_size, self.tiling.width
        return [first + local_id() % ACROSS * width for first in range(0, size, ACROSS * width)]


@helper
def _stage_rows(work: _Work, queries: Buffer[f32], reaches: Buffer[i32]) -> None:
    size, batch = work.tiling.key_size, work.batch
    for item in range(local_id(), work.tiling.rows * size // 4, THREADS):
        row, channel = item // (size // 4), item % (size // 4) * 4
        query = batch.query(*work.place(row), channel, 4)
        queries.store(row * (size + PADDING) + channel, query * batch.scale)
    if local_id() < work.tiling.rows:
        reaches.store(4 * local_id(), [*batch.reach(work.place(local_id())[0], work.first_head), 0])
    barrier()


def _add_channels(
    totals: list[float], query: Vector[float], keys: list[Vector[float]]
) -> list[float]:
    for i, value in enumerate(query):
        totals = [fma(value, key[i], total) for key, total in zip(keys, totals, strict=True)]
    return totals


@helper
def _products(work: _Work, queries: Buffer[f32], tile: Tile) -> list[list[float]]:
    size, slots = work.tiling.key_size, [work.batch.slot(tile, key) for key in work.own_keys]
    starts = [row * (size + PADDING) for row in work.own_rows]
    totals = [[0.0] * len(slots)] * len(starts)
    for channel in range(0, size, 8):
        keys = [work.source.key(tile.page, work.kv_head, slot, channel) for slot in slots]
        totals = [
            _add_channels(own, queries.load(start + channel, 8), keys)
            for start, own in zip(starts, totals, strict=True)
        ]
    return totals


def _scores(
    work: _Work, products: list[float], row: int, reaches: Buffer[i32], tile: Tile
) -> Vector[float]:
    seen, sequence = Reach(*list(reaches.load(4 * row, 4))[:3]), tile.key_loop.reach.sequence
    return Vector(
        select(
            seen.holds(sequence, tile.first + key),
            work.batch.adjusted(Vector([product]), *work.place(row), tile, key)[0],
            HIDDEN,
        )
        for product, key in zip(products, work.own_keys, strict=True)
    )


@helper
def _add_values(work: _Work, sums: Sums, weights: Buffer[f32], tile: Tile) -> Sums:
    tiling, source = work.tiling, work.source
    size, width = tiling.value_size, tiling.width
    channels = [
        c if size % (ACROSS * width) == 0 else min(c, size - width) for c in work.own_channels
    ]
    for first in range(0, tiling.keys, tiling.own_keys):
        keys = [first + i for i in range(tiling.own_keys)]
        slots = [work.batch.value_slot(tile, key) for key in keys]
        values = [
            [source.value(tile.page, work.kv_head, s, c, width) for c in channels] for s in slots
        ]
        for key, runs in zip(keys, values):  # noqa: B905
            own = weights.load(key * (tiling.rows + PADDING) + work.own_rows[0], tiling.own_rows)
            sums = [
                [fma(weight, run, total) for run, total in zip(runs, row, strict=True)]
                for weight, row in zip(own, sums, strict=True)
            ]
    return sums


@Kernel
def tiled_flash(
    results: Results, source: Source, batch: Batch, sharing: Const[int], tiling: Const[Tiling]
) -> None:
    """The grid is (1, tiles of heads, tiles of tokens)."""
    first_head, stride = group_id(1) * tiling.heads, tiling.rows + PADDING
    first_token = (group_count(2) - 1 - group_id(2)) * tiling.tokens  # the longest loops first
    work = _Work(source, batch, tiling, first_token, first_head, first_head // sharing)
    queries = shared(f32, tiling.rows * (tiling.key_size + PADDING))
    weights, reaches = shared(f32, tiling.keys * stride), shared(i32, 4 * tiling.rows)
    _stage_rows(work, queries, reaches)

    def one_reach() -> Reach:
        return Reach(*list(reaches.load(4 * (local_id() % tiling.rows), 4))[:3])

    maxima, totals = Vector([LOWEST] * tiling.own_rows), Vector([0.0] * tiling.own_rows)
    sums = [[Vector([0.0] * tiling.width)] * len(work.own_channels)] * tiling.own_rows
    reach = batch.next_reach(one_reach(), -1, first_token)
    while True:  # llvmpipe runs a dead turn of a loop that tests first, and loads from anywhere
        key_loop = KeyLoop(first_token, first_head, tiling.keys, reach)
        begin, stop = batch.steps(key_loop)
        for step in range(begin, stop):
            tile = batch.tile(key_loop, step)
            products = zip(_products(work, queries, tile), work.own_rows, strict=True)
            scores = [_scores(work, own, row, reaches, tile) for own, row in products]
            higher = larger(maxima, workgroup_max(Vector(max(row) for row in scores), ACROSS))
            shrink = exp2(maxima - higher)
            own_weights = [exp2(row - top) for row, top in zip(scores, higher, strict=True)]
            maxima, totals = higher, totals * shrink + Vector(sum(row) for row in own_weights)
            sums = [[run * by for run in row] for row, by in zip(sums, shrink, strict=True)]
            barrier()
            for j, key in enumerate(work.own_keys):
                weights.store(key * stride + work.own_rows[0], [row[j] for row in own_weights])
            barrier()
            sums = _add_values(work, sums, weights, tile)
        if not batch.mixes_sequences:
            break
        reach = batch.next_reach(one_reach(), reach.sequence, first_token)
        if reach.sequence == NO_SEQUENCE:
            break

    totals = workgroup_sum(totals, ACROSS)
    for i, row in enumerate(work.own_rows):
        token, head = work.place(row)
        for channel, run in zip(work.own_channels, sums[i]):  # noqa: B905
            if batch.has(token) and channel < tiling.value_size:
                results.store(batch.row(token), head, channel, run, maxima[i], totals[i])
