"""Decides where one launch must wait for those before it."""

from collections.abc import Iterable

Access = tuple[int, int, int, bool]  # the memory's id, start, end, and whether it is written

_MOST_REMEMBERED = 64


class Hazards:
    """The memory touched since the last barrier."""

    def __init__(self) -> None:
        self.seen: list[Access] | None = None  # None if that is not known

    def needs_barrier(self, accesses: Iterable[Access]) -> bool:
        new = list(accesses)
        if self.seen is None or len(self.seen) > _MOST_REMEMBERED or _conflict(self.seen, new):
            self.seen = new
            return True
        self.seen += new
        return False


def _conflict(seen: list[Access], new: list[Access]) -> bool:
    for memory, start, end, writes in new:
        for other, other_start, other_end, other_writes in seen:
            overlaps = memory == other and start < other_end and other_start < end
            if overlaps and (writes or other_writes):
                return True
    return False
