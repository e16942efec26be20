"""Poisoned memory with guard regions, which shows up stray reads, stray writes and gaps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from anygpu._integers import ceil_div
from anygpu._runtime.backend import Bytes, Span
from anygpu._runtime.devices import Device
from anygpu._runtime.pool import ALIGNMENT, Pool

_GUARD = 2 * ALIGNMENT


def poison(size: int, salt: int) -> Bytes:
    """NaN in every float format. Salts differ, so that poison copied elsewhere is noticed."""
    return np.full(ceil_div(size, 2), 0x7FF8 + salt % 8, np.uint16).view(np.uint8)[:size]


class Guards:
    """Hands out poisoned memory between guards, and reuses none until they have been read."""

    def __init__(self, device: Device, pool: Pool) -> None:
        self._device = device
        self._pool = pool
        self._blocks: list[tuple[Span, int]] = []  # with the bytes asked for, in whole words
        self._held: list[Span] | None = []

    def allocate(self, size: int) -> Span:
        size += -size % 4
        block = self._pool.allocate(size + 2 * _GUARD)
        self._device._upload(block, poison(block.size, len(self._blocks)))
        self._blocks.append((block, size))
        return Span(block.allocation, block.offset + _GUARD, block.size - 2 * _GUARD)

    def release(self, span: Span) -> None:
        block = Span(span.allocation, span.offset - _GUARD, span.size + 2 * _GUARD)
        if self._held is None:
            self._pool.release(block)
        else:
            self._held.append(block)

    def breach(self) -> str | None:
        """The first write outside an allocation, if there was one."""
        spans = [
            Span(block.allocation, block.offset + start, _GUARD)
            for block, size in self._blocks
            for start in (0, _GUARD + size)
        ]
        with self._device._locked as driver:
            found = driver.download(spans)() if spans else []
        for index, data in enumerate(found):
            number, after = divmod(index, 2)
            if not np.array_equal(data, poison(_GUARD, number)):
                side = "after" if after else "before"
                return f"wrote {side} an array of {self._blocks[number][1]} bytes"
        return None

    def close(self) -> None:
        held, self._held = self._held or [], None
        for block in held:
            self._pool.release(block)


@contextmanager
def guarded(device: Device) -> Iterator[Guards]:
    """Within this, all that the device allocates is guarded: inputs, results and scratch."""
    guards = Guards(device, device._pool)
    device._allocator = guards
    try:
        yield guards
    finally:
        device._allocator = None
        guards.close()
