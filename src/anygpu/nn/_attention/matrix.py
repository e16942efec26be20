"""Flash attention on the matrix units, for many tokens, with keys and values as float16.

Each subgroup owns one tile of query rows. Scores pass through shared memory for their softmax, so
this works however a driver spreads a tile over the lanes. Where it can run, `held` is faster.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from anygpu._ops.sizing import shared_budget
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Matrix,
    Vector,
    barrier,
    bitcast,
    exp2,
    f32,
    fma,
    group_count,
    group_id,
    helper,
    local_id,
    matrix_fill,
    matrix_load,
    matrix_multiply_add,
    matrix_store,
    select,
    shared,
    target,
    u32,
    unroll,
    workgroup_max,
    workgroup_sum,
)
from anygpu.lang._packed import as_float16, is_emulated, matrix_range
from anygpu.nn._attention.batch import HIDDEN, LOWEST, NO_SEQUENCE, Batch, KeyLoop, Source, Tile
from anygpu.nn._attention.results import Results

_PADDING = 4  # words after each shared row, which spread the rows over the memory banks
_BOOKKEEPING = 32  # registers
SUBGROUPS = 4
MOST_EMULATED_KEYS = 1024  # more could pass the 65535 turns after which llvmpipe ends all loops


class Tiling(NamedTuple):
    threads: int
    rows: int
    keys: int
    heads: int
    key_size: int
    value_size: int
    # Queries stay in shared memory rather than in registers, so that their loop can stay rolled.
    rolled: bool

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    @property
    def key_stride(self) -> int:
        return self.key_size // 2 + _PADDING

    @property
    def value_stride(self) -> int:
        return self.value_size // 2 + _PADDING

    @property
    def score_stride(self) -> int:
        return self.keys + _PADDING

    @property
    def weight_stride(self) -> int:
        return self.keys // 2 + _PADDING

    @property
    def first_value(self) -> int:
        return self.keys * self.key_stride

    @property
    def first_query(self) -> int:
        return self.first_value + self.keys * self.value_stride if self.rolled else 0

    @property
    def operand_words(self) -> int:
        """Keys, values, and queries, which the others overwrite unless `rolled`."""
        queries_end = self.first_query + self.rows * self.key_stride
        return max(self.first_value + self.keys * self.value_stride, queries_end)

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.operand_words + self.rows * (self.score_stride + self.weight_stride + 1))


def heads_together(sharing: int) -> int:
    return max(count for count in range(1, 9) if sharing % count == 0)


def tilings(
    device: Device, sharing: int, key_size: int, value_size: int, longest: int
) -> Iterator[Tiling]:
    """Those that fit the device and the heads, best first."""
    target = device.target
    if target.matrix is None:
        return
    (m, n, k), lanes, emulated = target.matrix, target.subgroup_size, is_emulated(target)
    if lanes % m or key_size % k or value_size % n or (emulated and longest > MOST_EMULATED_KEYS):
        return
    for subgroups, keys, rolled in itertools.product(
        (SUBGROUPS, 2 * SUBGROUPS), (4 * n, 2 * n, n), (False, True)[emulated:]
    ):
        threads, rows = subgroups * lanes, subgroups * m
        tiling = Tiling(threads, rows, keys, heads_together(sharing), key_size, value_size, rolled)
        # Sums, queries, and the keys and values on their way.
        held = (
            rows * (value_size + (not rolled) * key_size // 2) + keys * (key_size + value_size) // 2
        )
        profile = device.capabilities.profile
        budget = profile.registers - _BOOKKEEPING
        if (
            32 <= threads <= target.max_workgroup
            and keys % k == 0
            and keys * rows // threads >= 4
            and (emulated or held // threads <= budget)
            and (emulated or 2 * rows * value_size // threads <= profile.matrix_sums)
            and tiling.shared_bytes + 512 <= shared_budget(device, threads)
        ):
            yield tiling


def _floats(words: Buffer[u32], index: int, count: int) -> Vector[float]:
    return Vector(bitcast(word, f32) for word in words.load(index, count))


def _shape() -> tuple[int, int, int]:
    return target().matrix or (0, 0, 0)


def _top() -> int:
    """This subgroup's first row."""
    return local_id() // target().subgroup_size * _shape()[0]


def _query_tile(operands: Buffer[u32], tiling: Tiling, channel: int) -> Matrix:
    start = tiling.first_query + _top() * tiling.key_stride + channel // 2
    return matrix_load("left", operands, start, tiling.key_stride)


@helper
def _stage_queries(
    operands: Buffer[u32], batch: Batch, tiling: Tiling, first_token: int, first_head: int
) -> None:
    runs = tiling.key_size // 8
    for item in range(local_id(), tiling.rows * runs, tiling.threads):
        row, channel = item // runs, item % runs * 8
        token, head = first_token + row // tiling.heads, first_head + row % tiling.heads
        start = tiling.first_query + row * tiling.key_stride + channel // 2
        operands.store(start, as_float16(batch.query(token, head, channel, 8)))
    barrier()


@helper
def _items(tiling: Tiling, size: int) -> list[int]:
    """This invocation's runs of 8 channels among a tile's keys or values, in memory order."""
    count = tiling.keys * size // 8
    items = [first + local_id() for first in range(0, count, tiling.threads)]
    return items if count % tiling.threads == 0 else [min(item, count - 1) for item in items]


def _fetch(
    source: Source, batch: Batch, tiling: Tiling, tile: Tile, head: int
) -> list[list[Vector[int]]]:
    keys, runs = tiling.keys, tiling.value_size // 8
    return [
        [
            source.key_float16(tile.page, head, batch.slot(tile, i % keys), i // keys * 8)
            for i in _items(tiling, tiling.key_size)
        ],
        [
            source.value_float16(tile.page, head, batch.value_slot(tile, i // runs), i % runs * 8)
            for i in _items(tiling, tiling.value_size)
        ],
    ]


@helper
def _stage(operands: Buffer[u32], tiling: Tiling, held: list[list[Vector[int]]]) -> None:
    keys, runs, threads = tiling.keys, tiling.value_size // 8, tiling.threads
    for i, key in zip(_items(tiling, tiling.key_size), held[0], strict=True):
        if keys * tiling.key_size // 8 % threads == 0 or i % threads == local_id():
            operands.store(i % keys * tiling.key_stride + i // keys * 4, key)
    for i, value in zip(_items(tiling, tiling.value_size), held[1], strict=True):
        if keys * runs % threads == 0 or i % threads == local_id():
            operands.store(
                tiling.first_value + i // runs * tiling.value_stride + i % runs * 4, value
            )


@helper
def _score(
    scores: Buffer[u32], operands: Buffer[u32], queries: list[Matrix], tiling: Tiling
) -> None:
    _, n, k = _shape()
    stride = tiling.key_stride
    for key in matrix_range()(0, tiling.keys, n):
        product = matrix_fill(0.0)
        for c in matrix_range()(0, tiling.key_size, k):
            left = _query_tile(operands, tiling, c) if tiling.rolled else queries[c // k]
            right = matrix_load("right", operands, key * stride + c // 2, stride, True)
            product = matrix_multiply_add(left, right, product)
        matrix_store(product, scores, _top() * tiling.score_stride + key, tiling.score_stride)


@helper
def _add_values(
    sums: list[Matrix],
    factors: Buffer[u32],
    weights: Buffer[u32],
    operands: Buffer[u32],
    tiling: Tiling,
) -> list[Matrix]:
    _, n, k = _shape()
    by_row = matrix_load("accumulator", factors, _top(), 0, column_major=True)
    totals = [tile * by_row for tile in sums]
    for key in matrix_range()(0, tiling.keys, k):
        start = _top() * tiling.weight_stride + key // 2
        left = matrix_load("left", weights, start, tiling.weight_stride)
        for c in unroll(len(totals)):
            start = tiling.first_value + key * tiling.value_stride + c * n // 2
            right = matrix_load("right", operands, start, tiling.value_stride)
            totals[c] = matrix_multiply_add(left, right, totals[c])
    return totals


@Kernel
def matrix_flash(
    results: Results, source: Source, batch: Batch, sharing: Const[int], tiling: Const[Tiling]
) -> None:
    """The grid is (1, tiles of heads, tiles of tokens)."""
    _, n, k = _shape()
    rows, keys, heads, stride = tiling.rows, tiling.keys, tiling.heads, tiling.score_stride
    operands, factors = shared(u32, tiling.operand_words), shared(u32, rows)
    scores, weights = shared(u32, rows * stride), shared(u32, rows * tiling.weight_stride)
    first_head = group_id(1) * heads
    first_token = (group_count(2) - 1 - group_id(2)) * tiling.tokens  # the longest loops first
    kv_head, sharers = first_head // sharing, tiling.threads // rows
    row, own_keys = local_id() // sharers, keys // sharers
    own_first, head = local_id() % sharers * own_keys, first_head + row % heads
    token = select(row // heads < tiling.tokens, first_token + row // heads, batch.tokens)
    own = batch.reach(token, first_head)

    _stage_queries(operands, batch, tiling, first_token, first_head)
    held_channels = range(0, 0 if tiling.rolled else tiling.key_size, k)
    queries = [_query_tile(operands, tiling, channel) for channel in held_channels]
    highest, total = LOWEST, 0.0
    sums = [matrix_fill(0.0)] * (tiling.value_size // n)
    reach = batch.next_reach(own, -1, first_token)
    while True:  # llvmpipe runs a dead turn of a loop that tests first, and loads from anywhere
        key_loop = KeyLoop(first_token, first_head, keys, reach)
        begin, stop = batch.steps(key_loop)
        held = _fetch(source, batch, tiling, batch.tile(key_loop, begin), kv_head)
        for step in range(begin, stop):
            barrier()
            _stage(operands, tiling, held)
            barrier()
            held = _fetch(
                source, batch, tiling, batch.tile(key_loop, min(step + 1, stop - 1)), kv_head
            )
            _score(scores, operands, queries, tiling)
            barrier()
            tile = batch.outline(key_loop, step)
            products = _floats(scores, row * stride + own_first, own_keys)
            raw = batch.adjusted(products * batch.scale, token, head, tile, own_first)
            start = tile.first + own_first
            if not (own.holds(reach.sequence, start) & (start + own_keys <= own.end)):
                raw = Vector(
                    select(own.holds(reach.sequence, start + i), raw[i], HIDDEN)
                    for i in range(own_keys)
                )
            higher = max(highest, workgroup_max(max(raw), sharers))
            factor, own_weights = exp2(highest - higher), exp2(raw - higher)
            highest, total = higher, fma(total, factor, sum(own_weights))
            weights.store(row * tiling.weight_stride + own_first // 2, as_float16(own_weights))
            if own_first == 0:
                factors[row] = bitcast(factor, u32)
            barrier()
            sums = _add_values(sums, factors, weights, operands, tiling)
        if not batch.mixes_sequences:
            break
        reach = batch.next_reach(own, reach.sequence, first_token)
        if reach.sequence == NO_SEQUENCE:
            break

    total = workgroup_sum(total, sharers)
    for start in unroll(0, tiling.value_size, keys):
        count = min(keys, tiling.value_size - start)
        barrier()
        for column in unroll(0, count, n):
            matrix_store(sums[(start + column) // n], scores, _top() * stride + column, stride)
        barrier()
        for column in range(own_first, min(own_first + own_keys, count), 4):
            if batch.has(token):
                whole = _floats(scores, row * stride + column, 4)
                results.store(batch.row(token), head, start + column, whole, highest, total)
