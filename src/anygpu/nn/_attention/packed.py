"""Keys and values that stay in their block format, and are decoded as they are read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import Shape
from anygpu._runtime.devices import Device
from anygpu._runtime.storage import Storage
from anygpu.lang import i32, select, struct
from anygpu.quant import PackedArray
from anygpu.quant._format import GROUP, Codes
from anygpu.quant._tiles import TILE_ROWS, Tiles


def _chosen(choices: Sequence[Any], index: int) -> Any:
    """`choices[index]` for a run-time index."""
    value = choices[0]
    for number, choice in enumerate(choices):
        if choice is not value:
            value = select(index == number, choice, value)
    return value


@struct
class PackedLines:
    """Serves the kernels as a `Strided` of shape (sequences, heads, length, channels)."""

    tiles: Tiles
    first_row: i32
    heads: i32
    length: i32

    def load(self, coordinates: Sequence[int], count: int) -> list[float]:
        """Up to 8 channels. Only their words are decoded, as lanes may want different ones."""
        sequence, head, position, channel = coordinates
        row, format = (
            self.first_row + (sequence * self.heads + head) * self.length + position,
            self.tiles.format,
        )
        fetch = self.tiles.reader(row // TILE_ROWS, row % TILE_ROWS, channel // format.chunk)
        groups: list[Any] = [format.group(fetch, g)[0] for g in range(format.chunk // GROUP)]
        group, step = channel % format.chunk // GROUP, max(count, 4)
        words = [word for codes in groups for word in codes.words]
        taken = step // 4
        codes: Codes = groups[0]._replace(
            words=[_chosen(words[i::taken], channel % format.chunk // step) for i in range(taken)],
            scale=_chosen([codes.scale for codes in groups], group),
            offset=_chosen([codes.offset for codes in groups], group),
        )
        values = [value for quad in codes.quads() for value in quad]
        return [_chosen(values[i::count], channel % step // count) for i in range(count)]


@dataclass(frozen=True)
class PackedHeads:
    """Some sequences of a packed array, with four axes. It has what attention asks of an array."""

    whole: PackedArray
    shape: Shape
    first_row: int = 0
    dtype = dtypes.float32

    @property
    def device(self) -> Device:
        return self.whole.device

    @property
    def _storage(self) -> Storage:
        return self.whole._shards[0].data._storage

    def __getitem__(self, sequences: slice) -> PackedHeads:
        first_row = sequences.start * math.prod(self.shape[1:3])
        return replace(
            self, shape=(sequences.stop - sequences.start, *self.shape[1:]), first_row=first_row
        )

    def lines(self) -> Any:
        return PackedLines(
            self.whole._tiles(self.whole._shards[0]), self.first_row, *self.shape[1:3]
        )


def readable(x: Array | PackedArray) -> Array | PackedHeads:
    """Larger blocks are for weights: a head would decode all of one for each few channels."""
    if not isinstance(x, PackedArray):
        return x
    if x._format.chunk > 2 * GROUP or x._format.dense or len(x._shards) > 1:
        return x.dequantize()
    return PackedHeads(x, (math.prod(x.shape[:-3]), math.prod(x.shape[-3:-2]), *x.shape[-2:]))
