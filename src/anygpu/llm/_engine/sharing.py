"""Who may reuse whose prefix cache, and how much of it.

How much of a prompt was reused shows, in a count and in the time taken. Someone who could see it
grow by one token could read another's prompt by guessing a token at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from anygpu.llm._engine.network import PAGE_SIZE


class Scope(NamedTuple):
    """Only sequences of equal scopes share their state."""

    salt: Hashable = None
    message_ends: frozenset[int] = frozenset()  # tokens
    keeps: bool = True  # whether a finished sequence stays in the cache
    is_coarse: bool = True  # False where all its prompts come from one caller

    def boundary(self, tokens: list[int], length: int, ends: Collection[int] = ()) -> int:
        """The most of `length` matching tokens that may be reused.

        In a coarse scope that is whole pages, whole messages, or as far as one of `ends`.
        """
        if self.is_coarse:
            while length % PAGE_SIZE and not (
                length in ends or tokens[length - 1] in self.message_ends
            ):
                length -= 1
        return length


OWN_SCOPE = Scope(is_coarse=False)
