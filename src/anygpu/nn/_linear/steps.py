"""Loads a chunk of packed weights a few groups at a time."""

from __future__ import annotations

from collections.abc import Callable

from anygpu.lang import select
from anygpu.quant._format import GROUP, Format, Segment
from anygpu.quant._tiles import Tiles


class Steps:
    """The loads of each step through a chunk.

    Every step makes equally many, and only their addresses differ: behind a branch, a load would
    be waited for at once.
    """

    def __init__(self, tiles: Tiles, depth: int) -> None:
        self.count = tiles.format.chunk // depth
        each = depth // GROUP
        self.groups = [range(step * each, (step + 1) * each) for step in range(self.count)]
        needed = [sorted({*map(tiles.run_of, tiles.format.words_of(g))}) for g in self.groups]
        self._loads: list[tuple[int, list[int]]] = []  # a length, and a first word for each step
        for length in sorted({length for runs in needed for _, length in runs}):
            firsts = [[first for first, size in runs if size == length] for runs in needed]
            spare = max(firsts, key=len)
            padded = [own + spare[len(own) :] for own in firsts]
            self._loads += [(length, list(column)) for column in zip(*padded, strict=True)]

    def load(self, tiles: Tiles, tile: int, lane: int, chunk: int, within: int) -> list[int]:
        words: list[int] = []
        for length, firsts in self._loads:
            words.extend(tiles.load(tile, lane, chunk, _pick(firsts, within), length))
        return words

    def reader(self, words: list[int], within: int) -> Callable[[int], int]:
        """Finds a chunk's word among those that `load` gave for one step."""
        order = [firsts[within] + i for length, firsts in self._loads for i in range(length)]
        return dict(zip(order, words, strict=True)).__getitem__

    def decoded(self, format: Format, words: list[int], within: int) -> list[list[Segment]]:
        """The groups in what `load` gave for one step."""
        return [format.group(self.reader(words, within), group) for group in self.groups[within]]


def _pick(choices: list[int], index: int) -> int:
    """`choices[index]` for a run-time index."""
    slope = choices[-1] - choices[0] if len(choices) < 3 else choices[1] - choices[0]
    value = choices[0] + index * slope
    for i, choice in enumerate(choices):
        if choice != choices[0] + i * slope:
            value = select(index == i, choice, value)
    return value
