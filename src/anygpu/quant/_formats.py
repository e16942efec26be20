"""The block formats of GGUF files, each described once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from anygpu.lang import bitcast, clamp, f32, i32, pack_halves, select, trunc, u32, unpack_halves
from anygpu.quant._format import Block, Codes, Floats, Format, Segment

_EVERY_BYTE = 0x01010101


def _bits(word: int, first: int, count: int, to: int = 0) -> int:
    """`count` bits of each byte, moved from bit `first` to bit `to`."""
    moved = word >> first - to if first >= to else word << to - first
    return moved & ((1 << count) - 1 << to) * _EVERY_BYTE


def _pack_bytes(codes: Sequence[int]) -> list[int]:
    shifted = [u32(code & 0xFF) << 8 * (i % 4) for i, code in enumerate(codes)]
    return [reduce(or_, shifted[i : i + 4]) for i in range(0, len(codes), 4)]


def _extreme(weights: Sequence[float]) -> float:
    """The first weight of the greatest size."""
    return reduce(lambda best, weight: select(abs(weight) > abs(best), weight, best), weights)


def _dense(name: str, size: int, unpack: Callable[[int], Sequence[float]]) -> Format:
    def decode(block: Block, group: int) -> list[Segment]:
        return [Floats(block.words("values"), unpack)]

    return Format(name, 32, {"values": 32 * size}, decode, dense=True)


def _decode_q8_0(block: Block, group: int) -> list[Segment]:
    return [Codes(list(block.words("codes")), block.half("scale"))]


def _encode_q8_0(weights: list[float]) -> dict[str, list[int]]:
    scale = abs(_extreme(weights)) / 127.0
    inverse = select(scale > 0.0, 1.0 / scale, 0.0)
    scaled = [weight * inverse for weight in weights]
    # Halves round away from zero.
    codes = [i32(trunc(value) + trunc(2.0 * (value - trunc(value)))) for value in scaled]
    return {"scale": [pack_halves(scale, 0.0)], "codes": _pack_bytes(codes)}


def _nibbles(block: Block) -> list[int]:
    return [_bits(word, first, 4) for first in (0, 4) for word in block.words("codes")]


def _decode_q4_0(block: Block, group: int) -> list[Segment]:
    return [Codes(_nibbles(block), block.half("scale"), limit=15, zero=8)]


def _encode_q4_0(weights: list[float]) -> dict[str, list[int]]:
    scale = _extreme(weights) / -8.0
    inverse = select(scale != 0.0, 1.0 / scale, 0.0)
    codes = [clamp(i32(weight * inverse + 8.5), 0, 15) for weight in weights]
    paired = [low | high << 4 for low, high in zip(codes[:16], codes[16:], strict=True)]
    return {"scale": [pack_halves(scale, 0.0)], "codes": _pack_bytes(paired)}


def _decode_q5_0(block: Block, group: int) -> list[Segment]:
    (high,) = block.words("high")
    # The product moves four neighbouring bits to bit 4 of four bytes.
    fifth = [(high >> 4 * i & 15) * 0x02040810 & 0x10101010 for i in range(8)]
    words = [low | bit for low, bit in zip(_nibbles(block), fifth, strict=True)]
    return [Codes(words, block.half("scale"), limit=31, zero=16)]


def _k_codes(block: Block, group: int, words: list[int], limit: int) -> list[Segment]:
    """Q4_K and Q5_K pack a 6-bit scale and minimum for each group into 12 bytes."""
    scales, minimums, rest = block.words("factors")
    if group < 4:
        packed = [_bits(scales, 0, 6), _bits(minimums, 0, 6)]
    else:
        packed = [
            _bits(rest, 4 * i, 4) | _bits(w, 6, 2, 4) for i, w in enumerate((scales, minimums))
        ]
    scale, minimum = (f32(i32(word >> 8 * (group % 4) & 0xFF)) for word in packed)
    return [Codes(words, block.half("scale") * scale, limit, offset=-block.half("floor") * minimum)]


def _k_nibbles(block: Block, group: int) -> list[int]:
    first = group // 2 * 8
    return [_bits(word, group % 2 * 4, 4) for word in block.words("codes")[first : first + 8]]


def _decode_q4_k(block: Block, group: int) -> list[Segment]:
    return _k_codes(block, group, _k_nibbles(block, group), 15)


def _decode_q5_k(block: Block, group: int) -> list[Segment]:
    pairs = zip(_k_nibbles(block, group), block.words("high"), strict=True)
    return _k_codes(block, group, [low | _bits(high, group, 1, 4) for low, high in pairs], 31)


def _decode_q6_k(block: Block, group: int) -> list[Segment]:
    half, quarter = divmod(group, 4)
    low, high = block.words("codes"), block.words("high")
    words = [
        _bits(low[16 * half + quarter % 2 * 8 + i], quarter // 2 * 4, 4)
        | _bits(high[8 * half + i], 2 * quarter, 2, 4)
        for i in range(8)
    ]
    factors = [f32(block.byte("factors", 2 * group + i, signed=True)) for i in (0, 1)]
    return [
        Codes(words[4 * i : 4 * i + 4], block.half("scale") * factors[i], limit=63, zero=32)
        for i in (0, 1)
    ]


_K_HEADER = {"scale": 2, "floor": 2, "factors": 12}

FORMATS = {
    format.name: format
    for format in (
        _dense("F32", 4, lambda word: [bitcast(word, f32)]),
        _dense("F16", 2, unpack_halves),  # type: ignore[arg-type]
        _dense("BF16", 2, lambda word: [bitcast(word << 16, f32), bitcast(word & 0xFFFF0000, f32)]),
        Format("Q8_0", 32, {"scale": 2, "codes": 32}, _decode_q8_0, _encode_q8_0),
        Format("Q4_0", 32, {"scale": 2, "codes": 16}, _decode_q4_0, _encode_q4_0),
        Format("Q5_0", 32, {"scale": 2, "high": 4, "codes": 16}, _decode_q5_0),
        Format("Q4_K", 256, _K_HEADER | {"codes": 128}, _decode_q4_k),
        Format("Q5_K", 256, _K_HEADER | {"high": 32, "codes": 128}, _decode_q5_k),
        Format("Q6_K", 256, {"codes": 128, "high": 64, "factors": 16, "scale": 2}, _decode_q6_k),
    )
}
