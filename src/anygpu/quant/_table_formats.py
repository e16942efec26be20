"""Formats whose codes index a table: 16 levels, or a codebook of runs of 4 or 8 weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu.lang import bitcast, count_ones, f32, i32, select, u32, unpack_halves
from anygpu.quant._bits import EVERY_BYTE, looked_up, spread
from anygpu.quant._format import Block, Codes, Format, Segment

# Twice the values of a float with a sign, two bits of exponent and one of mantissa, plus 12.
_E2M1 = [12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


def _published(name: str) -> Any:
    from gguf import quants  # slow to import, and most models do without

    return getattr(quants, name)


@functools.cache
def _codebook(name: str) -> NDArray[np.uint32]:
    source = _published(name)
    source.init_grid()
    entries = source.grid
    if not name.startswith("IQ3"):
        # Eight weights fit in a word, two to a byte, so that one gather finds them all.
        runs = entries.reshape(-1, 2, 4)
        # IQ1 adds or takes an eighth, so its entries count eighths, from -9.
        levels = 8 * (runs + 1) if name.startswith("IQ1") else runs - 8
        entries = levels[:, 0] + 4 * levels[:, 1]
    words: NDArray[np.uint32] = entries.astype(np.uint8).reshape(-1).view(np.uint32)
    return words


def e4m3_size(byte: int) -> float:
    """The low seven bits as a float with four bits of exponent and three of mantissa."""
    size = byte & 0x7F
    return select(size < 8, f32(size) * 2.0**-9, bitcast((size << 20) + (120 << 23), f32))


def _decode_iq4_nl(block: Block, group: int) -> list[Segment]:
    words = looked_up(block.words("codes"), _published("IQ4_NL").kvalues)
    return [Codes(words, block.half("scale"))]


def _decode_iq4_xs(block: Block, group: int) -> list[Segment]:
    words = looked_up(block.words("codes")[4 * group : 4 * group + 4], _published("IQ4_NL").kvalues)
    factor = block.field("factors", group, 4) | block.field("high", group, 2) << 4
    return [Codes(words, block.half("scale") * f32(factor - 32))]


def _decode_mxfp4(block: Block, group: int) -> list[Segment]:
    exponent = block.byte("exponent", 0)
    scale = bitcast(select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23), f32)
    return [Codes(looked_up(block.words("codes"), _E2M1), scale, limit=24, zero=12)]


def _decode_nvfp4(block: Block, group: int) -> list[Segment]:
    words = looked_up(block.words("codes")[4 * group : 4 * group + 4], _E2M1)
    segments: list[Segment] = []
    for i in (0, 1):
        factor = block.byte("factors", 2 * group + i)
        scale = select(factor == 0x7F, 0.0, 0.5 * e4m3_size(factor))
        segments.append(Codes([words[2 * i + j] for j in (0, 1, 4, 5)], scale, limit=24, zero=12))
    return segments


def _signed(block: Block, indices: Sequence[int], negative: Sequence[int]) -> list[int]:
    """A group's codebook entries, negated where the eight words `negative` have a byte of 1."""
    sizes, common = [block.entry(index) for index in indices], 0
    if len(sizes) == 4:  # IQ2's sizes are 8, 25 and 43, and the bit that they share is not stored
        sizes, common = [both >> shift & 0x33 * EVERY_BYTE for both in sizes for shift in (0, 2)], 8
    flips = [one * (0xFF - 2 * common) + common * EVERY_BYTE for one in negative]
    # No entry is zero, so negating one never carries into the next.
    return [(size ^ flip) + one for size, flip, one in zip(sizes, flips, negative, strict=True)]


def _with_parity(sevens: Iterable[int]) -> list[int]:
    """A byte for each of seven signs, and for an eighth that makes the number of minuses even."""
    # One product puts sign i at bit 8 i, and sign 4 + i at bit 8 i + 4.
    signs = (u32(seven) & 0x7F for seven in sevens)
    copies = [seven * 0x00204081 + (count_ones(seven) << 28) for seven in signs]
    return [word >> shift & EVERY_BYTE for word in copies for shift in (0, 4)]


def _odd(block: Block, factor: int, unit: float) -> float:
    return block.half("scale") * f32(2 * i32(factor) + 1) * unit


def _iq2_halves(block: Block, group: int, words: list[int]) -> list[Segment]:
    scales = [_odd(block, block.field("factors", 2 * group + i, 4), 1 / 8) for i in (0, 1)]
    return [Codes(words[4 * i : 4 * i + 4], scales[i]) for i in (0, 1)]


def _decode_iq2_xxs(block: Block, group: int) -> list[Segment]:
    indices = [block.byte("codes", 8 * group + i) for i in range(4)]
    rest = block.words("codes")[2 * group + 1]
    words = _signed(block, indices, _with_parity(rest >> 7 * i for i in range(4)))
    return [Codes(words, _odd(block, rest >> 28, 1 / 8))]


def _decode_iq2_xs(block: Block, group: int) -> list[Segment]:
    codes = [block.field("codes", 4 * group + i, 16) for i in range(4)]
    words = _signed(block, [c & 511 for c in codes], _with_parity(c >> 9 for c in codes))
    return _iq2_halves(block, group, words)


def _indexed_and_signed(block: Block, group: int, count: int) -> list[int]:
    """The group's `count` indices share a byte for their high bits."""
    own = range(count * group, count * (group + 1))
    indices = [block.byte("codes", i) | block.field("high", i, 8 // count) << 8 for i in own]
    return _signed(block, indices, [spread(block.words("signs")[group], 4 * i) for i in range(8)])


def _decode_iq2_s(block: Block, group: int) -> list[Segment]:
    return _iq2_halves(block, group, _indexed_and_signed(block, group, 4))


def _decode_iq3_xxs(block: Block, group: int) -> list[Segment]:
    indices = [block.byte("codes", 8 * group + i) for i in range(8)]
    rest = block.words("signs")[group]
    words = _signed(block, indices, _with_parity(rest >> 7 * i for i in range(4)))
    return [Codes(words, _odd(block, rest >> 28, 1 / 4))]


def _decode_iq3_s(block: Block, group: int) -> list[Segment]:
    scale = _odd(block, block.field("factors", group, 4), 1.0)
    return [Codes(_indexed_and_signed(block, group, 8), scale)]


def _iq1_run(block: Block, run: int, high: int, lowered: bool) -> list[int]:
    shift = select(lowered, u32(0), u32(2 * EVERY_BYTE))
    both = block.entry(block.byte("codes", run) | (high & 7) << 8)
    return [word & 0x18 * EVERY_BYTE | shift for word in (both, both >> 2)]


def _decode_iq1_s(block: Block, group: int) -> list[Segment]:
    high = block.field("high", group, 16)
    runs = (_iq1_run(block, 4 * group + i, high >> 3 * i, high >= 0x8000) for i in range(4))
    words = [word for run in runs for word in run]
    return [Codes(words, _odd(block, high >> 12 & 7, 1 / 8), limit=18, zero=9)]


def _decode_iq1_m(block: Block, group: int) -> list[Segment]:
    # The block's scale is scattered over the top nibbles of four 16-bit fields.
    scale = unpack_halves(u32(sum(block.field("factors", 4 * i + 3, 4) << 4 * i for i in range(4))))
    segments: list[Segment] = []
    for half in (2 * group, 2 * group + 1):
        highs = {run: block.field("high", run, 4) for run in (2 * half, 2 * half + 1)}
        words = [w for run, high in highs.items() for w in _iq1_run(block, run, high, high >= 8)]
        factor = block.field("factors", half // 4, 16) >> 3 * (half % 4) & 7
        segments.append(Codes(words, scale[0] * f32(2 * factor + 1) * (1 / 8), limit=18, zero=9))
    return segments


_Decode = Callable[[Block, int], list[Segment]]


def _levelled(name: str, block: int, decode: _Decode, **fields: int) -> Format:
    return Format(name, block, fields, decode, planes=True)


def _coded(name: str, decode: _Decode, **fields: int) -> Format:
    return Format(name, 256, fields, decode, codebook=functools.partial(_codebook, name))


FORMATS = (
    _coded("IQ1_S", _decode_iq1_s, scale=2, codes=32, high=16),
    _coded("IQ1_M", _decode_iq1_m, codes=32, high=16, factors=8),
    _coded("IQ2_XXS", _decode_iq2_xxs, scale=2, codes=64),
    _coded("IQ2_XS", _decode_iq2_xs, scale=2, codes=64, factors=8),
    _coded("IQ2_S", _decode_iq2_s, scale=2, codes=32, signs=32, high=8, factors=8),
    _coded("IQ3_XXS", _decode_iq3_xxs, scale=2, codes=64, signs=32),
    _coded("IQ3_S", _decode_iq3_s, scale=2, codes=64, high=8, signs=32, factors=4),
    _levelled("IQ4_NL", 32, _decode_iq4_nl, scale=2, codes=16),
    _levelled("IQ4_XS", 256, _decode_iq4_xs, scale=2, high=2, factors=4, codes=128),
    _levelled("MXFP4", 32, _decode_mxfp4, exponent=1, codes=16),
    _levelled("NVFP4", 64, _decode_nvfp4, factors=4, codes=32),
)
