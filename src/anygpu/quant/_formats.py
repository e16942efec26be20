"""The weight types of GGUF files, each described once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygpu.lang import bitcast, f32, i32, select, u32, unpack_halves
from anygpu.quant import _k_formats, _linear_formats, _table_formats
from anygpu.quant._format import Block, Floats, Format, Segment


def _dense(name: str, size: int, unpack: Callable[[int], Sequence[float]]) -> Format:
    def decode(block: Block, group: int) -> list[Segment]:
        return [Floats(block.words("values"), unpack)]

    return Format(name, 32, {"values": 32 * size}, decode, dense=True)


def _e4m3(byte: int) -> float:
    """It has no infinities, and the largest size stands for NaN."""
    size = bitcast(_table_formats.e4m3_size(i32(byte & 0x7F)), u32)
    return bitcast(select(byte & 0x7F == 0x7F, 0x7FC00000, size) | (byte & 0x80) << 24, f32)


FORMATS = {
    format.name: format
    for format in (
        _dense("F32", 4, lambda word: [bitcast(word, f32)]),
        _dense("F16", 2, unpack_halves),  # type: ignore[arg-type]
        _dense("BF16", 2, lambda word: [bitcast(word << 16, f32), bitcast(word & 0xFFFF0000, f32)]),
        _dense("F8_E4M3", 1, lambda word: [_e4m3(word >> 8 * i) for i in range(4)]),
        *_linear_formats.FORMATS,
        *_k_formats.FORMATS,
        *_table_formats.FORMATS,
    )
}
