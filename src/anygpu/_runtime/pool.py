"""Carves arrays out of a few large allocations, which drivers are slow to make and limit."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from anygpu._runtime.backend import Capabilities, Driver, ImageDriver, Span

ALIGNMENT = 256
_SMALLEST_CHUNK = 4 << 20
_LARGEST_CHUNK = 256 << 20
_LARGEST_SPARE = 16 << 10
_MOST_SPARES = 8  # of each size
_MOST_IDLE_IMAGE_BYTES = 256 << 20


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


class Allocator(Protocol):
    def allocate(self, size: int) -> Span: ...

    def release(self, span: Span) -> None: ...


@dataclass
class _Chunk:
    number: int
    allocation: Any
    size: int
    gap_ends: dict[int, int] = field(default_factory=dict)  # by start
    gap_starts: dict[int, int] = field(default_factory=dict)  # by end


class _Images:
    """Images of one extent. Each is an allocation of its own, so only its like can reuse it."""

    def __init__(self, pool: Pool, extent: tuple[int, int]) -> None:
        self._pool = pool
        self._extent = extent
        self.idle: deque[Span] = deque()

    def allocate(self, size: int) -> Span:
        return self.idle.pop() if self.idle else self._pool.new_image(self._extent, size)

    def release(self, span: Span) -> None:
        self.idle.append(span)


class Pool:
    """Best fit. Memory is reused at once, since commands take effect in order."""

    def __init__(self, name: str, driver: Driver, capabilities: Capabilities) -> None:
        self.name = name
        self.driver = driver
        self.limit = capabilities.memory_bytes
        self.largest = capabilities.max_allocation // ALIGNMENT * ALIGNMENT
        self.reserved = 0
        self._released: deque[Span] = deque()
        # Small blocks that wait, unmerged, for another array of their size.
        self._spares: dict[int, list[Span]] = {
            size: [] for size in range(ALIGNMENT, _LARGEST_SPARE + 1, ALIGNMENT)
        }
        self._used = 0
        self._images: dict[tuple[int, int], _Images] = {}
        self._numbers = itertools.count()
        self._chunks: dict[int, _Chunk] = {}  # by the allocation's id
        self._gaps: list[tuple[int, int, int, _Chunk]] = []  # size, chunk number, start; sorted

    @property
    def used(self) -> int:
        self._collect_all()
        return self._used

    def allocate(self, size: int) -> Span:
        size = size + -size % ALIGNMENT or ALIGNMENT
        if spares := self._spares.get(size):
            return spares.pop()
        self._collect()
        if not self._gaps or self._gaps[-1][0] < size:
            self._collect_all()
        position = bisect.bisect_left(self._gaps, (size,))
        if position == len(self._gaps):
            self._grow(size)
            position = bisect.bisect_left(self._gaps, (size,))
        room, _, start, chunk = self._gaps[position]
        self._remove_gap(chunk, start)
        if room > size:
            self._add_gap(chunk, start + size, start + room)
        self._used += size
        return Span(chunk.allocation, start, size)

    def release(self, span: Span) -> None:
        """Only makes a note, since finalizers call this from any thread at any moment."""
        spares = self._spares.get(span[2])
        if spares is not None and len(spares) < _MOST_SPARES:
            spares.append(span)
        else:
            self._released.append(span)

    def images(self, extent: tuple[int, int]) -> Allocator:
        return self._images.setdefault(extent, _Images(self, extent))

    def new_image(self, extent: tuple[int, int], size: int) -> Span:
        idle = sum(span.size for images in self._images.values() for span in images.idle.copy())
        for trims in (idle > _MOST_IDLE_IMAGE_BYTES, True):
            if trims:
                self.trim()
            if self.reserved + size <= self.limit:
                with contextlib.suppress(MemoryError):
                    image = cast(ImageDriver, self.driver).allocate_image(*extent)
                    self.reserved += size
                    return Span(image, 0, size)
        raise MemoryError(
            f"{self.name} is out of memory: an image needs {size_text(size)}, "
            f"with {size_text(self.reserved)} of {size_text(self.limit)} reserved"
        )

    def trim(self) -> None:
        """Give wholly unused allocations back to the driver."""
        self._collect_all()
        idle = [chunk for chunk in self._chunks.values() if chunk.gap_ends.get(0) == chunk.size]
        images = [each.idle.pop() for each in self._images.values() for _ in range(len(each.idle))]
        if idle or images:
            self.driver.synchronize()
        for image, _, size in images:
            self.reserved -= size
            self.driver.free(image)
        for chunk in idle:
            self._remove_gap(chunk, 0)
            del self._chunks[id(chunk.allocation)]
            self.reserved -= chunk.size
            self.driver.free(chunk.allocation)

    def check_size(self, size: int) -> None:
        if size > self.largest:
            raise MemoryError(
                f"{self.name} cannot hold one array of {size_text(size)}; "
                f"its limit is {size_text(self.largest)}"
            )

    def _grow(self, size: int) -> None:
        self.check_size(size)
        self.trim()
        roomy = min(max(self.reserved // 16, _SMALLEST_CHUNK), _LARGEST_CHUNK, self.largest)
        roomy -= roomy % size  # equal sizes tend to follow one another
        for attempt in (max(size, roomy), size):
            if self.reserved + attempt > self.limit:
                continue
            try:
                allocation = self.driver.allocate(attempt)
            except MemoryError:
                self.driver.synchronize()
                continue
            chunk = _Chunk(next(self._numbers), allocation, attempt)
            self._chunks[id(allocation)] = chunk
            self.reserved += attempt
            self._add_gap(chunk, 0, attempt)
            return
        raise MemoryError(
            f"{self.name} is out of memory: {size_text(size)} more is needed, "
            f"with {size_text(self._used)} of {size_text(self.limit)} in use"
        )

    def _collect_all(self) -> None:
        for spares in self._spares.values():
            while spares:
                self._released.append(spares.pop())
        self._collect()

    def _collect(self) -> None:
        while self._released:
            allocation, start, size = self._released.popleft()
            chunk, end = self._chunks[id(allocation)], start + size
            self._used -= size
            if start in chunk.gap_starts:
                start = chunk.gap_starts[start]
                self._remove_gap(chunk, start)
            if end in chunk.gap_ends:
                end = self._remove_gap(chunk, end)
            self._add_gap(chunk, start, end)

    def _add_gap(self, chunk: _Chunk, start: int, end: int) -> None:
        chunk.gap_ends[start], chunk.gap_starts[end] = end, start
        bisect.insort(self._gaps, (end - start, chunk.number, start, chunk))

    def _remove_gap(self, chunk: _Chunk, start: int) -> int:
        end = chunk.gap_ends.pop(start)
        del chunk.gap_starts[end]
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, chunk.number, start))]
        return end
