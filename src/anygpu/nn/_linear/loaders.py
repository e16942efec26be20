"""The GEMM's loaders for packed weights, and for the staged activations that they multiply.

Tokens are the rows of the product, and the rows of weights its columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anygpu._compiler.dividing import split_by
from anygpu._ops.gemm.inner_products import Fma, InnerProduct
from anygpu._ops.gemm.kernel import Loader, Work, paired_column
from anygpu._ops.gemm.matmul_tiles import LEFT, RIGHT, for_own_cells, own_cells
from anygpu._ops.gemm.matrix_units import Int8Tiles, MatrixUnits
from anygpu._ops.gemm.scaled_products import HalfDots, Int8Dots, group_tail
from anygpu.lang import (
    Buffer,
    group_id,
    helper,
    local_id,
    select,
    u32,
    unroll,
)
from anygpu.nn._linear.staging import HEADER, Staged
from anygpu.nn._linear.steps import Steps
from anygpu.quant._format import GROUP, Codes, Floats
from anygpu.quant._tiles import TILE_ROWS, Tiles

RowMap = Callable[[int], int]  # from a row of the product to its row of activations
_MOST_DOUBLED = 12  # words of a row in one step


def _group_cells(inner: InnerProduct, segments: Any) -> list[Any]:
    """One decoded group of weights, as the inner product wants it."""
    rounds = isinstance(inner, HalfDots) and isinstance(segments[0], Floats)
    if isinstance(inner, Fma) or rounds:
        values = [x for each in segments for quad in each.quads() for x in quad]
        return inner.rounded(RIGHT, values) if isinstance(inner, HalfDots) else values
    if not isinstance(inner, Int8Dots | Int8Tiles | HalfDots):
        return [pair for segment in segments for pair in segment.halves()]
    offsets = [codes.offset for codes in segments if codes.offset is not None]
    words = Codes.pairs if isinstance(inner, HalfDots) else Codes.signed
    tail = group_tail([codes.scale for codes in segments], offsets)
    return [word for codes in segments for word in words(codes)] + tail


class _Weights(Loader):
    """An invocation decodes one row."""

    def __init__(self, weights: Sequence[Tiles], inner: InnerProduct, first: int) -> None:
        self.weights, self.inner, self.first = weights, inner, first
        self.steps = Steps(weights[0], inner.tile.depth)
        self.share = inner.tile.columns // len(weights)

    def _loads_both(self) -> bool:
        """Of two weights, the other's from one place that stays in the cache.

        That takes registers, but loads behind a branch are waited for at once.
        """
        format, inner = self.weights[0].format, self.inner
        few = format.chunk_words * inner.tile.depth <= _MOST_DOUBLED * format.chunk
        roomy = inner.prefetches and isinstance(inner, MatrixUnits)
        return len(self.weights) == 2 and few and roomy

    def _within(self, start: int) -> int:
        """Which of its chunk's steps this is. A split starts with a chunk."""
        if start is self.first or self.steps.count == 1:
            return 0
        step, _ = split_by(start, self.inner.tile.depth)
        return split_by(step, self.steps.count)[1]

    @helper
    def fetch(self, start: int, kept: Any = None) -> list[int]:
        weights, share = self.weights, self.share
        row = group_id(1) * share + local_id() % share
        tile, lane = min(row, weights[0].rows - 1) // TILE_ROWS, local_id() % TILE_ROWS
        chunk = min(split_by(start, weights[0].format.chunk)[0], weights[0].chunks - 1)
        place = tile, lane, chunk, self._within(start)
        is_first = local_id() % self.inner.tile.columns < share
        if self._loads_both():
            own = [
                [*(select(mine, at, 0) for at in place[:3]), place[3]]
                for mine in (is_first, not is_first)
            ]
            return [*self.steps.load(weights[0], *own[0]), *self.steps.load(weights[1], *own[1])]
        if len(weights) == 1 or is_first:
            return self.steps.load(weights[0], *place)
        return self.steps.load(weights[1], *place)

    @helper
    def stage(
        self, fetched: list[int], start: int, cells: Buffer[Any], at: int, wanted: Any
    ) -> Any:
        inner, steps, own = self.inner, self.steps, self._within(start)
        count = 1 if start is self.first else steps.count
        busy = wanted & (inner.threads == inner.tile.columns or local_id() < inner.tile.columns)
        own = own if busy is True else select(busy, own, -1)
        which, row = divmod(local_id(), self.share)
        column, half = paired_column(row, which, len(self.weights)), len(fetched) // 2
        if self._loads_both():
            fetched = [select(which == 0, fetched[i], fetched[half + i]) for i in range(half)]
        for within in unroll(count):
            if own == within:
                groups = steps.decoded(self.weights[0].format, fetched, within)
                line = [cell for segments in groups for cell in _group_cells(inner, segments)]
                for i in unroll(0, len(line), 4):
                    inner.store(cells, at, RIGHT, column, i, line[i : i + 4])
        return ()


class _Activations(Loader):
    """The workgroup copies staged rows, 16 bytes at a time."""

    def __init__(self, x: Staged, inner: InnerProduct, x_row: RowMap, depth: int) -> None:
        self.words, self.inner, self.last = x.words.view(u32), inner, depth - inner.tile.depth
        self.own = own_cells(inner.tile.rows, inner.line_cells(LEFT) // 4)
        self.starts = [x_row(row) * x.stride + HEADER * x.header + 4 * i for row, i, _ in self.own]

    @helper
    def fetch(self, start: int, kept: Any = None) -> list[Any]:
        offset = split_by(min(start, self.last), GROUP)[0] * self.inner.group_cells
        return [self.words.load(first + offset, 4) for first in self.starts]

    def stage(
        self, fetched: list[Any], start: int, cells: Buffer[Any], at: int, wanted: Any
    ) -> Any:
        def put(number: int) -> None:
            row, i, _ = self.own[number]
            self.inner.store(cells, at, LEFT, row, 4 * i, fetched[number])

        for_own_cells(range(len(fetched)), self.own[-1][2], wanted, put)
        return ()


@dataclass
class Tokens:
    """A workgroup's activations: the rows of the product from `first`, of those before `end`."""

    x: Staged
    first: int
    end: int
    x_row: RowMap = lambda token: token

    @helper
    def staged_row(self, token: int) -> int:
        return self.x_row(min(token, self.end - 1))


@dataclass
class _Results:
    """Applies the norm's factor, and leaves out what lies beyond the edges."""

    out: Any
    tokens: Tokens
    rows: int
    factor: Any = None

    @helper
    def preloaded(self, token: int, row: int, count: int) -> _Results:
        tokens, x = self.tokens, self.tokens.x
        out = self.out.preloaded(min(token, tokens.end - 1), min(row, self.rows - count), count)
        factor = x.norm_factor(tokens.staged_row(token) * x.stride) if x.normed else None
        return replace(self, out=out, factor=factor)

    @helper
    def store(self, token: int, row: int, *results: Any) -> None:
        if token < self.tokens.end and row < self.rows:
            scaled = [each if self.factor is None else each * self.factor for each in results]
            self.out.store(token, row, *scaled)


def packed_work(
    inner: InnerProduct,
    weights: Sequence[Tiles],
    tokens: Tokens,
    depths: tuple[int, int],
    out: Any,
    width: int,
) -> Work:
    """One workgroup's tile. The second axis of the grid counts through the rows of weights."""
    x, count, depth = tokens.x, len(weights), weights[0].chunks * weights[0].format.chunk

    def x_row(row: int) -> int:
        return tokens.staged_row(tokens.first + row)

    loaders = _Activations(x, inner, x_row, depth), _Weights(weights, inner, depths[0])
    corner = tokens.first, group_id(1) * (inner.tile.columns // count)
    results = _Results(out, tokens, weights[0].rows)
    work = Work(loaders, *depths, corner, results, width, 4 // count, results=count)
    # On an H200's float16 tiles, that order is up to 10% quicker.
    suits = type(inner) is MatrixUnits and inner.prefetches and inner.tile.stages == 1
    return work._replace(stages_first=suits)
