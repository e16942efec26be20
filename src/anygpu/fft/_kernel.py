"""One pass: transforms that fit in a workgroup's memory.

With a length factored as `size * later * earlier`, a pass reads each signal as shaped (size, later,
earlier) and writes it as (later, size, earlier). As in Stockham's method, the last pass leaves the
natural order. Within a pass the butterflies work in place, and the last stage undoes their order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anygpu._core.complexes import Complex
from anygpu._runtime.launcher import Kernel
from anygpu.fft._butterflies import butterfly, twiddled, unfolded
from anygpu.fft._plan import Tile
from anygpu.fft._signals import Line, Real, Sink, Source
from anygpu.lang import (
    Const,
    barrier,
    global_id,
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
from anygpu.lang._floats import lesser, like


@struct
class Pass:
    transforms: i32
    later: i32
    earlier: i32
    inner: i32
    quarter: Real | None  # π / (2 * size * later); None in the last pass, which turns nothing

    def place(self, transform: int) -> tuple[Line, int, int]:
        """Its signal, and its indices among `later` and `earlier`. Those past the end repeat."""
        rest, inner = divmod(u32(lesser(transform, self.transforms - 1)), u32(self.inner))
        rest, early = divmod(rest, u32(self.earlier))
        outer, late = (rest, 0) if self.quarter is None else divmod(rest, u32(self.later))
        return Line(i32(outer), i32(inner)), i32(late), i32(early)


class _Memory:
    """A workgroup's transforms between stages."""

    def __init__(self, tile: Tile, part: Any) -> None:
        self.tile = tile
        self.data = shared(part, 2 * tile.transforms * tile.pitch)

    def _planes(self, which: int, slot: int) -> list[int]:
        return [(2 * slot + part) * self.tile.transforms + which for part in range(2)]

    def load(self, which: int, slot: int) -> Complex:
        if self.tile.in_lanes:
            return Complex(*(self.data[index] for index in self._planes(which, slot)))
        return Complex(*self.data.load(2 * (which * self.tile.pitch + slot), 2))

    def store(self, which: int, slot: int, value: Complex) -> None:
        if self.tile.in_lanes:
            for index, part in zip(self._planes(which, slot), value, strict=True):
                self.data[index] = part
        else:
            self.data.store(2 * (which * self.tile.pitch + slot), value)


def _slot(index: int, digits: list[tuple[int, int]]) -> Any:
    """Of an index with these radices and pitches, the least significant first."""
    total = 0
    for radix, pitch in digits[:-1]:
        index, digit = divmod(index, radix)
        total += digit * pitch
    return total + index * digits[-1][1] if digits else 0


@helper
def _share_out(tile: Tile, count: int, across: bool, work: Callable[[int, int], None]) -> None:
    """`count` butterflies of each transform. `across` puts neighbours on different transforms."""
    own, total = local_id(), count * tile.transforms

    def take(item: int) -> None:
        if item < total:
            high, low = divmod(u32(item), tile.transforms if across else count)
            work(i32(low if across else high), i32(high if across else low))

    if tile.in_lanes:
        for index in range(count):
            work(own, index)
    elif total <= 2 * workgroup_size():
        for start in unroll(0, total, workgroup_size()):
            take(start + own)
    else:
        for start in range(0, total, workgroup_size()):
            take(start + own)


@helper
def _stage(sink: Sink, source: Source, job: Pass, tile: Tile, memory: Any, stage: int) -> None:
    digits = list(zip(tile.radices, tile.pitches, strict=True))
    (radix, pitch), span = digits[stage], math.prod(tile.radices[stage + 1 :])
    first, count = group_id() * tile.transforms, tile.size // radix

    def work(which: int, index: int) -> None:
        line, late, early = job.place(first + which)
        slot = _slot(index, digits[stage + 1 :][::-1] + digits[:stage])
        if stage == 0:
            step = job.later * job.earlier
            start = index * step + late * job.earlier + early
            values = source.load_run(line, start, count * step, radix)
        else:
            values = [memory.load(which, slot + i * pitch) for i in range(radix)]
        values = butterfly(values)
        if span > 1:
            quarter = sink.part(math.pi / (2 * span * radix))
            values = twiddled(values, None, index % span, span * radix, quarter)
        if span > 1 or tile.unfolds:
            for k, value in enumerate(values):
                memory.store(which, slot + k * pitch, value)
            return
        if job.quarter is not None:
            order = tile.size * job.later
            values = twiddled(values, late * index, late * count, order, job.quarter.value)
        if first + which < job.transforms:
            start = (late * tile.size + index) * job.earlier + early
            for k, value in enumerate(values):
                sink.store(line, start + k * count * job.earlier, value)

    across = tile.stores_across if span == 1 else tile.loads_across and stage == 0
    _share_out(tile, count, across, work)


@helper
def _unfolding_stage(sink: Sink, job: Pass, tile: Tile, memory: Any) -> None:
    digits = list(zip(tile.radices[:-1], tile.pitches, strict=False))
    radix, first = tile.radices[-1], group_id() * tile.transforms
    count = tile.size // radix

    def work(which: int, index: int) -> None:
        slot, opposite = _slot(index, digits), _slot(select(index == 0, 0, count - index), digits)
        places = [select(index == 0, -k % radix, radix - 1 - k) for k in range(radix)]
        own = [memory.load(which, slot + k) for k in range(radix)]
        mirrored = [memory.load(which, opposite + place) for place in places]
        quarter = sink.part(math.pi / (4 * tile.size))
        line = job.place(first + which)[0]
        if first + which < job.transforms:
            for k, value in enumerate(unfolded(own, mirrored, index, count, tile.size, quarter)):
                sink.store(line, index + k * count, value)
            if index == 0:
                sink.store(line, tile.size, _highest(own[0]))

    _share_out(tile, count, tile.stores_across, work)


def _highest(lowest: Complex) -> Complex:
    """Twice a real signal's highest frequency, from the lowest of its pairs."""
    return Complex(2.0 * (lowest.real - lowest.imag), like(lowest.real, 0.0))


@Kernel
def fourier_pass(sink: Sink, source: Source, job: Pass, tile: Const[Tile]) -> None:
    memory = _Memory(tile, sink.part) if len(tile.radices) > 1 or tile.unfolds else None
    for stage in unroll(len(tile.radices)):
        if stage > 0:
            barrier()
        _stage(sink, source, job, tile, memory, stage)
    if tile.unfolds:
        barrier()
        _unfolding_stage(sink, job, tile, memory)


@Kernel
def unfolding_pass(sink: Sink, source: Source, rows: i32, half: i32, quarter: Real) -> None:
    """For signals too long to unfold in a workgroup. An invocation takes `k` and `half - k`."""
    k, line = global_id(0), Line(global_id(1), 0)
    if (2 * k <= half) & (line.outer < rows):
        own, mirror = source.load(line, k), source.load(line, select(k == 0, 0, half - k))
        (low,) = unfolded([own], [mirror], k, 0, half, quarter.value)
        sink.store(line, k, low)
        if 2 * k < half:
            sink.store(line, half - k, ((own + mirror.conjugate()) * 2.0 - low).conjugate())
