"""The K formats: blocks of 256, in which each 16 or 32 weights have a small scale of their own."""

from __future__ import annotations

from anygpu.lang import f32, i32
from anygpu.quant._bits import bits
from anygpu.quant._format import Block, Codes, Format, Segment
from anygpu.quant._linear_formats import two_bit_codes


def _decode_q2_k(block: Block, group: int) -> list[Segment]:
    words, scale, floor = two_bit_codes(block, group), block.half("scale"), -block.half("floor")
    factors = [block.byte("factors", 2 * group + i) for i in (0, 1)]
    return [
        Codes(words[4 * i : 4 * i + 4], scale * f32(both & 15), 3, offset=floor * f32(both >> 4))
        for i, both in enumerate(factors)
    ]


def _decode_q3_k(block: Block, group: int) -> list[Segment]:
    pairs = zip(two_bit_codes(block, group), block.words("high"), strict=True)
    words = [low | bits(high, group, 1, 2) for low, high in pairs]
    quarter, stored = group // 2, block.words("factors")
    four = bits(stored[quarter % 2], quarter // 2 * 4, 4) | bits(stored[2], 2 * quarter, 2, 4)
    factors = [f32(i32(four >> 8 * (group % 2 * 2 + i) & 0xFF) - 32) for i in (0, 1)]
    return [
        Codes(words[4 * i : 4 * i + 4], block.half("scale") * factors[i], limit=7, zero=4)
        for i in (0, 1)
    ]


def _k_codes(block: Block, group: int, words: list[int], limit: int) -> list[Segment]:
    """Q4_K and Q5_K pack a 6-bit scale and minimum for each group into 12 bytes."""
    scales, minimums, rest = block.words("factors")
    if group < 4:
        packed = [bits(scales, 0, 6), bits(minimums, 0, 6)]
    else:
        packed = [bits(rest, 4 * i, 4) | bits(w, 6, 2, 4) for i, w in enumerate((scales, minimums))]
    scale, minimum = (f32(i32(word >> 8 * (group % 4) & 0xFF)) for word in packed)
    return [Codes(words, block.half("scale") * scale, limit, offset=-block.half("floor") * minimum)]


def _k_nibbles(block: Block, group: int) -> list[int]:
    first = group // 2 * 8
    return [bits(word, group % 2 * 4, 4) for word in block.words("codes")[first : first + 8]]


def _decode_q4_k(block: Block, group: int) -> list[Segment]:
    return _k_codes(block, group, _k_nibbles(block, group), 15)


def _decode_q5_k(block: Block, group: int) -> list[Segment]:
    pairs = zip(_k_nibbles(block, group), block.words("high"), strict=True)
    return _k_codes(block, group, [low | bits(high, group, 1, 4) for low, high in pairs], 31)


def _decode_q6_k(block: Block, group: int) -> list[Segment]:
    half, quarter = divmod(group, 4)
    low, high = block.words("codes"), block.words("high")
    words = [
        bits(low[16 * half + quarter % 2 * 8 + i], quarter // 2 * 4, 4)
        | bits(high[8 * half + i], 2 * quarter, 2, 4)
        for i in range(8)
    ]
    factors = [f32(block.byte("factors", 2 * group + i, signed=True)) for i in (0, 1)]
    return [
        Codes(words[4 * i : 4 * i + 4], block.half("scale") * factors[i], limit=63, zero=32)
        for i in (0, 1)
    ]


_HEADER = {"scale": 2, "floor": 2, "factors": 12}

FORMATS = (
    Format("Q2_K", 256, {"factors": 16, "codes": 64, "scale": 2, "floor": 2}, _decode_q2_k),
    Format("Q3_K", 256, {"high": 32, "codes": 64, "factors": 12, "scale": 2}, _decode_q3_k),
    Format("Q4_K", 256, _HEADER | {"codes": 128}, _decode_q4_k),
    Format("Q5_K", 256, _HEADER | {"high": 32, "codes": 128}, _decode_q5_k),
    Format("Q6_K", 256, {"codes": 128, "high": 64, "factors": 16, "scale": 2}, _decode_q6_k),
)
