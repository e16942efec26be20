"""Which pages of the cache hold which sequence."""

from __future__ import annotations

import bisect
from collections.abc import Collection

import numpy as np

from anygpu.llm._engine.network import PAGE_SIZE, SPARE_SLOT

SPARE_PAGE = 0  # padding tokens write here


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Sequence:
    """The tokens whose state is in the cache. When room runs out, it may lose its last ones."""

    __slots__ = ("in_use", "page_count", "pages", "slot", "step_starts", "tokens")

    def __init__(self, most_pages: int) -> None:
        self.tokens: list[int] = []
        self.step_starts: list[int] = []
        self.pages = np.full(most_pages, SPARE_PAGE, np.int32)
        self.page_count = 0
        self.in_use = True
        self.slot = SPARE_SLOT + 1

    def extend(self, tokens: list[int]) -> None:
        self.step_starts.append(len(self.tokens))
        self.tokens += tokens


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class Pages:
    """A finished sequence keeps its pages until they are needed, so that a prompt can reuse it."""

    def __init__(self, count: int, reuses: bool = True) -> None:
        self.count, self._reuses = count, reuses
        self._free = list(range(count, SPARE_PAGE, -1))  # low ones first: they are touched already
        self._sequences: list[Sequence] = []  # oldest first

    def open(self, prompt: list[int]) -> Sequence:
        """A sequence that holds as much of `prompt` as can be reused, but never all of it."""
        self._sequences = [s for s in self._sequences if s.in_use or s.page_count]
        idle = [(_shared_length(s.tokens, prompt), s) for s in self._sequences if not s.in_use]
        # A few shared tokens are not worth the loss of a long conversation.
        idle = [(n, s) for n, s in idle if n >= PAGE_SIZE or 2 * n >= len(s.tokens)]
        if not (idle and self._reuses):
            self._sequences.append(Sequence(self.count))
            return self._sequences[-1]
        shared, sequence = max(idle, key=lambda pair: pair[0])
        if shared and shared == len(prompt):
            # Steps of other sizes round differently, and a repeated request should not differ.
            shared = sequence.step_starts[bisect.bisect_left(sequence.step_starts, shared) - 1]
        self.truncate(sequence, shared)
        self._sequences.remove(sequence)
        self._sequences.append(sequence)
        sequence.in_use = True
        return sequence

    def truncate(self, sequence: Sequence, length: int) -> None:
        del sequence.tokens[length:]
        del sequence.step_starts[bisect.bisect_left(sequence.step_starts, length) :]
        while sequence.page_count > pages_for(length):
            sequence.page_count -= 1
            self._free.append(int(sequence.pages[sequence.page_count]))

    def forget_idle(self, but_for: list[int]) -> None:
        for sequence in self._sequences:
            if not sequence.in_use and sequence.tokens != but_for:
                self.truncate(sequence, 0)

    def reserve(self, sequence: Sequence, length: int, keep: Collection[Sequence]) -> None:
        """Make room for `length` tokens, at the cost of sequences outside `keep` if need be."""
        while sequence.page_count * PAGE_SIZE < length:
            if not self._free:
                self._reclaim(keep)
            sequence.pages[sequence.page_count] = self._free.pop()
            sequence.page_count += 1

    def _reclaim(self, keep: Collection[Sequence]) -> None:
        # Counted afresh, since an interruption can drop a page between two owners.
        held = {int(page) for s in self._sequences for page in s.pages[: s.page_count]}
        self._free = [page for page in range(self.count, SPARE_PAGE, -1) if page not in held]
        if self._free:
            return
        others = [s for s in self._sequences if s.page_count and s not in keep]
        if not others:
            raise MemoryError(f"the sequences of a step exceed {self.count * PAGE_SIZE} tokens")
        victim = min(others, key=lambda sequence: sequence.in_use)
        self.truncate(victim, (victim.page_count - 1) * PAGE_SIZE)
