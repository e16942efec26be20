"""A bitonic network for short rows, and the passes of a radix sort for long ones."""

from __future__ import annotations

from typing import Any

from anygpu._compiler.fused_io import Reader, Writer
from anygpu._ops.ordering import BINS, Order
from anygpu._ops.rows import load_run, prefix_sum
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    atomic_add,
    barrier,
    group_id,
    helper,
    i32,
    local_id,
    select,
    shared,
    struct,
    u32,
    unroll,
    workgroup_size,
)

COUNTER_WORDS = 8  # for each invocation: sixteen counts of sixteen bits


@struct
class Sorting:
    """Rows of keys, and where they go. Each carries its label, or else its position."""

    order: Const[Order]
    keys: Reader
    labels: Reader | None
    sorted_keys: Writer | None
    sorted_labels: Writer | None
    rows: i32
    length: i32

    def label(self, row: int, column: int) -> int:
        return column if self.labels is None else i32(self.labels.load(row, column)[0])


@Kernel
def sort_in_workgroup(job: Sorting, bits: i32, tile: Const[int]) -> None:
    """A workgroup takes `tile` slots: rows padded to 2**bits. Ties fall to the position."""
    order, threads, mask = job.order, workgroup_size(), (1 << bits) - 1
    keys, positions = shared(order.kind, tile), shared(i32, tile)
    top = group_id() * (tile >> bits)
    for start in range(0, tile, threads):
        slot = start + local_id()
        row, column = top + (slot >> bits), slot & mask
        inside = row < job.rows and column < job.length
        keys[slot] = job.keys.load(row, column)[0] if inside else order.last
        positions[slot] = column
    barrier()
    for level in range(bits):
        for step in range(level, -1, -1):
            # Mirroring in a level's first step lets every comparison face the same way.
            partner = select(step == level, (2 << step) - 1, 1 << step)
            for start in range(0, tile // 2, threads):
                pair = start + local_id()
                low = pair + (pair >> step << step)
                high = low ^ partner
                a, b, from_a, from_b = keys[low], keys[high], positions[low], positions[high]
                first, second = order.compared(a), order.compared(b)
                if (first > second) | (first == second) & (from_a > from_b):
                    keys[low], keys[high], positions[low], positions[high] = b, a, from_b, from_a
            barrier()
    for start in range(0, tile, threads):
        slot = start + local_id()
        row, column = top + (slot >> bits), slot & mask
        if row < job.rows and column < job.length:
            if job.sorted_keys is not None:
                job.sorted_keys.store(row, column, Vector([keys[slot]]))
            if job.sorted_labels is not None:
                job.sorted_labels.store(row, column, Vector([job.label(row, positions[slot])]))


@Kernel
def count_digits(
    counts: Buffer[i32],  # (rows, BINS, parts)
    order: Const[Order],
    keys: Reader,
    length: i32,
    parts: i32,
    span: i32,
    shift: i32,
    width: Const[int],
) -> None:
    part, row, threads = group_id(0), group_id(1), workgroup_size()
    bins = shared(i32, BINS)
    for start in range(0, BINS, threads):
        bins[start + local_id()] = 0
    barrier()
    end = part * span + min(span, length - part * span)
    for start in range(part * span, end, threads * width):
        column = start + local_id() * width
        run = load_run(keys, row, column, width, end, order.last)
        for i in unroll(width):
            if column + i < end:
                atomic_add(bins, order.digit(run[i], shift), 1)
    barrier()
    for start in range(0, BINS, threads):
        counts[(row * BINS + start + local_id()) * parts + part] = bins[start + local_id()]


def padded(slot: Any) -> Any:
    """A gap after every 32 slots keeps invocations that each read a run off one another's banks."""
    return slot + (slot >> 5)


@helper
def _stable_places(counters: Buffer[int], nibbles: list[int]) -> list[int]:
    """Where this invocation's run of items belongs once the tile is in order of its nibbles."""
    own, threads = local_id(), workgroup_size()
    for word in unroll(COUNTER_WORDS):
        counters[word * threads + own] = 0
    slots = [(nibble & 7) * threads + own for nibble in nibbles]
    halves = [u32((nibble & 8) * 2) for nibble in nibbles]
    ranks = [u32(0)] * len(nibbles)
    for i in unroll(len(nibbles)):
        ranks[i] = counters[slots[i]]
        counters[slots[i]] = ranks[i] + (u32(1) << halves[i])
    barrier()
    counts = counters.load(own * COUNTER_WORDS, COUNTER_WORDS)
    before, total = prefix_sum(sum(counts), u32, threads)
    starts = [before + (total << 16)]  # the high halves count nibbles that follow all low ones
    for word in unroll(COUNTER_WORDS - 1):
        starts = [*starts, starts[word] + counts[word]]
    counters.store(own * COUNTER_WORDS, starts)
    barrier()
    return [
        i32((counters[slot] + rank) >> half & 0xFFFF)
        for slot, rank, half in zip(slots, ranks, halves, strict=True)
    ]


@Kernel
def scatter_by_digit(
    job: Sorting,
    ends: Buffer[i32],  # the running sum of `count_digits`, along each row
    parts: i32,
    span: i32,
    shift: i32,
    each: Const[int],
) -> None:
    """Sorts each tile by one digit in shared memory, so that it leaves in runs."""
    order, own, threads = job.order, local_id(), workgroup_size()
    part, row, tile = group_id(0), group_id(1), each * threads
    keys, counters = shared(order.kind, padded(tile)), shared(u32, COUNTER_WORDS * threads)
    labels = shared(i32, 1 if job.sorted_labels is None else padded(tile))
    cursors = shared(i32, BINS)
    for start in range(0, BINS, threads):
        entry = (start + own) * parts + part
        cursors[start + own] = ends[row * BINS * parts + entry - 1] if entry > 0 else 0
    end = part * span + min(span, job.length - part * span)
    slots = [turn * threads + own for turn in range(each)]
    for first in range(part * span, end, tile):
        for slot in slots:
            column = min(first + slot, end - 1)
            key = job.keys.load(row, column)[0]
            keys[padded(slot)] = select(first + slot < end, key, order.last)
            if job.sorted_labels is not None:
                labels[padded(slot)] = job.label(row, column)
        barrier()
        for low in range(0, 8, 4):
            run = [padded(own * each + i) for i in range(each)]
            held = [keys[slot] for slot in run]
            carried = [] if job.sorted_labels is None else [labels[slot] for slot in run]
            places = _stable_places(counters, [order.digit(k, shift) >> low & 15 for k in held])
            for place, key in zip(places, held, strict=True):
                keys[padded(place)] = key
            for place, label in zip(places, carried, strict=False):
                labels[padded(place)] = label
            barrier()
        held = [keys[padded(slot)] for slot in slots]
        digits = [order.digit(key, shift) for key in held]
        previous = [order.digit(keys[padded(max(slot - 1, 0))], shift) for slot in slots]
        # Where a digit's run begins, its cursor is made relative to the tile; and afterwards the
        # cursor of the run that ends there moves on.
        for slot, digit, other in zip(slots, digits, previous, strict=True):
            if digit != other:
                cursors[digit] -= slot
        barrier()
        for slot, digit, key in zip(slots, digits, held, strict=True):
            if first + slot < end:
                column = cursors[digit] + slot
                if job.sorted_keys is not None:
                    job.sorted_keys.store(row, column, Vector([key]))
                if job.sorted_labels is not None:
                    job.sorted_labels.store(row, column, Vector([labels[padded(slot)]]))
        barrier()
        for slot, digit, other in zip(slots, digits, previous, strict=True):
            if digit != other:
                cursors[other] += slot
        if own == threads - 1:
            cursors[digits[each - 1]] += tile
