"""From the bytes of a file to a packed matrix. The device does the re-laying and quantizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Strided
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, upload
from anygpu._core.kernel import launch
from anygpu._core.layout import Shape, as_shape
from anygpu._core.operator import tracing
from anygpu._integers import ceil_div
from anygpu._ops.index.indexing import check_indices
from anygpu._ops.map.creation import DeviceLike
from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device
from anygpu._runtime.launcher import MAX_ELEMENTS, Kernel, binding_limit, device_of
from anygpu.lang import Buffer, Const, checked_index, clamp, f32, global_id, i32, select, u32
from anygpu.quant._format import Format
from anygpu.quant._formats import FORMATS
from anygpu.quant._packed_array import PackedArray, Shard, decode_rows, pieces
from anygpu.quant._tiles import TILE_ROWS, Tiles

_PIECE_BYTES = 16 << 20
_PIECE_BYTES_ON_CPU = 2 << 20  # stays in cache between the copy and the kernel

_Origin = tuple[int, int]  # a word, and which of its bytes


def _assemble(format: Format, origin: Callable[[int, str, int], _Origin]) -> list[int]:
    """A chunk's words, given where each byte of each block's fields is now."""
    moves: list[dict[tuple[int, int], tuple[int, int]]] = [{} for _ in range(format.chunk_words)]
    for (block, field), start in format.places.items():
        for i in range(format.fields[field]):
            word, byte = origin(block, field, i)
            index, wanted = divmod(start + i, 4)
            key = id(word), wanted - byte
            moves[index][key] = word, moves[index].get(key, (0, 0))[1] | 0xFF << 8 * wanted

    def moved(word: int, distance: int, mask: int) -> int:
        word = word << 8 * distance if distance >= 0 else word >> -8 * distance
        return word if mask == 0xFFFFFFFF else word & mask

    return [
        reduce(or_, (moved(word, key[1], mask) for key, (word, mask) in shards.items()))
        for shards in moves
    ]


def _file_order(format: Format, words: Sequence[int]) -> list[int]:
    starts = dict(
        zip(format.fields, np.cumsum([0, *format.fields.values()]).tolist(), strict=False)
    )

    def origin(block: int, field: str, i: int) -> _Origin:
        index, byte = divmod(block * format.block_bytes + starts[field] + i, 4)
        return words[index], byte

    return format.flip_planes(_assemble(format, origin))


def _first_bytes(word: int, count: int) -> int:
    return select(count >= 4, word, word & (u32(1) << 8 * clamp(count, 0, 3)) - 1)


@Kernel
def _relay(
    tiles: Tiles, raw: Buffer[u32], row_bytes: i32, aligned: Const[bool], ragged: Const[bool]
) -> None:
    row, chunk, format = global_id(0), global_id(1), tiles.format
    if row >= tiles.rows + -tiles.rows % TILE_ROWS or chunk >= tiles.chunks:
        return
    skipped = chunk * (format.block_bytes * format.blocks_per_chunk)
    start = min(row, tiles.rows - 1) * row_bytes + skipped
    if aligned and not ragged:
        words = [raw[start // 4 + i] for i in range(format.chunk_words)]
    else:
        near = [raw[min(start // 4 + i, raw.size - 1)] for i in range(format.chunk_words + 1)]
        shift = start % 4 * 8
        words = [low >> shift | high << 1 << 31 - shift for low, high in zip(near, near[1:])]  # noqa: B905, RUF007
    if ragged:
        words = [_first_bytes(word, row_bytes - skipped - 4 * i) for i, word in enumerate(words)]
    kept = [select(row < tiles.rows, word, 0) for word in _file_order(format, words)]
    tiles.write(row // TILE_ROWS, row % TILE_ROWS, chunk, kept)


def _encoded(format: Format, values: Buffer[f32], width: int, row: int, chunk: int) -> list[int]:
    assert format.encode is not None
    blocks = []
    for first in [chunk * format.chunk + i * format.block for i in range(format.blocks_per_chunk)]:
        start = row * width + select(first < width, first, 0)
        weights = select(first < width, values.load(start, format.block), 0.0)
        blocks.append(format.encode(list(weights)))  # type: ignore[call-overload]
    return _assemble(format, lambda block, field, i: (blocks[block][field][i // 4], i % 4))


@Kernel
def _encode(tiles: Tiles, values: Buffer[f32], width: i32) -> None:
    row, chunk = global_id(0), global_id(1)
    if row >= tiles.rows + -tiles.rows % TILE_ROWS or chunk >= tiles.chunks:
        return
    words = _encoded(tiles.format, values, width, min(row, tiles.rows - 1), chunk)
    kept = [select(row < tiles.rows, word, 0) for word in words]
    tiles.write(row // TILE_ROWS, row % TILE_ROWS, chunk, kept)


@Kernel
def _encode_at(
    tiles: Tiles, values: Buffer[f32], width: i32, indices: Strided, first_row: i32, all_rows: i32
) -> None:
    chunk, place = global_id(0), global_id(1)
    if chunk >= tiles.chunks or place >= values.size // width:
        return
    row = checked_index(indices.load([place], 1)[0], all_rows, -1) - first_row
    if 0 <= row < tiles.rows:
        words = _encoded(tiles.format, values, width, place, chunk)
        tiles.write(row // TILE_ROWS, row % TILE_ROWS, chunk, words)


def _format_named(type: str, shape: Shape) -> Format:
    format = FORMATS.get(str(type).upper())
    if format is None:
        raise ValueError(f"unknown weight type {type!r}; there are {', '.join(FORMATS)}")
    if not shape or min(shape) < 1:
        raise ValueError(f"packed weights cannot have shape {shape}")
    if not format.dense and shape[-1] % format.block:
        raise ValueError(
            f"{format} has blocks of {format.block}, but rows have {shape[-1]} weights"
        )
    return format


def block_size(type: str) -> tuple[int, int]:
    """How many weights a block of this type holds, and its bytes."""
    format = _format_named(type, (256,))  # a row that every type's blocks divide
    return format.block, format.block_bytes


def _check_encodes(format: Format) -> None:
    if format.encode is None:
        able = ", ".join(name for name, other in FORMATS.items() if other.encode)
        raise ValueError(f"weights can be quantized to {able}, not to {format}")


def _empty(format: Format, shape: Shape, device: Device) -> PackedArray:
    rows, row_words = math.prod(shape[:-1]), ceil_div(shape[-1], format.chunk) * format.chunk_words
    limit = min(binding_limit(device), device.capabilities.max_allocation, MAX_ELEMENTS)
    most = (limit // 4 - format.codebook_words) // row_words
    # A part holds whole matrices of a stack if it can, and else a multiple of every kernel's tile.
    whole = math.lcm(shape[-2], TILE_ROWS) if len(shape) > 2 else 256
    whole = whole if whole <= most else 256
    step = rows if rows + -rows % TILE_ROWS <= most else max(1, most // whole) * whole
    shards = []
    for first in range(0, rows, step):
        count = min(step, rows - first)
        words = (count + -count % TILE_ROWS) * row_words
        data = allocate((words + format.codebook_words,), dtypes.uint32, device)
        if format.codebook is not None:
            data[words:] = upload(format.codebook(), device)
        shards.append(Shard(first, count, data))
    return PackedArray(format, shape, shards)


def _grid(tiles: Tiles) -> dict[str, Any]:
    across = 1 if tiles.unit == 1 else 8
    groups = (ceil_div(tiles.rows, TILE_ROWS), ceil_div(tiles.chunks, across))
    return {"groups": groups, "workgroup": (TILE_ROWS, across)}


def _fill(tiles: Tiles, raw: NDArray[np.uint8], columns: int, device: Device) -> None:
    format, row_bytes = tiles.format, tiles.format.row_bytes(columns)
    if raw.size != tiles.rows * row_bytes:
        raise ValueError(f"got {raw.size} bytes for {tiles.rows} rows of {row_bytes} bytes")
    flat = raw.reshape(-1)
    if flat.size % 4:
        flat = np.concatenate([flat, np.zeros(-flat.size % 4, np.uint8)])
    aligned = row_bytes % 4 == format.row_bytes(format.chunk) % 4 == 0
    words = upload(flat.view(np.uint32), device)
    launch(_relay(tiles, words, row_bytes, aligned, columns % format.chunk != 0, **_grid(tiles)))


def from_rows(
    read_rows: Callable[[int, int], NDArray[np.uint8]],
    type: str,
    shape: Iterable[int],
    device: DeviceLike = None,
    quantize: str | None = None,
) -> PackedArray:
    """Weights read piece by piece: `read_rows(start, stop)` gives those rows' bytes, in order.

    `quantize` names a type to convert them to on the way, as the function of that name does.
    """
    extents, place = as_shape(shape), get_device(device)
    source = _format_named(type, extents)
    stored = source if quantize is None else _format_named(quantize, extents)
    if stored is not source:
        _check_encodes(stored)
    columns = extents[-1]
    piece_bytes = _PIECE_BYTES_ON_CPU if place.capabilities.simd_registers else _PIECE_BYTES
    row_cost = source.row_bytes(columns) if stored is source else 4 * columns
    with tracing(None):
        weight = _empty(stored, extents, place)
        for piece in pieces(weight, piece_bytes // row_cost):
            raw = read_rows(piece.first_row, piece.first_row + piece.rows)
            tiles = weight._tiles(piece)
            if stored is source:
                _fill(tiles, raw, columns, place)
            else:
                values = _decoded(source, raw, (piece.rows, columns), place)
                launch(_encode(tiles, values, values.shape[1], **_grid(tiles)))
    return weight


def _check_floats(name: str, x: Array) -> None:
    if not isinstance(x, Array) or not dtypes.is_float(x.dtype):
        found = x.dtype if isinstance(x, Array) else x.__class__.__name__
        raise TypeError(f"{name} takes an anygpu array of floats, not {found}")


def _as_aligned_floats(x: Array) -> Array:
    return x.astype(dtypes.float32, copy=not x._layout.is_dense or x._layout.offset % 4 != 0)


def quantize(x: Array, type: str) -> PackedArray:
    """`x` rounded to "Q8_0", "Q8_1", "Q5_0", "Q5_1", "Q4_0" or "Q4_1", on its own device."""
    _check_floats("quantize", x)
    format = _format_named(type, x.shape)
    _check_encodes(format)
    weight, rows = _empty(format, x.shape, x.device), x.reshape(-1, x.shape[-1])
    for piece in pieces(weight, binding_limit(x.device) // (4 * x.shape[-1])):
        values, tiles = rows[piece.first_row :][: piece.rows], weight._tiles(piece)
        launch(_encode(tiles, _as_aligned_floats(values), x.shape[-1], **_grid(tiles)))
    return weight


def set_rows(weight: PackedArray, indices: Array, rows: Array) -> None:
    """Quantize `rows` into `weight[indices]`, in place. The rows of a stack are counted through."""
    _check_floats("set_rows", rows)
    _check_encodes(weight._format)
    count, width = math.prod(weight.shape[:-1]), weight.shape[-1]
    check_indices("set_rows", indices, count)
    if rows.shape != (*indices.shape, width):
        raise ValueError(
            f"set_rows: rows of shape {rows.shape} do not go with indices of shape "
            f"{indices.shape} and weights of {weight.shape}"
        )
    device_of("set_rows", [a._storage for a in (weight._shards[0].data, indices, rows)])
    if rows.size:
        inputs = _as_aligned_floats(rows), width, fused_io.strided(indices.reshape(-1))
        for shard in weight._shards:
            grid = weight._chunks, indices.size
            launch(_encode_at(weight._tiles(shard), *inputs, shard.first_row, count, threads=grid))


def _decoded(format: Format, raw: NDArray[np.uint8], shape: Shape, device: Device) -> Array:
    return decode_rows(from_bytes(raw, format.name, shape, device), None)


def from_bytes(raw: Any, type: str, shape: Iterable[int], device: DeviceLike = None) -> PackedArray:
    """Weights from their bytes in a GGUF file. `shape` is in NumPy's order, and counts weights."""
    extents = as_shape(shape)
    row_bytes = _format_named(type, extents).row_bytes(extents[-1])
    data = (
        np.ascontiguousarray(raw) if isinstance(raw, np.ndarray) else np.frombuffer(raw, np.uint8)
    )
    flat = data.reshape(-1).view(np.uint8)
    if flat.size != (wanted := math.prod(extents[:-1]) * row_bytes):
        raise ValueError(f"{type} weights of shape {extents} take {wanted} bytes, not {flat.size}")
    rows = flat.reshape(-1, row_bytes)
    return from_rows(lambda start, stop: rows[start:stop], type, extents, device)
