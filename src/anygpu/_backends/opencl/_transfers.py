"""Moves bytes between the host and the device without stalling the queue."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from anygpu._backends.opencl._loader import cl, core
from anygpu._runtime.backend import Bytes, Span

_RING_BYTES = 8 << 20
_LARGEST_STAGED = 1 << 20
_MOST_PENDING = 256
_ALIGNMENT = 256


class _Transfer(NamedTuple):
    event: Any
    staged: Bytes | None = None  # where a read arrives, if not in its result
    result: Bytes | None = None


class Transfers:
    """Small transfers go through pinned memory: with any other, a driver may wait for its queue."""

    def __init__(self, context: Any, queue: Any) -> None:
        self._queue = queue
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        self._pinned = cl.Buffer(context, flags, _RING_BYTES)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        self._ring, _ = cl.enqueue_map_buffer(queue, self._pinned, access, 0, _RING_BYTES, np.uint8)
        self._used = 0
        self._pending: deque[_Transfer] = deque()
        self._finished = 0

    @property
    def count(self) -> int:
        """How many transfers have been queued."""
        return self._finished + len(self._pending)

    def _reserve(self, size: int) -> Bytes:
        if self._used + size > _RING_BYTES:
            self.wait(self.count)
        elif len(self._pending) >= _MOST_PENDING:
            self.wait(self._finished + _MOST_PENDING // 2)
        start = self._used if self._pending else 0
        self._used = start + size + -size % _ALIGNMENT
        staged: Bytes = self._ring[start : start + size]
        return staged

    def write(self, span: Span, data: Bytes) -> None:
        if span.size > _LARGEST_STAGED:
            core._enqueue_write_buffer(self._queue, span.allocation, data, span.offset, None, True)
            return
        staged = self._reserve(span.size)
        staged[:] = data
        place = (span.allocation, staged, span.offset)
        self._pending.append(
            _Transfer(core._enqueue_write_buffer(self._queue, *place, None, False))
        )

    def read(self, span: Span) -> Bytes:
        """The result is filled by a wait for `count` transfers."""
        result = np.empty(span.size, np.uint8)
        staged = self._reserve(span.size) if span.size <= _LARGEST_STAGED else None
        place = (span.allocation, result if staged is None else staged, span.offset)
        event = core._enqueue_read_buffer(self._queue, *place, None, False)
        self._pending.append(_Transfer(event, staged, result))
        return result

    def wait(self, count: int) -> None:
        while self._finished < count:
            event, staged, result = self._pending[0]
            event.wait()
            if staged is not None and result is not None:
                result[:] = staged
            self._finished += 1
            del self._pending[0]
