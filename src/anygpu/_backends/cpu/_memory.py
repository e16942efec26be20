"""Host memory for kernels: aligned, and committed only as it is touched."""

import contextlib
import mmap
import sys

import numpy as np

from anygpu._runtime.backend import Bytes

_CACHE_LINE = 64
_OWN_MAPPING_FROM = 1 << 16  # smaller blocks would waste pages, and the kernel's count of mappings
_HUGE_PAGE = 1 << 21


class Allocation:
    """`array` is the memory itself, which lives as long as any view of it does."""

    __slots__ = ("address", "array")

    def __init__(self, size: int) -> None:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
        if size < _OWN_MAPPING_FROM:
            whole = np.empty(size + alignment, np.uint8)
        else:
            whole = _map(size, alignment)
        start = whole.__array_interface__["data"][0]
        skipped = -start % alignment
        self.address: int = start + skipped
        self.array: Bytes = whole[skipped : skipped + size]

    @classmethod
    def around(cls, memory: Bytes) -> "Allocation":
        allocation = cls.__new__(cls)
        allocation.address, allocation.array = memory.__array_interface__["data"][0], memory
        return allocation

    def release(self) -> None:
        self.array = np.empty(0, np.uint8)


def _map(size: int, slack: int) -> Bytes:
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size + slack)
        else:  # private, so that a forked child gets a copy
            mapping = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {size:,} bytes of memory: {error}") from None
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
