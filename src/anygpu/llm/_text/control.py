"""Control tokens, and finding them in text."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class ControlToken(NamedTuple):
    text: str
    id: int
    strips_left: bool = False  # it swallows the white space before it
    strips_right: bool = False


class ControlTokens:
    def __init__(self, tokens: Iterable[ControlToken]) -> None:
        self.by_text = {token.text: token for token in tokens if token.text}
        self.ids = frozenset(token.id for token in self.by_text.values())
        # Some vocabularies have thousands, and one pattern of them all is slow to compile.
        self._lengths = sorted(set(map(len, self.by_text)), reverse=True)
        openings = {re.escape(text[:2]) for text in self.by_text}
        self._opening = re.compile("|".join(openings) or "(?!)")

    def find(self, text: str) -> Iterator[tuple[int, ControlToken]]:
        """Each one's position, from left to right, preferring the longest."""
        position = 0
        while match := self._opening.search(text, position):
            start = match.start()
            position = start + 1
            for length in self._lengths:
                if token := self.by_text.get(text[start : start + length]):
                    yield start, token
                    position = start + len(token.text)
                    break
