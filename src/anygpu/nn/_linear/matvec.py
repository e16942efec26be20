"""Packed weights times a few tokens at a time, without matrix units.

Each invocation owns one row of a 16-row tile, and every `slices`-th chunk of it. Neighbours thus
read neighbouring weights and the same activations. On a CPU the 16 rows are the SIMD lanes.
On an H100 it gains nothing to prefetch an invocation's next block, or the next layer's weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from anygpu._compiler.fused_io import Writer
from anygpu._integers import ceil_div
from anygpu._ops.sizing import roomy_workgroup
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Const,
    Vector,
    barrier,
    bitcast,
    dot_bytes,
    f32,
    fma,
    group_count,
    group_id,
    helper,
    i32,
    local_id,
    shared,
    subgroup_shuffle_xor,
    target,
    u32,
    unroll,
    workgroup_size,
)
from anygpu.lang._target import Target
from anygpu.nn._linear.staging import HEADER, Form, Rounded, Source, Staged, rounded_group
from anygpu.nn._linear.steps import Steps
from anygpu.quant._format import GROUP, Codes, Format
from anygpu.quant._tiles import TILE_ROWS, Tiles

Sums = list[list[float]]  # by weight, then by token
FEW_TOKENS = 8  # up to here, reading the weights is all that takes time
MOST_THREADS = 512
_LARGE_CODEBOOK = 8192  # bytes
_LIGHT_CHUNK = 20  # words
TOKEN_TILES = 8  # neighbouring workgroups that reuse a tile of weights while it is in cache


class Tiling(NamedTuple):
    tokens: int
    slices: int
    tiles: int = 1  # of rows. With two, each load of activations serves twice as many weights.
    pieces: int = 1  # invocations that share a chunk, and so shorten the work after its load

    @property
    def threads(self) -> int:
        return self.slices * self.pieces * TILE_ROWS

    @property
    def pressure(self) -> float:
        """On the registers, as a rank."""
        return self.tiles * (self.tokens + 8 / self.pieces)


def pieces_within(format: Format, threads: int, most_threads: int) -> int:
    """A short launch is over sooner if each invocation runs half as many instructions."""
    return 2 if format.chunk >= 4 * GROUP and 2 * threads <= most_threads else 1


def _most_threads(device: Device, tokens: int) -> int:
    """The sums of two strips pass through shared memory, of which a codebook may take a quarter."""
    room = device.target.shared_bytes * 3 // 4 // (8 * tokens)
    return min(MOST_THREADS, roomy_workgroup(device), 1 << room.bit_length() - 1)


def _halves_pay(format: Format) -> bool:
    """In a long launch they only save registers, which counts if memory is what it waits for."""
    slow_to_decode = format.planes or format.codebook_words
    return format.chunk_words > _LIGHT_CHUNK and not slow_to_decode


def _in_two_fours(device: Device, format: Format, tiles: int, weights: int) -> Tiling:
    """For five to eight tokens. The second workgroup finds the weights in the cache.

    One workgroup for all eight takes up to 60% longer on an H100.
    """
    limit = _most_threads(device, 4)
    slices = min(8, limit // TILE_ROWS)
    halved = _halves_pay(format) and tiles * weights <= 16 * device.capabilities.compute_units
    pieces = pieces_within(format, slices * TILE_ROWS, limit) if halved else 1
    return Tiling(4, slices, 2 // weights, pieces)


def choose_tiling(
    device: Device, format: Format, tokens: int, tiles: int, chunks: int, weights: int
) -> Tiling:
    registers, units = device.capabilities.simd_registers, device.capabilities.compute_units
    most = 8 if registers > 8 or not registers else 8 // weights
    together = tokens if tokens <= 2 else 4 if tokens <= 4 else most
    if registers:
        return Tiling(together, 1)
    if 4 < tokens <= FEW_TOKENS:
        return _in_two_fours(device, format, tiles, weights)
    limit, short = _most_threads(device, together), tiles * ceil_div(tokens, together) <= 8 * units
    slices = min(8 if chunks <= 8 or (together > 4 and not short) else 16, limit // TILE_ROWS)
    if together > 1:
        return Tiling(together, slices, tiles=2 // weights if together > 2 else 1)
    if not short and shared_codebook_words(format, device.target):
        return Tiling(1, slices, tiles=2 // weights)  # one copy serves both
    if chunks >= 32 and tiles <= units and 2 * slices * TILE_ROWS <= limit:
        return Tiling(1, 2 * slices)  # one workgroup is all that a compute unit gets
    if short or _halves_pay(format):
        return Tiling(1, slices, pieces=pieces_within(format, slices * TILE_ROWS, limit))
    return Tiling(1, slices)


def other_tilings(device: Device, format: Format, usual: Tiling) -> list[Tiling]:
    """`usual`, and its neighbours for the search."""
    if device.capabilities.simd_registers:
        others = [Tiling(tokens, 1) for tokens in (2, 4, 8) if usual.tokens > 1]
    else:
        limit = _most_threads(device, usual.tokens)
        others = [usual._replace(slices=slices, pieces=1) for slices in (8, 16, 32)]
        others += [t._replace(pieces=pieces_within(format, t.threads, limit)) for t in others]
        light = usual._replace(slices=min(usual.slices, 8), tiles=1, pieces=1)
        light = light._replace(pieces=pieces_within(format, light.threads, limit))
        others += [light, light._replace(tokens=min(usual.tokens, 4))]
        others += [light._replace(slices=light.slices // 2, pieces=4)] * (format.chunk >= 8 * GROUP)
        others = [tiling for tiling in others if tiling.threads <= limit]
    return list(dict.fromkeys([usual, *others]))


def _add_rounded(total: float, segments: Sequence[Codes], x: Rounded) -> float:
    scaled: Any = None
    count = len(x.words) // len(segments)
    for i, codes in enumerate(segments):
        code_sum = x.sums[i] if len(segments) == 2 else x.sums[0] + x.sums[1]
        words = x.words[i * count : (i + 1) * count]
        dot = f32(dot_bytes(codes.words, words, code_sum * -codes.zero, codes.limit))
        scaled = dot * codes.scale if scaled is None else fma(dot, codes.scale, scaled)
        if codes.offset is not None:
            total = fma(codes.offset, x.total if len(segments) == 1 else x.scale * code_sum, total)
    return fma(scaled, x.scale, total)


def _add_summed(sums: Sums, decoded: list[list[Codes]], x: Staged, firsts: list[int]) -> Sums:
    """One multiply-add for each weight: the scale and the offset are applied to whole segments."""

    def floats(at: int) -> list[list[float]]:
        return [[bitcast(word, f32) for word in x.words.load(first + at, 4)] for first in firsts]

    sums, quarters, length = [list(row) for row in sums], floats(GROUP), GROUP // len(decoded[0])
    for s, segments in enumerate(zip(*decoded, strict=True)):
        raised = [codes.raised() for codes in segments]
        dots = [[0.0] * len(firsts) for _ in segments]
        for i, quads in enumerate(zip(*(quads for quads, _ in raised), strict=True)):
            for t, values in enumerate(floats(s * length + 4 * i)):
                for row, quad in zip(dots, quads, strict=True):
                    row[t] = _add_products(row[t], quad, values, True)
        for t, own in enumerate(quarters):
            total = reduce(add, own[s * length // 8 : (s + 1) * length // 8])
            for row, dot, codes, (_, excess) in zip(sums, dots, segments, raised, strict=True):
                row[t] = fma(fma(total, -excess, dot[t]), codes.scale, row[t])
                if codes.offset is not None:
                    row[t] = fma(codes.offset, total, row[t])
    return sums


def add_chunk(
    sums: Sums,
    format: Format,
    readers: Sequence[Callable[[int], int]],
    x: Staged,
    starts: Sequence[int],
    chunk: int,
    groups: range | None = None,
) -> Sums:
    sums = [list(row) for row in sums]
    for within in groups or range(format.chunk // GROUP):
        group = chunk * (format.chunk // GROUP) + within
        decoded: Any = [format.group(reader, within) for reader in readers]
        if x.form is Form.SUMMED:
            firsts = [start + HEADER + group * Form.SUMMED.value for start in starts]
            sums = _add_summed(sums, decoded, x, firsts)
            continue
        if x.form is Form.INT8:
            for t, start in enumerate(starts):
                codes = rounded_group(x.words, start, group)
                for row, segments in zip(sums, decoded, strict=True):
                    row[t] = _add_rounded(row[t], segments, codes)
            continue
        quads = [(quad for segment in segments for quad in segment.quads()) for segments in decoded]
        for i, weights in enumerate(zip(*quads, strict=True)):
            for t, start in enumerate(starts):
                at = start + HEADER * x.header + group * GROUP + 4 * i
                values = [bitcast(value, f32) for value in x.words.load(at, 4)]
                for row, quad in zip(sums, weights, strict=True):
                    row[t] = _add_products(row[t], quad, values, len(starts) > 1)
    return sums


def _add_products(total: float, a: list[float], b: list[float], in_one_chain: bool) -> float:
    """With one token there is no other work to hide a long chain's latency."""
    partial = fma(a[0], b[0], total) if in_one_chain else a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        partial = fma(x, y, partial)
    return partial if in_one_chain else total + partial


def normed(sums: Sums, x: Staged, starts: Sequence[int]) -> Sums:
    if not x.normed:
        return sums
    factors = [x.norm_factor(start) for start in starts]
    return [[total * factor for total, factor in zip(row, factors, strict=True)] for row in sums]


def shared_codebook_words(format: Format, limits: Target) -> int:
    """A gather from a large codebook touches so many lines of the cache that a copy is quicker."""
    words = format.codebook_words
    return words if _LARGE_CODEBOOK <= 4 * words <= limits.shared_bytes // 4 else 0


class KLoop:
    """A GEMV's loop along K, over strips of rows whose chunks a team shares out."""

    def __init__(self, strips: Sequence[tuple[Tiles, int]], team: int, pieces: int) -> None:
        """A strip is a matrix and one of its tiles."""
        tiles, member = strips[0][0], local_id() % team
        self.strips, self.format, self.chunks = strips, tiles.format, tiles.chunks
        self.slices = team // pieces // TILE_ROWS
        self.first = member % (team // pieces) // TILE_ROWS
        self.piece = member // (team // pieces)
        self.steps = Steps(tiles, self.format.chunk // pieces) if pieces > 1 else None

    def _load(self, tiles: Tiles, tile: int, chunk: int) -> list[int]:
        place = tile, local_id() % TILE_ROWS, chunk
        if self.steps is not None:
            return self.steps.load(tiles, *place, self.piece)
        return list(map(tiles.reader(*place), range(self.format.chunk_words)))

    def _fetch(self, chunk: int) -> list[list[int]]:
        return [self._load(*strip, chunk) for strip in self.strips]

    @helper
    def start(self) -> list[list[int]]:
        """Ask for the first weights. A lone slice is SIMD lanes, which load as they go."""
        return self._fetch(min(self.first, self.chunks - 1)) if self.slices > 1 else []

    @helper
    def _quick_format(self) -> Format:
        size = shared_codebook_words(self.format, target())
        if not size or self.slices == 1:
            return self.format
        assert self.format.read_codebook is not None
        codebook = shared(u32, size)
        for at in range(4 * local_id(), size, 4 * workgroup_size()):
            codebook.store(at, self.format.read_codebook(at, 4))
        barrier()
        return replace(self.format, read_codebook=codebook.load)

    @helper
    def sums(self, words: list[list[int]], x: Staged, starts: Sequence[int], end: int) -> Sums:
        """The products with the chunks before `end`, given what `start` returned."""
        format, steps, chunk = self._quick_format(), self.steps, self.first
        sums = [[0.0] * len(starts) for _ in self.strips]
        if self.slices == 1:
            for own in range(end):
                readers = [w.reader(tile, local_id() % TILE_ROWS, own) for w, tile in self.strips]
                sums = add_chunk(sums, format, readers, x, starts, own)
            return normed(sums, x, starts)
        while chunk < end:
            if steps is None:
                sums = add_chunk(sums, format, [row.__getitem__ for row in words], x, starts, chunk)
            else:
                for piece, groups in enumerate(steps.groups):
                    if self.piece == piece:
                        held = [steps.reader(row, piece) for row in words]
                        sums = add_chunk(sums, format, held, x, starts, chunk, groups)
            chunk += self.slices
            if chunk >= end:
                break
            words = self._fetch(chunk)
        return normed(sums, x, starts)


@helper
def finish(
    out: Writer, sums: Sums, first_token: int, tokens: int, first_row: int, rows: int
) -> None:
    """Add up the slices, and store."""
    count, threads, lane = len(sums[0]), workgroup_size(), local_id() % TILE_ROWS
    if threads == target().subgroup_size == TILE_ROWS and count == 1:
        partners = [[subgroup_shuffle_xor(row[0], 1)] for row in sums]
        if lane < rows:
            out.store(first_token, first_row + lane, *map(Vector, sums), partners=partners)
        return
    partials = shared(f32, len(sums) * count * threads)
    for i, value in enumerate(value for row in sums for value in row):
        partials[i * threads + local_id()] = value
    barrier()

    def totals(t: int, of: int) -> list[Vector[float]]:
        return [
            Vector(
                [
                    sum(
                        partials[(w * count + t) * threads + s + of]
                        for s in range(0, threads, TILE_ROWS)
                    )
                ]
            )
            for w in range(len(sums))
        ]

    for t in range(local_id() // TILE_ROWS, min(count, tokens - first_token), threads // TILE_ROWS):
        if lane < rows:
            partners = totals(t, lane ^ 1) if out.needs_partners else []  # type: ignore[assignment]
            out.store(first_token + t, first_row + lane, *totals(t, lane), partners=partners)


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
    together, slices, tiles, pieces = tiling
    tile, lane = group_id(1) * tiles, local_id() % TILE_ROWS
    first_token = 0 if together == 1 else (group_id(2) * group_count(0) + group_id(0)) * together
    if together > 1 and first_token >= tokens:
        return
    own = [0] if together == 1 else [min(first_token + t, tokens - 1) for t in unroll(together)]
    later = [min(tile + i, (weights[0].rows - 1) // TILE_ROWS) for i in unroll(1, tiles)]
    k_loop = KLoop([(w, t) for t in [tile, *later] for w in weights], workgroup_size(), pieces)
    # Issue the activation loads before the weight loads, so that quantizing them hides the
    # weights' latency.
    fetched = [source.fetch(token) for token in own] if source is not None else []
    words = k_loop.start()
    top, rows = (first_row // TILE_ROWS + tile) * TILE_ROWS, weights[0].rows - tile * TILE_ROWS
    if slices > 1 and together == tiles == 1:
        out = out.preloaded(0, top + min(lane, rows - 1))
    if source is not None:
        x = Staged(shared(u32, room * together), room, source.form, source.eps is not None)
        starts = [t * room for t in unroll(together)]
        for t in unroll(together):
            source.stage(own[t], x.words, starts[t], fetched[t])
        barrier()
    else:
        assert staged is not None
        x, starts = staged, [token * staged.stride for token in own]
    sums = k_loop.sums(words, x, starts, k_loop.chunks)
    for i in unroll(tiles):
        own_sums = sums[i * len(weights) : (i + 1) * len(weights)]
        finish(out, own_sums, first_token, tokens, top + i * TILE_ROWS, rows - i * TILE_ROWS)
