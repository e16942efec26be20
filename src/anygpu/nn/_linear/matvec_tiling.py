"""How the GEMV shares out a matrix of any shape.

Reading the weights is nearly all that takes time, so a launch should have loads in flight from its
start to its end. It therefore has about as many workgroups as stay resident together. Each stages
the activations once, and takes an equal share of the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygpu._integers import ceil_div
from anygpu._ops.sizing import power_of_two, roomy_workgroup
from anygpu._runtime.devices import Device
from anygpu.lang._target import Target
from anygpu.nn._linear.staging import Form, scratch_words, shared_room
from anygpu.nn._linear.steps import shares_code
from anygpu.quant._format import GROUP, Format
from anygpu.quant._tiles import TILE_ROWS

FEW_TOKENS = 8  # up to here, reading the weights is all that takes time
_LARGE_CODEBOOK = 8192  # bytes
_MOST_SHARE = 16
_LEAST_GROUPS = 96  # some drivers leave the number of compute units to be guessed
_LEAST_THREADS, _MANY_THREADS, _MOST_THREADS = 128, 512, 1024
_SHORT_SHARE, _SHORT_ROW = 8, 4096  # tiles and weights: up to here, fewer threads are quicker
# Words of weights in flight. An invocation of the largest workgroup has only 64 registers.
_FEW_WORDS, _WHOLE_WORDS, _MOST_WORDS = 10, 28, 34
_FEW_REGISTERS = 128


class Tiling(NamedTuple):
    tokens: int
    slices: int  # of 16 invocations, which divide the work along K
    tiles: int = 1  # in a strip of rows. With two, a load of activations serves both.
    pieces: int = 1  # invocations that share a chunk, and so shorten the work after its load
    share: int = 1  # strips that a workgroup takes
    stages: bool = False  # whether it stages its own activations, in shared memory
    interleaves: bool = False  # whether slices take chunks in turn; only for one strip, unstaged

    @property
    def threads(self) -> int:
        return self.slices * self.pieces * TILE_ROWS

    @property
    def pressure(self) -> float:
        """On the registers, as a rank."""
        return self.tiles * (self.tokens + 8 / self.pieces)

    @property
    def slots(self) -> int:
        """How many times the slices hand in sums: at their own ends, and at those of strips."""
        return self.slices + self.share - 1


class Problem(NamedTuple):
    format: Format
    tokens: int
    tiles: int
    chunks: int
    weights: int
    form: Form
    is_staged: bool = False  # whether the activations are in that form already
    beside: tuple[int, ...] = ()  # the tiles of other products that run at the same time


def shared_codebook_words(format: Format, limits: Target) -> int:
    """A gather from a large codebook touches so many lines of the cache that a copy is quicker."""
    words = format.codebook_words
    return words if _LARGE_CODEBOOK <= 4 * words <= limits.shared_bytes // 4 else 0


def _shared_words(device: Device, problem: Problem, tiling: Tiling) -> int:
    sums = problem.weights * tiling.tiles * tiling.tokens
    words = sums * tiling.slots * tiling.pieces * TILE_ROWS
    if tiling.stages:
        columns, threads = problem.chunks * problem.format.chunk, tiling.threads
        reducing = scratch_words(problem.form, columns, threads, device.target.subgroup_size)
        words += tiling.tokens * (shared_room(columns, problem.form) + reducing)
    return words + shared_codebook_words(problem.format, device.target)


class _Workgroup(NamedTuple):
    threads: int
    tiles: int
    pieces: int
    per_unit: int  # how many a compute unit holds


_LIGHT = _Workgroup(256, 1, 2, 2), _Workgroup(256, 1, 4, 4)  # for few registers


def _share(problem: Problem, tiles: int, tokens: int, resident: int) -> int:
    """The fewest strips with which all workgroups run in a whole number of waves."""
    strips = [ceil_div(each, tiles) for each in (problem.tiles, *problem.beside)]
    token_tiles = ceil_div(problem.tokens, tokens)
    least = max(_LEAST_GROUPS, ceil_div(sum(strips) * token_tiles, _MOST_SHARE))
    groups = least + -least % resident
    shares = range(1, _MOST_SHARE + 1)
    fitting = (s for s in shares if token_tiles * sum(ceil_div(n, s) for n in strips) <= groups)
    return next(fitting, _MOST_SHARE)


def _fitted(device: Device, problem: Problem, wanted: _Workgroup) -> Tiling:
    """`wanted` with its share of the rows, cut down to the device's limits and the work at hand."""
    # More than four tokens go to several workgroups. All but one find the weights in the cache.
    tokens = min(power_of_two(problem.tokens), 4)
    pieces = min(wanted.pieces, max(1, problem.format.chunk // (2 * GROUP)))
    resident = wanted.per_unit * device.capabilities.compute_units
    share = _share(problem, wanted.tiles, tokens, resident)
    busy = max(power_of_two(share * problem.chunks) * pieces * TILE_ROWS, _LEAST_THREADS)
    threads = min(wanted.threads, busy, power_of_two(roomy_workgroup(device) + 1) // 2)
    stages = tokens == 1 and not problem.is_staged
    best = Tiling(tokens, threads // pieces // TILE_ROWS, wanted.tiles, pieces, share, stages)
    for tiling in _thriftier(best):
        if 4 * _shared_words(device, problem, tiling) <= device.target.shared_bytes:
            break
    return tiling


def _thriftier(tiling: Tiling) -> Iterator[Tiling]:
    """A tiling, and then ones that give up more and more to save shared memory."""
    yield tiling
    if tiling.threads > _MANY_THREADS:
        yield tiling._replace(slices=tiling.slices // 2)
    tiling = tiling._replace(stages=False)
    yield tiling
    while tiling.share > 1 or tiling.threads > _LEAST_THREADS:
        if tiling.share > tiling.slices or tiling.threads <= _LEAST_THREADS:
            tiling = tiling._replace(share=ceil_div(tiling.share, 2))
        else:
            tiling = tiling._replace(slices=tiling.slices // 2)
        yield tiling


def cpu_tilings(device: Device, tokens: int, weights: int) -> list[Tiling]:
    """The 16 rows of a tile are the SIMD lanes, so there is one slice."""
    most = 8 if device.capabilities.simd_registers > 8 else 8 // weights
    usual = tokens if tokens <= 2 else 4 if tokens <= 4 else most
    return [Tiling(n, 1) for n in dict.fromkeys([usual, *(2, 4, 8) * (usual > 1)])]


def _for_one_token(device: Device, problem: Problem) -> list[_Workgroup]:
    format, weights = problem.format, problem.weights
    share = _share(problem, 1, 1, device.capabilities.compute_units)
    columns, words = problem.chunks * format.chunk, weights * format.chunk_words
    is_short = weights == 1 and share <= _SHORT_SHARE and columns <= _SHORT_ROW
    # An invocation should have about as many words in flight, whatever the format.
    is_whole = format.chunk < 8 * GROUP or words <= _WHOLE_WORDS
    pieces = 1 if is_whole else 4 if weights == 2 and shares_code(format, 4) else 2
    is_light = words <= _FEW_WORDS and format.chunk < 4 * GROUP
    tiles = 2 if is_light and share > 1 and not is_short else 1
    sizes = _MOST_THREADS, _MANY_THREADS
    sizes = sizes[::-1] if is_short or words > _MOST_WORDS * pieces else sizes
    usual = [_Workgroup(threads, tiles, pieces, 1) for threads in sizes]
    return [*usual, _Workgroup(512, 1, 1, 1), _Workgroup(512, 1, 2, 2), *_LIGHT]


def _for_several_tokens(device: Device, problem: Problem) -> list[_Workgroup]:
    tiles = 2 // problem.weights
    large, small = _Workgroup(512, tiles, 2, 1), _Workgroup(256, tiles, 2, 2)
    usual = large if problem.tokens <= 4 else small
    if problem.tokens > 2 and device.capabilities.profile.registers <= _FEW_REGISTERS:
        usual = _LIGHT[problem.weights - 1]
    elif 2 < problem.tokens <= 4 and problem.weights == 1:
        usual = large._replace(pieces=4)
    return [usual, large, small, small._replace(pieces=1), *_LIGHT]


def _wants_small_workgroups(device: Device, problem: Problem) -> bool:
    """Whether many small workgroups, which keep more invocations resident, beat a few large ones.

    That takes a launch of several waves, as for a model's logits. With nothing to decode, the large
    ones have too few loads in flight. A lookup for every weight, or a second token's activations,
    leaves them waiting for those.
    """
    format, wave = problem.format, max(device.capabilities.compute_units, _LEAST_GROUPS)
    is_long = problem.tokens <= 2 and problem.weights == 1 and problem.tiles > _MOST_SHARE * wave
    looks_up = format.codebook_words or (format.planes and format.chunk_words > _WHOLE_WORDS)
    return is_long and bool(format.dense or looks_up or problem.tokens == 2)


def tilings(device: Device, problem: Problem) -> list[Tiling]:
    """Those worth timing, the default first."""
    if device.capabilities.simd_registers:
        return cpu_tilings(device, problem.tokens, problem.weights)
    workgroups = (_for_one_token if problem.tokens == 1 else _for_several_tokens)(device, problem)
    found = [_fitted(device, problem, each) for each in workgroups]
    if _wants_small_workgroups(device, problem):
        tiles = 2 if shared_codebook_words(problem.format, device.target) else 1  # share its copy
        small = _fitted(device, problem, _Workgroup(256, tiles, 1, 1))
        found.insert(0, small._replace(share=1, stages=False, interleaves=True))
    return list(dict.fromkeys(found))
