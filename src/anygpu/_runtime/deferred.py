"""Errors that kernels report, such as a bad index, and which a later read raises.

Kernels write to one error word, whose address recordings hold. Each thread's launches report to a
`Pending` of its own, so the word is saved and restored when another thread needs it. A read raises
for the reader's own launches, and for those of other threads that fed the array it reads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from anygpu._runtime.backend import Bytes, Driver, Span
from anygpu._runtime.storage import Storage
from anygpu.lang._faults import error_of

if TYPE_CHECKING:
    from anygpu._runtime.devices import Device

_WORD_BYTES = 16
_CLEAR = np.zeros(_WORD_BYTES, np.uint8)


class Pending:
    """One thread's launches that may have reported an error, until a read has settled that."""

    __slots__ = ("launches", "saved", "settled")

    def __init__(self) -> None:
        self.launches = 0
        self.saved: Storage | None = None  # its word, while another thread has the device's
        self.settled = False


def _unsettled(found: set[Pending], old: tuple[Pending, ...]) -> tuple[Pending, ...]:
    return tuple(pending for pending in found.union(old) if not pending.settled)


class _OfThread(threading.local):
    pending: Pending | None = None


class DeferredErrors:
    """The caller of each method but `spread` and `is_quiet` holds the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._thread = _OfThread()
        self._storage = Storage(device, _WORD_BYTES)
        self._holder: Pending | None = None  # whose the word is
        self._is_clear = False

    @property
    def word(self) -> Span:
        if self._storage._span is None:
            with self._device._locked:
                self._storage.place(self._device._pool)  # it outlives any other allocator
        allocation, offset, _ = self._storage.span
        return Span(allocation, offset, _WORD_BYTES)

    def expect(self, driver: Driver) -> None:
        """Precedes each launch that may report."""
        pending = self._thread.pending
        if pending is None or pending.settled:
            pending = self._thread.pending = Pending()
        if self._holder is not pending:
            self._hand_over(driver, pending)
        self._is_clear = False
        pending.launches += 1

    def _hand_over(self, driver: Driver, pending: Pending) -> None:
        word, holder = self.word, self._holder
        if holder is not None and not holder.settled:
            saved = Storage(self._device, _WORD_BYTES)
            driver.copy(saved.place(self._device._pool)._replace(size=_WORD_BYTES), word)
            holder.saved = saved
        self._holder = None
        if pending.saved is not None:
            self._is_clear = False
            driver.copy(word, pending.saved.span._replace(size=_WORD_BYTES))
        elif not self._is_clear:
            driver.upload(word, _CLEAR)
        self._holder = pending

    def spread(self, read: Iterable[Storage], written: Iterable[Storage], reports: bool) -> None:
        """Follows a launch: what it wrote is in doubt if it `reports`, or if what it read is."""
        found: set[Pending] = set()
        for storage in read:
            found.update(storage.doubts)
        if reports and (own := self._thread.pending) is not None:
            found.add(own)
        if len(found) == 1 and not (only := (*found,))[0].settled:  # as in every training step
            for storage in written:
                old = storage.doubts
                is_alone = not old or old == only or (len(old) == 1 and old[0].settled)
                storage.doubts = only if is_alone else _unsettled(found, old)
        elif found:
            merged: dict[tuple[Pending, ...], tuple[Pending, ...]] = {}  # most have the same
            for storage in written:
                if (old := storage.doubts) not in merged:
                    merged[old] = _unsettled(found, old)
                storage.doubts = merged[old]

    def is_quiet(self, storage: Storage) -> bool:
        """Whether a read of `storage` by this thread has no error to look for."""
        own = self._thread.pending
        return (own is None or own.settled) and not storage.doubts

    def watch(self, storage: Storage) -> tuple[list[Span], Callable[[list[Bytes]], None] | None]:
        """The words to read along with `storage`, and what raises their errors once they arrive."""
        if self.is_quiet(storage):
            return [], None
        own = self._thread.pending
        watched = [
            (pending, pending.launches)
            for pending in {own, *storage.doubts}
            if pending and not pending.settled and (pending is self._holder or pending.saved)
        ]
        found = [
            p.saved.span if p.saved and p is not self._holder else self.word for p, _ in watched
        ]
        spans = [Span(allocation, offset, 4) for allocation, offset, _ in found]

        def check(words: list[Bytes]) -> None:
            error = None
            for (pending, launches), word in zip(watched, words, strict=True):
                if code := int.from_bytes(word.tobytes(), "little"):
                    error = error_of(code, self._device.name)
                    pending.settled |= pending is own  # else its own thread has yet to hear
                elif pending.launches == launches and not pending.settled:
                    pending.settled = True
                    self._is_clear |= pending is self._holder
            if error is not None:
                raise error

        return spans, check
