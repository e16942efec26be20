"""Arithmetic on all the bytes, or all the bits, of a word at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import or_
from typing import Any, TypeVar

from anygpu.lang import u32

T = TypeVar("T", bound=Any)  # a word in a kernel, or an array of them on the host

EVERY_BYTE = 0x01010101


def bits(word: int, first: int, count: int, to: int = 0) -> int:
    """`count` bits of each byte, moved from bit `first` to bit `to`."""
    moved = word >> first - to if first >= to else word << to - first
    return moved & ((1 << count) - 1 << to) * EVERY_BYTE


def nibbles(words: Sequence[int]) -> list[int]:
    """A byte for each low nibble, and then one for each high nibble."""
    return [bits(word, first, 4) for first in (0, 4) for word in words]


def spread(word: int, first: int, to: int = 0) -> int:
    """Four neighbouring bits, each moved to bit `to` of a byte of its own."""
    return (word >> first & 15) * (0x00204081 << to) & EVERY_BYTE << to


def pack_bytes(codes: Sequence[int]) -> list[int]:
    shifted = [u32(code & 0xFF) << 8 * (i % 4) for i, code in enumerate(codes)]
    return [functools.reduce(or_, shifted[i : i + 4]) for i in range(0, len(codes), 4)]


def _exchanged(a: T, b: T, step: int, mask: int) -> tuple[T, T]:
    """The bits of `b` under the mask change places with those of `a` that lie `step` higher."""
    return a ^ (a ^ b << step) & mask << step, b ^ (b ^ a >> step) & mask


def transposed(words: Sequence[T]) -> list[T]:
    """Bit j of each run of n bits in word i changes places with bit i in word j; n is 4 or 8."""
    words = list(words)
    for step, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F))[: len(words) // 4 + 1]:
        for i in (i for i in range(len(words)) if not i & step):
            words[i], words[i + step] = _exchanged(words[i], words[i + step], step, mask)
    return words


def looked_up(planes: Sequence[int], table: Sequence[int]) -> list[int]:
    """The `nibbles` of four words, each replaced by its entry in a table of 16 bytes.

    No portable instruction shuffles bytes. Instead the words come `transposed` into bit planes,
    and each bit of the entries is a small logic circuit, which runs on all 32 nibbles at once.
    """

    @functools.cache
    def circuit(truth: tuple[int, ...]) -> Any:
        """The function of the first planes that has this truth table."""
        if len(set(truth)) == 1:
            return u32(0xFFFFFFFF * truth[0])
        half = len(truth) // 2
        plane, clear = planes[half.bit_length() - 1], truth[:half]
        change = tuple(a ^ b for a, b in zip(clear, truth[half:], strict=True))
        if not any(change):
            return circuit(clear)
        flips = plane if all(change) else plane & circuit(change)
        return flips ^ circuit(clear) if any(clear) else flips

    return transposed([circuit(tuple(entry >> bit & 1 for entry in table)) for bit in range(8)])
