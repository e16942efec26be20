"""The linear layer: its checks, the choice of kernel, and its fusions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import sub
from typing import Any, Self

import numpy as np

from anygpu._array import dtypes, elementwise, hooks
from anygpu._array.array import Array, allocate
from anygpu._array.creation import zeros
from anygpu._array.fast_paths import drawn, fast_path
from anygpu._array.fusion import Fusable
from anygpu._array.jit import jit
from anygpu._array.terms import Call, Input, Output, Result
from anygpu._graph.operator import apply, derive_once
from anygpu._graph.rewrite import Graph, Stage, rule
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command, binding_limit, device_of
from anygpu._runtime.storage import Storage
from anygpu._runtime.tuning import tuned
from anygpu.lang import clamp, isnan, select
from anygpu.lang._target import MAX_BUFFERS
from anygpu.nn._checking import Precision, check_floats, is_fast
from anygpu.nn._linear import matmul, matvec, staging
from anygpu.nn._linear.trials import time_tilings
from anygpu.nn._norm import RmsNorm, rms_norm
from anygpu.quant._format import Format
from anygpu.quant._loading import from_bytes
from anygpu.quant._packed import PackedArray
from anygpu.quant._samples import random_blocks
from anygpu.quant._tiles import TILE_ROWS, Tiles

_LARGEST_HALF = 65504.0
STAGING_ROOM = 512  # words; shared arrays come in multiples, to bound the variants
MOST_TURNS = 4  # of `Source`; with more, the registers no longer hold two workgroups
OWN_STAGING_TILES = 16  # for each compute unit; past this, a launch that stages once is cheaper


@dataclass(eq=False)
class Product(Fusable):
    """`x @ weight.T` for one weight or two, whose results then meet in the store hook."""

    weights: tuple[PackedArray, ...]
    x: Array

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    def operands(self) -> list[Storage]:
        return [self.x._storage, *(weight._parts[0].data._storage for weight in self.weights)]

    def gives_partners(self) -> bool:
        return True

    def _kind(self) -> Any:
        return type(self), self.x._identity(), self.weights[0].type, self.weights[0].shape

    def joined(self, other: Fusable) -> Self | None:
        if isinstance(other, Product) and len(self.weights) == 1 and self._kind() == other._kind():
            return replace(self, weights=self.weights + other.weights)
        return None

    def _parts(self) -> Iterator[tuple[int, tuple[Tiles, ...], float]]:
        """The first row, the tiles and the work of each binding's worth of rows."""
        for parts in zip(*(weight._parts for weight in self.weights), strict=True):
            tiles = tuple(map(PackedArray._tiles, self.weights, parts))
            yield parts[0].first_row, tiles, 2.0 * self.x.size * parts[0].rows * len(parts)

    def _tilings(self) -> list[Any]:
        """Those worth trying, the default first."""
        raise NotImplementedError

    def _tiled(self, tiling: Any) -> Iterable[Command]:
        raise NotImplementedError

    def _alone(self, tiling: Any) -> tuple[Iterable[Command], Array]:
        """The same product on arrays of its own, since under `jit` the real ones have no values."""
        weight, device = self.weights[0], self.x.device
        result = allocate((self.rows, weight.shape[0]), dtypes.float32, device)
        each = [Result(i, dtypes.float32) for i in range(len(self.weights))]
        output = Output(result, Call(sub, tuple(each), result.dtype) if each[1:] else each[0])
        own: dict[str, Any] = {
            name: drawn(device, *value.shape, dtype=value.dtype)
            for name, value in vars(self).items()
            if isinstance(value, Array)
        }
        return replace(self, output=output, **own)._tiled(tiling), result

    def commands(self) -> Iterable[Command]:
        weight, count = self.weights[0], len(self.weights)
        rows, columns = weight.shape
        problem = (
            f"{type(self).__name__} of {self.rows} x {columns} to {count} x {rows} {weight.type}"
        )
        trial = partial(time_tilings, self._alone)
        return self._tiled(tuned(self.x.device, problem, self._tilings(), trial))


@dataclass(eq=False)
class MatVec(Product):
    rounded: bool
    norm_weight: Array | None = None
    eps: float | None = None

    def operands(self) -> list[Storage]:
        own = [] if self.norm_weight is None else [self.norm_weight._storage]
        return super().operands() + own

    def _kind(self) -> Any:
        return super()._kind(), self.rounded

    def _source(self) -> staging.Source:
        weight, columns = self.weights[0], self.x.shape[1]
        run = 4 if self.x.device.capabilities.simd_registers or not self.rounded else 8
        return staging.Source(
            hooks.strided(self.x),
            columns,
            weight._chunks * weight._format.chunk,
            None if self.norm_weight is None else hooks.strided(self.norm_weight),
            self.eps,
            self.rounded,
            run,
            columns % run == 0,
        )

    def _tilings(self) -> list[Any]:
        weight, device = self.weights[0], self.x.device
        tiles = -(-weight.shape[0] // TILE_ROWS)
        sizes = self.rows, tiles, weight._chunks, len(self.weights)
        usual = matvec.choose_tiling(device, weight._format, *sizes)
        return matvec.other_tilings(device, weight._format, usual)

    def _tiled(self, tiling: matvec.Tiling) -> Iterable[Command]:
        device, tokens, source = self.x.device, self.rows, self._source()
        tiles = -(-self.weights[0].shape[0] // TILE_ROWS)
        threads = tiling.threads
        codebook = matvec.shared_codebook_words(self.weights[0]._format, device.target)
        words = staging.staged_words(source.padded, self.rounded)
        room = words + -words % STAGING_ROOM
        own_staging = (
            tokens == 1
            and not device.capabilities.simd_registers
            and tiles <= OWN_STAGING_TILES * device.capabilities.compute_units
            and 4 * (room + codebook + 6 * threads) <= device.target.shared_bytes
        )
        if own_staging:
            turns = -(-source.padded // (threads * source.run))
            source.turns = min(turns, MOST_TURNS)
        staged = self._as_staged(source)
        if staged is None and not own_staging:
            pending: list[Command] = []
            staged = self._in_memory(source, pending)
            yield from pending
        token_tiles = -(-tokens // tiling.tokens)
        near = min(token_tiles, matvec.TOKEN_TILES)
        inputs = (None, source, room) if staged is None else (staged, None, 0)
        for first_row, parts, work in self._parts():
            yield matvec.matvec(
                *(self.writer(), parts, *inputs, first_row, tokens, tiling),
                groups=(
                    near,
                    -(-parts[0].rows // (TILE_ROWS * tiling.tiles)),
                    -(-token_tiles // near),
                ),
                workgroup=threads,
                work=work,
            )

    def _as_staged(self, source: staging.Source) -> matvec.Staged | None:
        """`x` itself, if the kernel can read it as it is."""
        x: Any = self.x
        plain = not self.rounded and self.eps is None and source.padded == source.columns
        if plain and x.dtype == dtypes.float32 and source.x.aligned == 4 and not source.x.origin:
            return matvec.Staged(x, x._layout.strides[0], False, False, header=False)
        return None

    def _in_memory(self, source: staging.Source, commands: list[Command]) -> matvec.Staged:
        """`x` as the kernel reads it. Products that share their activations stage them once."""
        norm = self.norm_weight is not None and self.norm_weight._identity(), self.eps
        key = ("staged", self.x._identity(), source.padded, self.rounded, norm)
        sources = [a._storage for a in (self.x, self.norm_weight) if a is not None]
        words = staging.staged_words(source.padded, self.rounded)
        staged = self._as_staged(source)
        return staged or derive_once(key, sources, lambda: self._stage(source, words, commands))

    def _stage(self, source: staging.Source, words: int, commands: list[Command]) -> matvec.Staged:
        device = self.x.device
        rows: Any = allocate((len(self.x), words), dtypes.uint32, device)
        threads = min(512 if source.padded > 256 * source.run else 256, device.target.max_workgroup)
        if device.capabilities.simd_registers:
            threads = device.target.subgroup_size or TILE_ROWS
        commands.append(
            staging.stage_tokens(rows, source, words, groups=len(self.x), workgroup=threads)
        )
        return matvec.Staged(rows, words, self.rounded, self.eps is not None)


@rule(MatVec, Stage.LOAD)
def _normalise_while_staging(graph: Graph, product: MatVec) -> bool:
    storage = product.x._storage
    norm = graph.producer(storage, product)
    if not isinstance(norm, RmsNorm) or product.eps is not None or not isinstance(norm.x, Input):
        return False
    layout = norm.x.array._layout.reshaped((norm.rows, norm.shape[-1]))
    if (
        layout is None
        or layout.shape != product.x.shape
        or not (norm.output.fills_storage and product.x._layout.is_dense)
        or not isinstance(norm.output.term, Result)
        or norm.output.array.dtype != dtypes.float32
        or norm.x.swapped
        or not all(isinstance(reader, MatVec) for reader in graph.readers(storage))
        or storage in product.output.reads()
        or product.output.array._storage in norm.operands()
        or len(product.operands()) + product.output.buffer_count() >= MAX_BUFFERS
    ):
        return False
    fused = replace(product, x=norm.x.array._view(layout), norm_weight=norm.weight, eps=norm.eps)
    graph.replace(product, fused)
    return True


@dataclass(eq=False)
class MatMul(Product):
    """`x` is float16, contiguous and padded to whole chunks."""

    def _tilings(self) -> list[Any]:
        weight, device = self.weights[0], self.x.device
        rows = weight.shape[0] * len(self.weights)
        usual = matmul.choose_tiling(device, weight._format, self.rows, rows, weight._chunks)
        return matmul.other_tilings(device, *usual, self.rows, weight._chunks)

    def _tiled(self, choice: tuple[matmul.Tiling, int]) -> Iterable[Command]:
        (tiling, splits), device, tokens = choice, self.x.device, self.rows
        rows, count = self.weights[0].shape[0], len(self.weights)
        writers, partials = (self.writer(),), []
        if splits > 1:
            partials = [
                allocate((splits, tokens, rows), dtypes.float32, device) for _ in self.weights
            ]
            writers = tuple(hooks.writer(Output.plain(part), 2) for part in partials)  # type: ignore[assignment]
        width = math.gcd(rows, hooks.WIDEST)
        for first_row, parts, work in self._parts():
            yield matmul.matmul(
                *(writers, parts, self.x, first_row, tokens, tiling, width, splits > 1),
                groups=(
                    -(-tokens // tiling.tokens),
                    -(-parts[0].rows * count // tiling.rows),
                    splits,
                ),
                workgroup=tiling.rows,
                work=work,
            )
        if partials:
            arguments = (self.writer(), tuple(partials), tokens, rows, splits, width)
            yield matmul.add_parts(*arguments, threads=(rows // width, tokens))


def _saturated(x: float) -> float:
    return select(isnan(x), x, clamp(x, -_LARGEST_HALF, _LARGEST_HALF))


def as_halves(x: Array, padded: int) -> Array:
    """Under `jit`, whatever makes `x` writes these instead."""
    term = Call(_saturated, (Input(x),), dtypes.float16)
    if padded == x.shape[1]:
        return elementwise.evaluate("linear", term, x.shape, x.device)
    result = zeros((x.shape[0], padded), dtype=dtypes.float16, device=x.device)
    elementwise.write("linear", Output(result[:, : x.shape[1]], term))
    return result


def _packed_product(x: Array, weight: PackedArray, result: Array, fast: bool) -> None:
    format, output, many = weight._format, Output.plain(result), x.shape[0] > matvec.FEW_TOKENS
    with _probe.verified(x.device, format, "many" if many else "few", "fast" if fast else "exact"):
        target = x.device.target
        if fast and target.matrix and many and format.name != "F32":
            padded = weight._chunks * format.chunk
            key = ("halves", x._identity(), padded)
            halves = derive_once(key, [x._storage], lambda: as_halves(x, padded))
            apply(MatMul(output, (weight,), halves))
        else:
            rounded = fast and target.int8_dot and not format.dense
            apply(MatVec(output, (weight,), x, rounded=rounded))


@fast_path("linear", limit=5e-4)  # the plain kernels do not round the activations
def _probe(device: Device, format: Format, tokens: str, precision: Precision) -> Array:
    rows, columns = 48, 512
    raw = random_blocks(format, np.random.default_rng(0), rows, columns)
    weight = from_bytes(raw, format.name, (rows, columns), device)
    if tokens == "many":
        return linear(drawn(device, 20, columns), weight, precision=precision)
    x = drawn(device, 1, columns)
    return jit(lambda: linear(rms_norm(x), weight, precision=precision))()


def linear(
    x: Array,
    weight: Array | PackedArray,
    bias: Array | None = None,
    *,
    precision: Precision = "exact",
) -> Array:
    """`x @ weight.T + bias`, with sums in float32.

    With packed weights, precision "fast" may round the factors to int8 or float16. They may also
    be a stack of matrices, with as many axes as `x`: each batch axis of `x` is then a multiple of
    theirs, and neighbours along it share a matrix, as heads do in grouped-query attention.
    """
    fast = is_fast("linear", precision)
    check_floats(
        "linear", x=x, bias=bias, weight=None if isinstance(weight, PackedArray) else weight
    )
    stacked = isinstance(weight, PackedArray) and len(weight.shape) > 2
    if not stacked and (len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]):
        raise ValueError(f"linear: x of shape {x.shape} does not go with weights of {weight.shape}")
    rows, columns = weight.shape[-2:]
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"linear: a bias of shape {bias.shape} does not go with {rows} outputs")
    if isinstance(weight, Array):
        result = x @ weight.T
    elif stacked:
        from anygpu.nn._experts.operator import batched_linear  # which builds on this module

        result = batched_linear(x, weight, precision)
    else:
        device = device_of("linear", [x._storage, weight._parts[0].data._storage])
        flat = x.reshape(-1, columns)
        result = allocate((flat.shape[0], rows), x.dtype, device)
        step = max(
            1, binding_limit(device) // (4 * max(rows, columns + 512, flat._layout.strides[0]))
        )
        for start in range(0, flat.shape[0], step):
            _packed_product(flat[start : start + step], weight, result[start : start + step], fast)
        result = result.reshape(*x.shape[:-1], rows)
    return result if bias is None else result + bias
