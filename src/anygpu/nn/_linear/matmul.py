"""Packed weights times many tokens, on the matrix units.

Each invocation decodes one row of weights to f16 in shared memory, beside a tile of activations.
The next step's data is fetched into registers while the matrix units work on this one's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from anygpu._compiler.fused_io import Writer
from anygpu._integers import ceil_div
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Matrix,
    barrier,
    bitcast,
    f16,
    f32,
    global_id,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    matrix_fill,
    matrix_load,
    matrix_multiply_add,
    matrix_store,
    shared,
    target,
    u32,
    unroll,
    workgroup_size,
)
from anygpu.lang._packed import matrix_range
from anygpu.nn._linear.steps import Steps
from anygpu.quant._format import GROUP, Format
from anygpu.quant._tiles import TILE_ROWS, Tiles

_PADDING = 4  # words after each shared row, which spread the rows over the memory banks


class Tiling(NamedTuple):
    rows: int  # also the invocations of a workgroup
    tokens: int
    depth: int  # columns in one step
    token_subgroups: int  # how many subgroups lie side by side along the tokens
    stages: int = 1  # copies of the shared tiles; with two, a step needs one barrier, not two

    @property
    def stride(self) -> int:
        return self.depth // 2 + _PADDING

    @property
    def stage_words(self) -> int:
        return (self.rows + self.tokens) * self.stride


def choose_tiling(
    device: Device, format: Format, tokens: int, rows: int, chunks: int
) -> tuple[Tiling, int]:
    """The tile, and the split-K count that fills the device."""
    target, units = device.target, device.capabilities.compute_units
    assert target.matrix is not None
    side = max(4 * target.subgroup_size, 32) if target.subgroup_size <= 32 else 128
    tiling = Tiling(side, side, min(64, format.chunk), 2)
    if 4 * tiling.stage_words > target.shared_bytes:
        tiling = tiling._replace(depth=GROUP)

    def groups() -> int:
        return ceil_div(rows, tiling.rows) * ceil_div(tokens, tiling.tokens)

    wanted = units + 1
    if tokens <= 64 or 4 * groups() < units or 4 * tiling.stage_words > target.shared_bytes:
        # With few tokens the weights' bandwidth is the limit, and it takes many loads in flight.
        fewest = max(16, side * 8 // tiling.depth)
        tiling = Tiling(side, fewest if tokens <= fewest else 32, tiling.depth, 1)
        wanted = 3 * units if tokens <= 64 else wanted
    splits = 1
    while splits < 16 and groups() * splits < wanted:
        if chunks * format.chunk < (1024 if tokens <= 64 else 2048) * splits:
            break
        splits *= 2
    return tiling, splits


def other_tilings(
    device: Device, usual: Tiling, splits: int, tokens: int, chunks: int
) -> list[tuple[Tiling, int]]:
    """The usual choice, and its neighbours for the search."""
    tilings = [usual]
    if tokens > 32:
        tilings += [usual._replace(tokens=usual.rows // n, token_subgroups=2 // n) for n in (1, 2)]
        tilings.append(usual._replace(depth=GROUP, stages=2))
    counts = [count for count in (splits, splits // 2, splits * 2) if 1 <= count <= min(16, chunks)]
    fitting = [t for t in tilings if 4 * t.stages * t.stage_words <= device.target.shared_bytes]
    return list(dict.fromkeys([(usual, splits), *((t, n) for t in fitting for n in counts)]))


@helper
def _fetch_weights(weights: tuple[Tiles, ...], steps: Steps, step: int) -> list[int]:
    """With two matrices, each half of the workgroup takes the same rows of one."""
    share = workgroup_size() // len(weights)
    row = group_id(1) * share + local_id() % share
    tile, lane = min(row, weights[0].rows - 1) // TILE_ROWS, local_id() % TILE_ROWS
    place = tile, lane, step // steps.count, step % steps.count
    if local_id() < share:
        return steps.load(weights[0], *place)
    return steps.load(weights[-1], *place)


def _activation_places(tiling: Tiling) -> list[tuple[int, int]]:
    """The token and word of each 16 bytes that this invocation moves."""
    per_token = tiling.depth // 8
    token, word = local_id() // per_token, local_id() % per_token * 4
    return [(token + t, word) for t in range(0, tiling.tokens, tiling.rows // per_token)]


@helper
def _multiply(
    sums: list[list[Matrix]], tiles: Buffer[u32], x_at: int, w_at: int, tiling: Tiling
) -> list[list[Matrix]]:
    m, n, k = target().matrix or (0, 0, 0)
    stride = tiling.stride
    for word in matrix_range()(0, tiling.depth // 2, k // 2):
        rights = [
            matrix_load("right", tiles, w_at + j * n * stride + word, stride, column_major=True)
            for j in range(len(sums[0]))
        ]
        lefts = (
            matrix_load("left", tiles, x_at + i * m * stride + word, stride)
            for i in range(len(sums))
        )
        sums = [
            [
                matrix_multiply_add(left, right, total)
                for right, total in zip(rights, row, strict=True)
            ]
            for left, row in zip(lefts, sums, strict=True)
        ]
    return sums


@Kernel
def matmul(
    outs: tuple[Writer, ...],
    weights: tuple[Tiles, ...],
    x: Buffer[f16],
    first_row: i32,
    tokens: i32,
    tiling: Const[Tiling],
    width: Const[int],
    split: Const[bool],
) -> None:
    """With `split`, each weight has a writer of its own, whose rows are (split, token)."""
    first_token = group_id(0) * tiling.tokens
    multiply_tile(outs, weights, x, first_row, tokens, tiling, width, split, first_token)


@helper
def multiply_tile(
    outs: tuple[Writer, ...],
    weights: tuple[Tiles, ...],
    x: Buffer[f16],
    first_row: int,
    tokens: int,
    tiling: Tiling,
    width: int,
    split: bool,
    first_token: int,
    x_row: Callable[[int], int] = lambda token: token,
) -> None:
    """One workgroup's tile. Expert products use it too, and gather their tokens with `x_row`."""
    m, n, _ = target().matrix or (0, 0, 0)
    format, chunks, stride = weights[0].format, weights[0].chunks, tiling.stride
    steps, subgroup = Steps(weights[0], tiling.depth), local_id() // target().subgroup_size
    own_tokens = tiling.tokens // tiling.token_subgroups
    own_rows = target().subgroup_size * tiling.token_subgroups
    token_part, row_part = subgroup % tiling.token_subgroups, subgroup // tiling.token_subgroups
    strip = tiling.rows + _PADDING  # the stride of results on their way out
    tiles = shared(u32, max(tiling.stages * tiling.stage_words, tiling.token_subgroups * m * strip))
    places = _activation_places(tiling)
    row_words = chunks * (format.chunk // 2)
    sources = [x_row(min(first_token + t, tokens - 1)) * row_words + word for t, word in places]
    per_part = (chunks + group_count(2) - 1) // group_count(2) if split else chunks
    begin = group_id(2) * per_part if split else 0
    end = min(begin + per_part, chunks)

    def fetch(step: int) -> tuple[list[int], list[Any]]:
        step = min(step, chunks * steps.count - 1)
        starts = [source + step * (tiling.depth // 2) for source in sources]
        return _fetch_weights(weights, steps, step), [x.view(u32).load(at, 4) for at in starts]

    sums = [[matrix_fill(0.0)] * (own_rows // n) for _ in range(own_tokens // m)]
    words, activations = fetch(begin * steps.count)
    stage = 0
    for step in range(begin * steps.count, end * steps.count):
        if tiling.stages == 1:
            barrier()
        for within in unroll(steps.count):
            if step % steps.count == within:
                tiles.store(stage + local_id() * stride, steps.halves(format, words, within))
        for (token, word), values in zip(places, activations):  # noqa: B905
            tiles.store(stage + (tiling.rows + token) * stride + word, values)
        barrier()
        words, activations = fetch(step + 1)  # after the barrier, which would wait for the loads
        x_at = stage + (tiling.rows + token_part * own_tokens) * stride
        sums = _multiply(sums, tiles, x_at, stage + row_part * own_rows * stride, tiling)
        if tiling.stages == 2:
            stage = tiling.stage_words - stage

    share = tiling.rows // len(weights)
    for i, row_of_tiles in enumerate(sums):
        barrier()
        for j, total in enumerate(row_of_tiles):
            matrix_store(total, tiles, token_part * m * strip + row_part * own_rows + j * n, strip)
        barrier()
        for item in range(local_id(), tiling.token_subgroups * m * share // width, tiling.rows):
            line, column = i32(u32(item) // (share // width)), item % (share // width) * width
            token = first_token + line // m * own_tokens + i * m + line % m
            row = group_id(1) * share + column
            if token < tokens and row < weights[0].rows:
                at = line * strip + column
                results = [
                    bitcast(tiles.load(at + w * share, width), f32) for w in range(len(weights))
                ]
                if split:
                    for out, result in zip(outs, results):  # noqa: B905
                        out.store(group_id(2) * tokens + token, first_row + row, result)  # type: ignore[arg-type]
                else:
                    outs[0].store(token, first_row + row, *results)  # type: ignore[arg-type]


@Kernel
def add_splits(
    out: Writer,
    partials: tuple[Buffer[f32], ...],
    tokens: i32,
    rows: i32,
    splits: Const[int],
    width: Const[int],
) -> None:
    row, token = global_id(0) * width, global_id(1)
    if row < rows and token < tokens:
        places = [(index * tokens + token) * rows + row for index in range(splits)]
        results = [sum(partial.load(at, width) for at in places) for partial in partials]
        partners = [[sum(p[at ^ 1] for at in places)] for p in partials if out.needs_partners]
        out.store(token, row, *results, partners=partners)  # type: ignore[arg-type]
