"""Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how elements share its blocks.

A block's counter is (place, round, draw, draw >> 32). In round 0, neighbouring elements divide a
block among them. Every later round belongs to one element, for as many attempts as it needs.
Seeded results depend on this layout, so it must not change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from anygpu.lang import mul_high, select, u32

WORDS = 4
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

Unit: TypeAlias = Sequence[Any]  # the bits of one number: a word for f32, two for f64


def philox(counter: Sequence[Any], key: Sequence[Any]) -> list[Any]:
    a, b, c, d = (u32(word) for word in counter)
    for turn in range(10):
        left, right = (k + u32(turn * s % 2**32) for k, s in zip(key, _KEY_STEPS, strict=True))
        a, b, c, d = (
            mul_high(c, _MULTIPLIERS[1]) ^ b ^ left,
            c * _MULTIPLIERS[1],
            mul_high(a, _MULTIPLIERS[0]) ^ d ^ right,
            a * _MULTIPLIERS[0],
        )
    return [a, b, c, d]


def pick(values: Sequence[Any], slot: Any) -> Any:
    """`values[slot]`, for a slot that may be known only at run time."""
    chosen = values[0]
    for place, value in enumerate(values[1:], 1):
        chosen = select(slot == place, value, chosen)
    return chosen


class Stream(NamedTuple):
    """All the blocks of one draw."""

    key: Sequence[Any]
    draw: Sequence[Any]

    def block(self, place: Any, round: Any) -> list[Any]:
        return philox([place, round, *self.draw], self.key)


class Bits(NamedTuple):
    """The random bits of one element, in units of `words` words."""

    stream: Stream
    index: Any
    words: int
    shared: Sequence[Any]  # its block of round 0
    slot: Any  # which of that block's units is its own

    def _units(self, words: Sequence[Any]) -> list[Unit]:
        return [words[i : i + self.words] for i in range(0, len(words), self.words)]

    def _shared_unit(self, slot: Any) -> Unit:
        return [pick(column, slot) for column in zip(*self._units(self.shared), strict=True)]

    def own(self) -> Unit:
        return self._shared_unit(self.slot)

    def pair(self) -> tuple[Unit, Unit]:
        """Its own unit and its neighbour's, the even element's first."""
        return self._shared_unit(self.slot & 2), self._shared_unit(self.slot | 1)

    def fresh(self, attempt: Any) -> list[Unit]:
        """Four units that no other element or attempt gets."""
        rounds = [1 + attempt * self.words + i for i in range(self.words)]
        return self._units([word for r in rounds for word in self.stream.block(self.index, r)])
