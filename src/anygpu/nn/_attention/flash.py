"""Flash attention without matrix units, for any number of tokens.

A workgroup holds a few query rows (tokens times the heads that share keys) and walks over tiles of
keys. For the scores an invocation owns a key; for the output it owns some channels.
"""

from __future__ import annotations

from typing import NamedTuple

from anygpu._array.hooks import Strided, Writer
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    barrier,
    clamp,
    exp2,
    f32,
    fma,
    group_count,
    group_id,
    helper,
    local_id,
    select,
    shared,
    unroll,
    workgroup_max,
    workgroup_size,
    workgroup_sum,
)
from anygpu.nn._attention.cache import NO_SEQUENCE, Batch, Pages, sees

LOWEST = -1e30  # a finite start for maxima, so that differences of them are never NaN
STATE = 4  # floats before the channels of a part's result: its maximum and its sum
MOST_PARTS = 64


class Tiling(NamedTuple):
    threads: int
    keys: int
    heads: int
    tokens: int
    width: int  # neighbouring channels of the output that one invocation owns


def choose_tiling(device: Device, tokens: int, sharing: int, head_size: int) -> Tiling:
    registers = device.capabilities.simd_registers
    if registers:
        most = 12 if registers > 8 else 4
    else:
        most = min(16, device.target.shared_bytes // 3 // (4 * max(head_size, 160)))
    heads = max(n for n in range(1, max(1, min(most, 8)) + 1) if sharing % n == 0)
    together = max(1, most // heads) if tokens > 8 else 1
    if registers:
        lanes = device.target.subgroup_size or 16
        return Tiling(lanes, lanes, heads, together, 1)
    return Tiling(128, 32, heads, together, 4)


def channel_lanes(threads: int, head_size: int, width: int) -> int:
    """How many invocations lie side by side along a head."""
    return min(threads, 1 << (head_size // width - 1).bit_length())


@helper
def _scores(
    queries: Buffer[f32], pages: Pages, page: int, head: int, slot: int, rows: int, parts: int
) -> list[float]:
    """This invocation's share of the channels, for one key and every row."""
    size, part = pages.head_size, local_id() // (workgroup_size() // parts)
    totals = [0.0] * rows
    if parts == 1:
        for channel in range(0, size, 8):
            totals = _add_channels(
                totals, queries, channel, size, pages.key(page, head, slot, channel, 8)
            )
        return totals
    channels = [(first + part) * 8 for first in range(0, size // 8, parts)]
    runs = [pages.key(page, head, slot, min(channel, size - 8), 8) for channel in channels]
    for channel, run in zip(channels, runs):  # noqa: B905
        inside = size // 8 % parts == 0 or channel < size
        totals = _add_channels(
            totals, queries, min(channel, size - 8), size, select(inside, run, 0.0)
        )  # type: ignore[arg-type]
    return totals


def _add_channels(
    totals: list[float], queries: Buffer[f32], channel: int, size: int, key: Vector[float]
) -> list[float]:
    totals = list(totals)
    for first in (0, 4):
        for row in range(len(totals)):
            for i, query in enumerate(queries.load(row * size + channel + first, 4)):
                totals[row] = fma(query, key[first + i], totals[row])
    return totals


def _add_values(
    sums: list[Vector[float]],
    weights: Buffer[f32],
    keys: int,
    first: int,
    values: list[Vector[float]],
) -> list[Vector[float]]:
    sums = list(sums)
    for row in range(len(sums)):
        for weight, value in zip(
            weights.load(row * keys + first, len(values)), values, strict=True
        ):
            sums[row] = fma(weight, value, sums[row])
    return sums


@Kernel
def flash(
    out: Writer | None,
    parts_out: Buffer[f32] | None,
    q: Strided,
    pages: Pages,
    batch: Batch,
    scale: f32,
    sharing: Const[int],
    tiling: Const[Tiling],
) -> None:
    """The grid is (parts of the keys, tiles of heads, tiles of tokens)."""
    threads, keys, heads, together, width = tiling
    size, rows, parts = pages.head_size, heads * together, threads // keys
    first_head = group_id(1) * heads
    first_token = (group_count(2) - 1 - group_id(2)) * together  # the longest walks start first
    kv_head, key_lane, part = first_head // sharing, local_id() % keys, local_id() // keys
    lanes = channel_lanes(threads, size, width)
    slices, own_slice = threads // lanes, local_id() // lanes
    own_keys = keys // slices
    channels = [c + local_id() % lanes * width for c in range(0, size, lanes * width)]
    bounded = [c if size % (lanes * width) == 0 else min(c, size - width) for c in channels]
    own_rows = [row + part for row in range(0, rows, parts)]  # whose softmax this invocation keeps
    queries, weights = shared(f32, rows * size), shared(f32, rows * keys)
    factors, maxima_out = shared(f32, rows), shared(f32, rows)
    at_once = min(rows, max(1, rows * threads // (slices * size)) if together > 1 else 4)
    scratch = shared(f32, max(rows * threads, at_once * slices * size))

    if together == 1:
        reaches = [batch.reach(first_token)] * len(own_rows)
    else:
        reaches = [batch.reach(first_token + min(row, rows - 1) // heads) for row in own_rows]
    for row in range(own_slice, rows, slices):
        place = [min(first_token + row // heads, batch.tokens - 1), first_head + row % heads]
        for channel in channels:
            if channel < size:
                queries.store(
                    row * size + channel, Vector(q.load([*place, channel], width)) * scale
                )
    barrier()

    maxima, totals = [LOWEST] * len(own_rows), [0.0] * len(own_rows)
    sums = [[Vector([0.0] * width)] * rows for _ in channels]
    reach = reaches[0]
    if together > 1:
        own = batch.reach(first_token + local_id() % together)
        reach = batch.next_reach(own, -1)
    while True:
        begin, stop = reach.start // keys, (reach.end + keys - 1) // keys
        if parts_out is not None:
            share = (stop - begin + group_count(0) - 1) // group_count(0)
            begin += group_id(0) * share
            stop = min(stop, begin + share)
        for tile in range(begin, stop):
            first = tile * keys
            page, first_slot = batch.page(pages, reach.sequence, first), first % pages.page_size

            def value(key: int, channel: int) -> Vector[float]:
                # A slot that nobody sees may hold NaN, which a weight of zero would not cancel.
                slot = first_slot + clamp(first + key, reach.start, reach.end - 1) - first  # noqa: B023
                return pages.values.load(pages.value_index(page, kv_head, slot, channel), width)  # noqa: B023

            early = own_keys * len(channels) * width <= 32 and parts > 1
            if early:
                values = [
                    [value(own_slice * own_keys + k, c) for k in range(own_keys)] for c in bounded
                ]
            scores = _scores(queries, pages, page, kv_head, first_slot + key_lane, rows, parts)
            if parts > 1:
                for row, score in enumerate(scores):
                    scratch[row * threads + local_id()] = score
                barrier()
                starts = [min(row, rows - 1) * threads + key_lane for row in own_rows]
                scores = [sum(scratch[at + p * keys] for p in range(parts)) for at in starts]
            else:
                barrier()
            seen = [sees(own_reach, reach.sequence, first + key_lane) for own_reach in reaches]
            masked = Vector(select(ok, s, LOWEST) for ok, s in zip(seen, scores))  # noqa: B905
            for i, highest in enumerate(max(Vector(maxima), workgroup_max(masked, keys))):  # type: ignore[type-var,call-overload]
                factor, weight = (
                    exp2(maxima[i] - highest),
                    select(seen[i], exp2(masked[i] - highest), 0.0),
                )
                maxima[i], totals[i] = highest, fma(totals[i], factor, weight)
                if own_rows[i] < rows:
                    weights[own_rows[i] * keys + key_lane] = weight
                    if key_lane == 0:
                        factors[own_rows[i]] = factor
            barrier()
            for c, channel in enumerate(bounded):
                part_sums = [total * factors[row] for row, total in enumerate(sums[c])]
                if early:
                    part_sums = _add_values(
                        part_sums, weights, keys, own_slice * own_keys, values[c]
                    )
                else:
                    step = min(4, own_keys)
                    for k in range(0, own_keys, step):
                        key = own_slice * own_keys + k
                        near = [value(key + i, channel) for i in range(step)]
                        part_sums = _add_values(part_sums, weights, keys, key, near)
                sums[c] = part_sums
        if together == 1:
            break
        reach = batch.next_reach(own, reach.sequence)
        if reach.sequence == NO_SEQUENCE:
            break

    whole_totals = workgroup_sum(Vector(totals), keys)
    barrier()
    for i, row in enumerate(own_rows):
        if row < rows and key_lane == 0:
            factors[row], maxima_out[row] = whole_totals[i], maxima[i]
    for first_row in unroll(0, rows, at_once):
        count = min(at_once, rows - first_row)
        for row in unroll(count):
            for c, channel in enumerate(bounded):
                if size % (lanes * width) == 0 or channels[c] < size:
                    scratch.store(
                        (row * slices + own_slice) * size + channel, sums[c][first_row + row]
                    )
        barrier()
        for line in range(own_slice, count, slices):
            row = first_row + line
            token, head = first_token + row // heads, first_head + row % heads
            for channel in channels:
                if token < batch.tokens and channel < size:
                    spread = [(line * slices + s) * size + channel for s in range(slices)]
                    total = sum(scratch.load(at, width) for at in spread)
                    if parts_out is None:
                        assert out is not None
                        out.store(token, head * size + channel, total * (1.0 / factors[row]))  # type: ignore[arg-type]
                    else:
                        result = (token * pages.heads * sharing + head) * group_count(0) + group_id(
                            0
                        )
                        parts_out.store(result * (size + STATE) + STATE + channel, total)  # type: ignore[arg-type]
                        if channel == 0:
                            parts_out.store(
                                result * (size + STATE), (maxima_out[row], factors[row])
                            )
        barrier()


@Kernel
def join_parts(
    out: Writer, results: Buffer[f32], parts: Const[int], size: Const[int], width: Const[int]
) -> None:
    """One workgroup for each head and token adds up what `flash` found in parts of the keys."""
    head, token, threads = group_id(0), group_id(1), workgroup_size()
    lanes = channel_lanes(threads, size, width)
    slices = min(parts, threads // lanes)
    own_slice = local_id() // lanes
    first = (token * group_count(0) + head) * parts + own_slice % slices
    starts = [(first + part) * (size + STATE) for part in range(0, parts, slices)]
    channels = [c + local_id() % lanes * width for c in range(0, size, lanes * width)]
    bounded = [c if size % (lanes * width) == 0 else min(c, size - width) for c in channels]
    states = [results.load(start, 2) for start in starts]
    values = [
        [results.load(start + STATE + channel, width) for start in starts] for channel in bounded
    ]
    highest = max(state[0] for state in states)
    if slices > 1:
        highest = workgroup_max(highest)
    factors = [exp2(state[0] - highest) for state in states]
    total = sum(factor * state[1] for factor, state in zip(factors, states))  # noqa: B905
    sums = [sum(value * factor for factor, value in zip(factors, row)) for row in values]  # noqa: B905
    if slices > 1:
        scratch, totals = shared(f32, slices * size), shared(f32, slices)
        if own_slice < slices:
            if local_id() % lanes == 0:
                totals[own_slice] = total
            if channels[0] < size:
                scratch.store(own_slice * size + channels[0], sums[0])  # type: ignore[arg-type]
        barrier()
        total = sum(totals[s] for s in range(slices))
        sums = [sum(scratch.load(s * size + bounded[0], width) for s in range(slices))]
    for channel, whole in zip(channels, sums):  # noqa: B905
        if own_slice == 0 and channel < size:
            out.store(token, head * size + channel, whole * (1.0 / total))  # type: ignore[arg-type]
