"""Packed weights times many tokens: one tiled GEMM, for any format and inner product.

Tokens are the rows of the product, and the rows of weights its columns. In each K step, the loaders
decode weights and copy staged activations to shared memory, and the inner product sums them. The
next step is prefetched into registers meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygpu._compiler.fused_io import Writer
from anygpu._ops.gemm.inner_products import FloatFma, InnerProduct, InRegisters, Int8Dots, Sums
from anygpu._ops.gemm.matmul_tiles import own_cells
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    barrier,
    bitcast,
    f32,
    global_id,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    select,
    shared,
    u32,
    unroll,
)
from anygpu.nn._linear.staging import HEADER, Staged
from anygpu.nn._linear.steps import Steps
from anygpu.quant._tiles import TILE_ROWS, Tiles

RowMap = Callable[[int], int]  # from a row of the product to its row of activations


def _line(inner: InnerProduct, segments: Any) -> list[int]:
    """One decoded group of weights, as the inner product wants it."""
    if isinstance(inner, Int8Dots):
        return inner.column_words(
            [word for codes in segments for word in codes.signed()],
            [codes.scale for codes in segments],
            [codes.offset for codes in segments if codes.offset is not None],
        )
    if isinstance(inner, FloatFma):
        return [bitcast(x, u32) for each in segments for quad in each.quads() for x in quad]
    return [pair for segment in segments for pair in segment.halves()]


class _WeightLoader:
    """An invocation decodes one row. With two matrices, each half of the tile has one of them."""

    def __init__(self, weights: tuple[Tiles, ...], inner: InnerProduct) -> None:
        self.weights, self.inner = weights, inner
        self.steps = Steps(weights[0], inner.tile.depth)

    @helper
    def fetch(self, step: int) -> list[int]:
        weights, steps, columns = self.weights, self.steps, self.inner.tile.columns
        share = columns // len(weights)
        row = group_id(1) * share + local_id() % share
        tile, lane = min(row, weights[0].rows - 1) // TILE_ROWS, local_id() % TILE_ROWS
        place = tile, lane, step // steps.count, step % steps.count
        if len(weights) == 1 or local_id() % columns < share:
            return steps.load(weights[0], *place)
        return steps.load(weights[1], *place)

    @helper
    def store(self, fetched: list[int], step: int, words: Buffer[u32], stage: int) -> None:
        inner, steps = self.inner, self.steps
        own = step % steps.count
        if (
            inner.threads > inner.tile.columns
        ):  # in one flat branch, since PoCL aborts on nested ones
            own = select(local_id() < inner.tile.columns, own, -1)
        for within in unroll(steps.count):
            if own == within:
                groups = steps.decoded(self.weights[0].format, fetched, within)
                line = [word for segments in groups for word in _line(inner, segments)]
                for i in unroll(0, len(line), 4):
                    words.store(stage + inner.right_line(local_id()) + i, line[i : i + 4])


class _ActivationLoader:
    """The workgroup copies staged rows, 16 bytes at a time."""

    def __init__(self, x: Staged, inner: InnerProduct, x_row: RowMap) -> None:
        self.words, self.inner = x.words.view(u32), inner
        self.cells = own_cells(inner.tile.rows, inner.line_words // 4)
        self.starts = [
            x_row(row) * x.stride + HEADER * x.header + 4 * i for row, i, _ in self.cells
        ]

    def fetch(self, step: int) -> list[Any]:
        return [self.words.load(start + step * self.inner.line_words, 4) for start in self.starts]

    @helper
    def store(self, fetched: list[Any], words: Buffer[u32], stage: int) -> None:
        for (row, i, inside), values in zip(self.cells, fetched):  # noqa: B905
            if inside:
                words.store(stage + self.inner.left_line(row) + 4 * i, values)


@helper
def _k_loop(
    inner: InnerProduct,
    weights: _WeightLoader,
    x: _ActivationLoader,
    words: Buffer[u32],
    split: bool,
) -> Sums:
    chunks, per_chunk = weights.weights[0].chunks, weights.steps.count
    per_split = (chunks + group_count(2) - 1) // group_count(2) if split else chunks
    begin = group_id(2) * per_split if split else 0
    end = min(begin + per_split, chunks)

    def fetch(step: int) -> tuple[list[int], list[Any]]:
        step = min(step, chunks * per_chunk - 1)
        return weights.fetch(step), x.fetch(step)

    sums, stage = inner.zeros(), 0
    ahead: Any = fetch(begin * per_chunk) if inner.prefetches else ()
    for step in range(begin * per_chunk, end * per_chunk):
        packed, activations = ahead or fetch(step)
        if inner.tile.stages == 1:
            barrier()
        weights.store(packed, step, words, stage)
        x.store(activations, words, stage)
        barrier()
        if inner.prefetches:
            ahead = fetch(step + 1)  # after the barrier, which would wait for the loads
        sums = inner.add(sums, words, stage)
        if inner.tile.stages == 2:
            stage = inner.stage_words - stage
    return sums


@helper
def multiply_tile(
    outs: tuple[Writer, ...],
    weights: tuple[Tiles, ...],
    x: Staged,
    first_row: int,
    tokens: int,
    inner: InnerProduct,
    width: int,
    split: bool,
    first_token: int,
    x_row: RowMap = lambda token: token,
) -> None:
    """One workgroup's tile. Expert products use it too, and gather their tokens with `x_row`."""
    words = shared(u32, inner.shared_words)
    activations = _ActivationLoader(x, inner, lambda t: x_row(min(first_token + t, tokens - 1)))
    sums = _k_loop(inner, _WeightLoader(weights, inner), activations, words, split)

    # The sums reach the epilogue through shared memory. Those in registers take many turns, and
    # so a real loop, for which the epilogue is compiled once.
    share = inner.tile.columns // len(weights)
    for turn in (range if isinstance(inner, InRegisters) else unroll)(len(sums)):
        barrier()
        for number, row_of_sums in enumerate(sums):
            if turn == number:
                inner.hand_over(row_of_sums, words)
        barrier()
        for item in range(local_id(), inner.turn_rows * share // width, inner.threads):
            line, column = i32(u32(item) // (share // width)), item % (share // width) * width
            token, row = first_token + inner.result_row(turn, line), group_id(1) * share + column
            if token < tokens and row < weights[0].rows:
                at = line * inner.result_stride + column
                results: Any = [
                    bitcast(words.load(at + w * share, width), f32) for w in range(len(weights))
                ]
                if x.normed:
                    factor = x.norm_factor(x_row(token) * x.stride)
                    results = [result * factor for result in results]
                if split:
                    for out, result in zip(outs, results):  # noqa: B905
                        out.store(group_id(2) * tokens + token, first_row + row, result)
                else:
                    outs[0].store(token, first_row + row, *results)


@Kernel
def matmul(
    outs: tuple[Writer, ...],
    weights: tuple[Tiles, ...],
    x: Staged,
    first_row: i32,
    tokens: i32,
    inner: Const[InnerProduct],
    width: Const[int],
    split: Const[bool],
) -> None:
    """With `split`, each weight has a writer of its own, whose rows are (split, token)."""
    first_token = group_id(0) * inner.tile.rows
    multiply_tile(outs, weights, x, first_row, tokens, inner, width, split, first_token)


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
