"""Formats whose weights are a scale times a small integer, with one scale in each block."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import add, or_

from anygpu.lang import bitcast, clamp, f32, i32, pack_halves, select, trunc, u32
from anygpu.quant._bits import bits, nibbles, pack_bytes, spread
from anygpu.quant._format import Block, Codes, Format, Segment

Fields = dict[str, list[int]]


def _extreme(weights: Sequence[float]) -> float:
    """The first weight of the greatest size."""
    return reduce(lambda best, weight: select(abs(weight) > abs(best), weight, best), weights)


def _inverse(scale: float) -> float:
    return select(scale != 0.0, 1.0 / scale, 0.0)


def _half(value: float) -> list[int]:
    return [pack_halves(value, 0.0)]


def _decode_q8(block: Block, group: int) -> list[Segment]:
    return [Codes(list(block.words("codes")), block.half("scale"))]


def _encode_q8(weights: list[float]) -> Fields:
    scale = abs(_extreme(weights)) / 127.0
    inverse = _inverse(scale)
    scaled = [weight * inverse for weight in weights]
    # Halves round away from zero.
    codes = [i32(trunc(value) + trunc(2.0 * (value - trunc(value)))) for value in scaled]
    total = scale * f32(reduce(add, codes))
    return {"scale": _half(scale), "sum": _half(total), "codes": pack_bytes(codes)}


def _decode_q8_k(block: Block, group: int) -> list[Segment]:
    scale = bitcast(block.words("scale")[0], f32)
    return [Codes(block.words("codes")[8 * group : 8 * group + 8], scale)]


def _decode_small(limit: int, floored: bool, block: Block, group: int) -> list[Segment]:
    words = nibbles(block.words("codes"))
    if limit == 31:
        words = [low | spread(block.words("high")[0], 4 * i, 4) for i, low in enumerate(words)]
    if floored:
        return [Codes(words, block.half("scale"), limit, offset=block.half("floor"))]
    return [Codes(words, block.half("scale"), limit, zero=(limit + 1) // 2)]


def _encode_small(limit: int, floored: bool, weights: list[float]) -> Fields:
    if floored:
        floor = reduce(lambda a, b: select(b < a, b, a), weights)
        scale = (reduce(lambda a, b: select(b > a, b, a), weights) - floor) / float(limit)
        weights, shift, fields = [w - floor for w in weights], 0.5, {"floor": _half(floor)}
    else:
        scale, shift, fields = _extreme(weights) * (-2 / (limit + 1)), limit / 2 + 1, {}
    inverse = _inverse(scale)
    codes = [clamp(i32(weight * inverse + shift), 0, limit) for weight in weights]
    paired = [low & 15 | high << 4 for low, high in zip(codes[:16], codes[16:], strict=True)]
    if limit == 31:
        fields["high"] = [reduce(or_, (u32(code >> 4) << i for i, code in enumerate(codes)))]
    return fields | {"scale": _half(scale), "codes": pack_bytes(paired)}


def _small(name: str, width: int, floored: bool) -> Format:
    sizes = {"scale": 2, "floor": 2 * floored, "high": 4 * (width - 4), "codes": 16}
    kind = (1 << width) - 1, floored
    fields = {field: size for field, size in sizes.items() if size}
    return Format(name, 32, fields, partial(_decode_small, *kind), partial(_encode_small, *kind))


def _decode_q1_0(block: Block, group: int) -> list[Segment]:
    words = [spread(block.words("codes")[group], 4 * i, 1) for i in range(8)]
    return [Codes(words, block.half("scale"), limit=2, zero=1)]


def _decode_q2_0(block: Block, group: int) -> list[Segment]:
    quads = [u32(block.byte("codes", 8 * group + i)) for i in range(8)]
    pairs = [quad | quad << 12 for quad in quads]
    words = [(pair | pair << 6) & 0x03030303 for pair in pairs]
    return [Codes(words, block.half("scale"), limit=3, zero=1)]


def two_bit_codes(block: Block, group: int) -> list[int]:
    """Four groups share each run of 32 bytes."""
    first = group // 4 * 8
    return [bits(word, group % 4 * 2, 2) for word in block.words("codes")[first : first + 8]]


def _decode_tq2_0(block: Block, group: int) -> list[Segment]:
    return [Codes(two_bit_codes(block, group), block.half("scale"), limit=3, zero=1)]


def _trits(word: int, place: int) -> int:
    """Each byte is a fraction of 256. This is its digit in base 3 at some place."""
    even, odd = (((word >> i & 0x00FF00FF) * 3**place & 0x00FF00FF) * 3 for i in (0, 8))
    return even >> 8 & 0x00030003 | odd & 0x03000300  # type: ignore[no-any-return]


def _decode_tq1_0(block: Block, group: int) -> list[Segment]:
    runs = ((range(8), 5), (range(8, 12), 5), (range(12, 13), 4))  # words, and digits in a byte
    order = [(word, place) for words, digits in runs for place in range(digits) for word in words]
    own = order[8 * group : 8 * group + 8]
    words = [_trits(block.words("codes")[word], place) for word, place in own]
    return [Codes(words, block.half("scale"), limit=2, zero=1)]


FORMATS = (
    Format("Q8_0", 32, {"scale": 2, "codes": 32}, _decode_q8, _encode_q8),
    Format("Q8_1", 32, {"scale": 2, "sum": 2, "codes": 32}, _decode_q8, _encode_q8),
    Format("Q8_K", 256, {"scale": 4, "codes": 256, "sums": 32}, _decode_q8_k),
    _small("Q4_0", 4, floored=False),
    _small("Q4_1", 4, floored=True),
    _small("Q5_0", 5, floored=False),
    _small("Q5_1", 5, floored=True),
    Format("Q1_0", 128, {"scale": 2, "codes": 16}, _decode_q1_0),
    Format("Q2_0", 64, {"scale": 2, "codes": 16}, _decode_q2_0),
    Format("TQ1_0", 256, {"codes": 52, "scale": 2}, _decode_tq1_0),
    Format("TQ2_0", 256, {"codes": 64, "scale": 2}, _decode_tq2_0),
)
