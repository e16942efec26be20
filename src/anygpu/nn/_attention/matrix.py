"""Flash attention on the matrix units, for many tokens and a float16 cache.

Each subgroup owns one tile of query rows. The language does not say which invocation holds which
element of a tile, so scores pass through shared memory for their softmax.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from anygpu._array.hooks import Strided, Writer
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Const,
    Vector,
    barrier,
    bitcast,
    clamp,
    exp2,
    f32,
    fma,
    group_count,
    group_id,
    local_id,
    matrix_fill,
    matrix_load,
    matrix_multiply_add,
    matrix_store,
    pack_halves,
    select,
    shared,
    target,
    u32,
    unroll,
    workgroup_max,
    workgroup_sum,
)
from anygpu.lang._packed import matrix_range
from anygpu.nn._attention.cache import NO_SEQUENCE, Batch, Pages, sees
from anygpu.nn._attention.flash import LOWEST

_PADDING = 4  # words after each shared row, which spread the rows over the memory banks
_SUBGROUPS = 4


class Tiling(NamedTuple):
    threads: int
    rows: int
    keys: int
    heads: int

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    def shared_words(self, size: int) -> int:
        tiles = max(2 * self.keys, self.rows) * (size // 2 + _PADDING)
        return tiles + self.rows * (self.keys + self.keys // 2 + 2 * _PADDING + 1)


def choose_tiling(device: Device, sharing: int, size: int) -> Tiling | None:
    """None where this kernel does not fit the device or the heads."""
    target = device.target
    if target.matrix is None:
        return None
    m, n, k = target.matrix
    threads, rows = _SUBGROUPS * target.subgroup_size, _SUBGROUPS * m
    heads = max(count for count in range(1, 9) if sharing % count == 0)
    if (
        target.subgroup_size % m
        or threads > target.max_workgroup
        or threads < 32
        or size % max(n, k)
    ):
        return None
    fitting = (
        tiling
        for tiling in (Tiling(threads, rows, keys, heads) for keys in (4 * n, 2 * n))
        if 4 * tiling.shared_words(size) + 512 <= target.shared_bytes and tiling.keys * size <= 8192
    )
    return next(fitting, None)


def _packed(values: Any) -> list[int]:
    return [pack_halves(values[i], values[i + 1]) for i in range(0, len(values), 2)]


@Kernel
def matrix_flash(
    out: Writer,
    q: Strided,
    pages: Pages,
    batch: Batch,
    scale: f32,
    sharing: Const[int],
    tiling: Const[Tiling],
) -> None:
    m, n, k = target().matrix or (0, 0, 0)
    threads, rows, keys, heads = tiling
    size, sharers = pages.head_size, threads // rows
    stride, score_stride, weight_stride = (
        size // 2 + _PADDING,
        keys + _PADDING,
        keys // 2 + _PADDING,
    )
    tiles = shared(u32, max(2 * keys, rows) * stride)  # queries at first, then keys and values
    scores, weights = shared(u32, rows * score_stride), shared(u32, rows * weight_stride)
    factors = shared(u32, rows)
    first_head = group_id(0) * heads
    first_token = (group_count(1) - 1 - group_id(1)) * tiling.tokens  # the longest walks first
    kv_head, top = first_head // sharing, local_id() // target().subgroup_size * m
    row, own_keys = local_id() // sharers, keys // sharers
    own_first = local_id() % sharers * own_keys
    token = select(row // heads < tiling.tokens, first_token + row // heads, batch.tokens)
    own = batch.reach(token)

    for item in range(local_id(), rows * size // 8, threads):
        line, channel = item // (size // 8), item % (size // 8) * 8
        place = [min(first_token + line // heads, batch.tokens - 1), first_head + line % heads]
        tiles.store(line * stride + channel // 2, _packed(Vector(q.load([*place, channel], 8))))
    barrier()
    queries = [matrix_load("left", tiles, top * stride + c // 2, stride) for c in range(0, size, k)]

    # Each item is 16 bytes of a key and 16 of a value; both lie in memory in this order.
    items = [min(i + local_id(), keys * size // 8 - 1) for i in range(0, keys * size // 8, threads)]
    key_words, value_words = pages.keys.view(u32), pages.values.view(u32)

    def fetch(reach: Any, first: int) -> list[list[Vector[int]]]:
        page, first_slot = batch.page(pages, reach.sequence, first), first % pages.page_size
        start = pages.value_index(page, kv_head, 0, 0) // 2
        near = [start + (i // keys * pages.page_size + first_slot + i % keys) * 4 for i in items]
        # A slot that nobody sees may hold NaN, which a weight of zero would not cancel.
        slots = [clamp(first + i // (size // 8), reach.start, reach.end - 1) - first for i in items]
        far = [
            start + (first_slot + slot) * (size // 2) + i % (size // 8) * 4
            for i, slot in zip(items, slots)  # noqa: B905
        ]
        return [[key_words.load(at, 4) for at in near], [value_words.load(at, 4) for at in far]]

    highest, total = LOWEST, 0.0
    sums = [matrix_fill(0.0)] * (size // n)
    reach = batch.next_reach(own, -1)
    while True:
        begin = reach.start // keys * keys
        held = fetch(reach, begin)
        for first in range(begin, reach.end, keys):
            barrier()
            for i, key, value in zip(items, *held):  # noqa: B905
                if keys * size // 8 % threads == 0 or i % threads == local_id():
                    tiles.store(i % keys * stride + i // keys * 4, key)
                    tiles.store((keys + i // (size // 8)) * stride + i % (size // 8) * 4, value)
            barrier()
            held = fetch(reach, min(first + keys, (reach.end - 1) // keys * keys))
            for column in matrix_range()(0, keys, n):
                product = matrix_fill(0.0)
                for c, query in enumerate(queries):
                    right = matrix_load("right", tiles, column * stride + c * k // 2, stride, True)
                    product = matrix_multiply_add(query, right, product)
                matrix_store(product, scores, top * score_stride + column, score_stride)
            barrier()
            raw = bitcast(scores.load(row * score_stride + own_first, own_keys), f32) * scale
            start = first + own_first
            if not (sees(own, reach.sequence, start) & (start + own_keys <= own.end)):
                seen = [sees(own, reach.sequence, start + i) for i in range(own_keys)]
                raw = select(Vector(seen), raw, 2 * LOWEST)
            higher = max(highest, workgroup_max(max(raw), sharers))  # type: ignore[call-overload]
            factor, own_weights = exp2(highest - higher), exp2(raw - higher)
            highest, total = higher, fma(total, factor, sum(own_weights))  # type: ignore[call-overload]
            weights.store(row * weight_stride + own_first // 2, _packed(own_weights))
            if own_first == 0:
                factors[row] = bitcast(factor, u32)
            barrier()
            by_row = matrix_load("accumulator", factors, top, 0, column_major=True)
            sums = [tile * by_row for tile in sums]
            for key in matrix_range()(0, keys, k):
                left = matrix_load("left", weights, top * weight_stride + key // 2, weight_stride)
                for c in unroll(len(sums)):
                    right = matrix_load("right", tiles, (keys + key) * stride + c * n // 2, stride)
                    sums[c] = matrix_multiply_add(left, right, sums[c])
        reach = batch.next_reach(own, reach.sequence)
        if reach.sequence == NO_SEQUENCE:
            break

    inverse = 1.0 / workgroup_sum(total, sharers)
    for start in unroll(0, size, keys):
        barrier()
        for column in unroll(0, min(keys, size - start), n):
            matrix_store(
                sums[(start + column) // n], scores, top * score_stride + column, score_stride
            )
        barrier()
        for column in range(own_first, min(own_first + own_keys, size - start), 4):
            if token < batch.tokens:
                values = bitcast(scores.load(row * score_stride + column, 4), f32) * inverse
                out.store(token, (first_head + row % heads) * size + start + column, values)  # type: ignore[arg-type]
