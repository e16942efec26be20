"""Packed weights times a few tokens at a time, without matrix units.

Each invocation owns one row of a 16-row tile, and a slice of 16 invocations takes whole chunks of
it. Neighbours thus read neighbouring weights and the same activations. On a CPU the 16 rows are the
SIMD lanes. On an H200 it gains nothing to prefetch an invocation's next chunk.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu._compiler.fused_io import Writer
from anygpu._integers import ceil_div
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    barrier,
    f32,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    select,
    shared,
    u32,
    unroll,
    workgroup_size,
)
from anygpu.nn._linear.k_loop import KLoop, Words, finish
from anygpu.nn._linear.matvec_tiling import Tiling
from anygpu.nn._linear.staging import Source, Staged
from anygpu.quant._tiles import TILE_ROWS, Tiles

TOKEN_TILES = 8  # neighbouring workgroups that reuse a tile of weights while it is in cache


class _Share(NamedTuple):
    """A workgroup's strips. Their chunks, end to end, are cut into one run for each slice."""

    weights: Sequence[Tiles]
    tiling: Tiling
    first_tile: int
    run: int  # in chunks
    # Where this invocation's run begins, and how much of it lies within the matrix.
    strip: int
    chunk: int
    length: int

    @helper
    def tiles_of(self, strip: int) -> list[tuple[Tiles, int]]:
        first = self.first_tile + strip * self.tiling.tiles
        last = (self.weights[0].rows - 1) // TILE_ROWS
        tiles = [min(first + i, last) for i in unroll(self.tiling.tiles)]
        return [(weight, tile) for tile in tiles for weight in self.weights]

    @helper
    def total(self, partials: Buffer[f32], which: int, strip: int, lane: int) -> float:
        """The sum of what the slices handed in for a row."""
        slices, pieces, share = self.tiling.slices, self.tiling.pieces, self.tiling.share
        chunks = self.weights[0].chunks
        first, last = strip * chunks // self.run, ((strip + 1) * chunks - 1) // self.run
        start = (which * self.tiling.slots + strip) * (pieces * TILE_ROWS) + lane
        total = 0.0
        for i in unroll(min(slices, ceil_div(slices, share) + 1)):
            at = start + min(first + i, last) * (pieces * TILE_ROWS)
            value = sum(partials[at + piece * TILE_ROWS] for piece in unroll(pieces))
            total += select(first + i <= last, value, 0.0)
        return total


@helper
def _share_of(weights: Sequence[Tiles], tiling: Tiling) -> _Share:
    chunks, first_tile = weights[0].chunks, group_id(1) * (tiling.share * tiling.tiles)
    later_tiles = (weights[0].rows - 1) // TILE_ROWS - first_tile
    strips = min(tiling.share, later_tiles // tiling.tiles + 1)
    run = ceil_div(tiling.share * chunks, tiling.slices)
    start = local_id() // TILE_ROWS % tiling.slices * run
    strip, chunk = (0, start) if tiling.share == 1 else divmod(start, chunks)
    return _Share(weights, tiling, first_tile, run, strip, chunk, min(run, strips * chunks - start))


@helper
def _multiply_share(
    k_loop: KLoop, words: Words, x: Staged, starts: Sequence[int], share: _Share
) -> Buffer[f32]:
    """Each slice runs through its chunks, and leaves its sums for each strip in a slot."""
    tiling, format = share.tiling, k_loop.quick_format()
    count, slot_size = len(k_loop.strips) * len(starts), tiling.pieces * TILE_ROWS
    partials = shared(f32, count * tiling.slots * slot_size)
    sums = [[0.0] * len(starts) for _ in k_loop.strips]
    strip, chunk, left = share.strip, share.chunk, share.length
    while left > 0:
        sums = k_loop.add(sums, format, words, x, starts, chunk)
        place = (k_loop.first + strip) * slot_size + k_loop.piece * TILE_ROWS
        for i, value in enumerate(value for row in sums for value in row):
            partials[i * tiling.slots * slot_size + place + local_id() % TILE_ROWS] = value
        ends = chunk + 1 == k_loop.chunks
        sums = [[select(ends, 0.0, value) for value in row] for row in sums]
        strip, chunk, left = strip + select(ends, 1, 0), select(ends, 0, chunk + 1), left - 1
        if left == 0:
            break
        words = k_loop.fetch(chunk, share.tiles_of(strip))
    return partials


@helper
def _store_share(
    out: Writer,
    partials: Buffer[f32],
    share: _Share,
    factors: Sequence[float],
    first_token: int,
    tokens: int,
    first_row: int,
) -> None:
    together, tiles = share.tiling.tokens, share.tiling.tiles
    count, lane, height = len(share.weights), local_id() % TILE_ROWS, share.tiling.share * tiles
    for place in range(local_id() // TILE_ROWS, together * height, workgroup_size() // TILE_ROWS):
        t, tile = (0, place) if together == 1 else divmod(place, height)
        row = (share.first_tile + tile) * TILE_ROWS + lane
        if row < share.weights[0].rows and first_token + t < tokens:
            factor = factors[0]
            for other in unroll(1, together):
                factor = select(t == other, factors[other], factor)
            own = [(tile % tiles * count + w) * together + t for w in unroll(count)]
            results, partners = (
                [Vector([factor * share.total(partials, i, tile // tiles, of)]) for i in own]
                for of in (lane, lane ^ 1)
            )
            out.store(first_token + t, first_row + row, *results, partners=partners)


@helper
def _one_strip(
    out: Writer,
    weights: Sequence[Tiles],
    x: Staged,
    own: Sequence[int],
    tiling: Tiling,
    first_token: int,
    tokens: int,
    first_row: int,
) -> None:
    """The slices take its chunks in turn, and hand in their sums only once."""
    tile, rows, count = group_id(1) * tiling.tiles, weights[0].rows, len(weights)
    later = [min(tile + i, (rows - 1) // TILE_ROWS) for i in unroll(1, tiling.tiles)]
    strips = [(weight, each) for each in [tile, *later] for weight in weights]
    k_loop = KLoop(strips, workgroup_size(), tiling.pieces)
    sums = k_loop.sums(k_loop.start(), x, [token * x.stride for token in own], k_loop.chunks)
    for i in unroll(tiling.tiles):
        top, own_sums = (tile + i) * TILE_ROWS, sums[i * count : (i + 1) * count]
        finish(out, own_sums, first_token, tokens, first_row + top, rows - top)


@Kernel
def matvec(
    out: Writer,
    weights: tuple[Tiles, ...],
    staged: Staged | None,
    source: Source | None,
    room: Const[int],
    first_row: i32,
    tokens: i32,
    tiling: Const[Tiling],
) -> None:
    """With a `source`, each workgroup stages its own tokens, in `room` shared words each."""
    together, rows = tiling.tokens, weights[0].rows
    first_token = 0 if together == 1 else (group_id(2) * group_count(0) + group_id(0)) * together
    if together > 1 and first_token >= tokens:
        return
    own = [0] if together == 1 else [min(first_token + t, tokens - 1) for t in unroll(together)]
    if tiling.slices == 1 or tiling.interleaves:
        assert staged is not None
        _one_strip(out, weights, staged, own, tiling, first_token, tokens, first_row)
        return
    share = _share_of(weights, tiling)
    k_loop = KLoop(share.tiles_of(share.strip), workgroup_size(), tiling.pieces)
    # Issue the activation loads before the weight loads, so that quantizing them hides the
    # weights' latency.
    fetched = None if source is None else source.fetch(own[0])
    words = k_loop.fetch(min(share.chunk, k_loop.chunks - 1))
    if together == 1 and tiling.share * tiling.tiles * TILE_ROWS <= workgroup_size():
        out = out.preloaded(0, first_row + min(share.first_tile * TILE_ROWS + local_id(), rows - 1))
    if source is not None:
        x = Staged(shared(u32, room * together), room, source.form, source.eps is not None)
        starts = [t * room for t in unroll(together)]
        for t in unroll(together):
            source.stage(own[t], x.words, starts[t], None if t else fetched)
        barrier()
    else:
        assert staged is not None
        x, starts = staged, [token * staged.stride for token in own]
    factors = [x.norm_factor(start) if x.normed else 1.0 for start in starts]
    partials = _multiply_share(k_loop, words, x, starts, share)
    barrier()
    _store_share(out, partials, share, factors, first_token, tokens, first_row)
