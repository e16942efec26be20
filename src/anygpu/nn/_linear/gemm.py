"""Packed weights times many tokens, as operators over the one GEMM."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Writer
from anygpu._compiler.terms import Call, Input, Output, identity
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.operator import derive_once
from anygpu._integers import ceil_div
from anygpu._ops.gemm import kernel, tiler
from anygpu._ops.gemm.inner_products import Fma, InnerProduct
from anygpu._ops.gemm.kernel import Job, Work
from anygpu._ops.gemm.matmul_tiles import Tile
from anygpu._ops.gemm.matrix_units import Int8Tiles, MatrixUnits
from anygpu._ops.gemm.offers import Chunks, Offer, packed_offers
from anygpu._ops.gemm.scaled_products import HalfDots, Int8Dots
from anygpu._ops.gemm.tiler import Bounds, Plan, Sizes
from anygpu._ops.map import elementwise
from anygpu._ops.map.creation import zeros
from anygpu._ops.trials import time_tilings
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel, binding_limit
from anygpu._runtime.tuning import tuned
from anygpu.lang import (
    Buffer,
    Const,
    f32,
    global_id,
    group_id,
    helper,
    i32,
    struct,
)
from anygpu.lang._target import Target
from anygpu.nn._linear.loaders import Tokens, packed_work
from anygpu.nn._linear.operator import ROUNDING_LIMIT, MatVec, Product, may_round, staged_form
from anygpu.nn._linear.staging import Form, Staged
from anygpu.quant._format import GROUP, Format
from anygpu.quant._packed_array import PackedArray
from anygpu.quant._tiles import Tiles

_MOST_SPLITS = 16


@struct
class _Shard(Job):
    """One binding's rows. Workgroups are laid out as (tile of tokens, tile of rows, split of K)."""

    outs: tuple[Writer, ...]  # with split-K one for each weight, whose rows are (split, token)
    weights: tuple[Tiles, ...]
    x: Staged
    first_row: i32
    tokens: i32
    depth: i32
    span: i32
    width: Const[int]

    @helper
    def work(self, inner: InnerProduct) -> Work:
        tokens = Tokens(self.x, group_id(0) * inner.tile.rows, self.tokens)
        depths = group_id(2) * self.span, min((group_id(2) + 1) * self.span, self.depth)
        return packed_work(inner, self.weights, tokens, depths, self, self.width)

    def _place(self, token: int, row: int) -> tuple[int, int]:
        return group_id(2) * self.tokens + token, self.first_row + row

    def preloaded(self, token: int, row: int, count: int) -> _Shard:
        place = self._place(token, row)
        return replace(self, outs=tuple(out.preloaded(*place, count) for out in self.outs))

    def store(self, token: int, row: int, *results: Any) -> None:
        each = [results] if len(self.outs) == 1 else [[result] for result in results]
        for out, own in zip(self.outs, each, strict=True):
            out.store(*self._place(token, row), *own)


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


def _commands(product: Product, x: Staged, plan: Plan) -> Iterator[Command]:
    weight, inner, device, tokens = product.weights[0], plan.inner, product.x.device, product.rows
    rows, count, chunk = weight.shape[0], len(product.weights), weight._format.chunk
    depth = weight._chunks * chunk
    span = plan.span(depth, chunk)
    splits, width = ceil_div(depth, span), math.gcd(rows, fused_io.WIDEST)
    writers, partials = [product.writer()], []
    if splits > 1:
        partials = [allocate((splits, tokens, rows), dtypes.float32, device) for _ in range(count)]
        writers = [fused_io.writer(Output.plain(each), 2) for each in partials]
    for first_row, shards, work in product._shards():
        columns = ceil_div(shards[0].rows * count, inner.tile.columns)
        yield kernel.matmul(
            _Shard(tuple(writers), shards, x, first_row, tokens, depth, span, width),
            inner,
            groups=(ceil_div(tokens, inner.tile.rows), columns, splits),
            workgroup=inner.threads,
            work=work,
        )
    if partials:
        arguments = (product.writer(), tuple(partials), tokens, rows, splits, width)
        yield add_splits(*arguments, threads=(rows // width, tokens))


def _inner_product(target: Target, format: Format, form: Form) -> InnerProduct | None:
    """The quickest kind that takes activations in this form. Its tile is yet to be chosen."""
    tile, lanes, (segments, offsets) = Tile(0, 0, 0), target.subgroup_size, format.segments
    if form is Form.FLOAT16:
        return MatrixUnits(tile, target.matrix, lanes) if target.matrix and target.float16 else None
    if form is Form.FLOAT32:
        return Fma(tile)
    if form is not Form.INT8:
        return HalfDots(tile, segments, offsets)
    if target.matrix and target.int8_matrix in (GROUP // 2, GROUP):
        return Int8Tiles(tile, (*target.matrix[:2], target.int8_matrix), lanes, segments, offsets)
    return Int8Dots(tile, segments, offsets)


def offers(device: Device, format: Format, form: Form) -> list[Offer]:
    """There are none for float16 unless the device has matrix units that fit."""
    target, chunks = device.target, Chunks(format.chunk, format.chunk_words)
    for each in (target, replace(target, int8_matrix=0)):
        kind = _inner_product(each, format, form)
        if kind and (found := packed_offers(device, kind, chunks)):
            return found
    return []


def packed_plans(
    device: Device, format: Format, form: Form, sizes: Sizes, bounds: Bounds
) -> list[Plan]:
    """Weighed once in a trace, since a model's layers repeat the same few problems."""
    key = "plans", device.capabilities, format, form, sizes, bounds
    return derive_once(
        key, [], lambda: tiler.plans(device, offers(device, format, form), sizes, bounds)
    )


def _plans(product: Product, form: Form) -> list[Plan]:
    weight, device, tokens = product.weights[0], product.x.device, product.rows
    format, rows = weight._format, weight.shape[0]
    sizes = Sizes(1, tokens, rows * len(product.weights), weight._chunks * format.chunk)
    most = min(_MOST_SPLITS, binding_limit(device) // (4 * tokens * rows))
    return packed_plans(device, format, form, sizes, Bounds(most, unit=format.chunk))


@dataclass(eq=False)
class StagedMatMul(MatVec):
    """Its activations are staged as the GEMV's are, whose tiling the search tries too."""

    def _tilings(self) -> list[Any]:
        rounds_weights = self.form is Form.PAIRS and self.weights[0]._format.dense  # no GEMV does
        return _plans(self, self.form) + super()._tilings()[: not rounds_weights]

    def _tiled(self, tiling: Any) -> Iterable[Command]:
        if not isinstance(tiling, Plan):
            return super()._tiled(tiling)
        commands: list[Command] = []
        x = self._in_memory(self._source(), commands)
        return [*commands, *_commands(self, x, tiling)]


@dataclass(eq=False)
class MatMul(Product):
    """On matrix units. `x` is float16, contiguous and padded to whole chunks."""

    def _tilings(self) -> list[Any]:
        return _plans(self, Form.FLOAT16)

    def _tiled(self, tiling: Plan) -> Iterable[Command]:
        return _commands(self, staged_float16(self.x), tiling)


def takes_matrix_units(device: Device, format: Format) -> bool:
    key = "takes matrix units", device.capabilities, format
    return derive_once(key, [], lambda: bool(offers(device, format, Form.FLOAT16)))


def staged_float16(x: Array) -> Staged:
    return Staged(fused_io.as_buffer(x), x.shape[1] // 2, Form.FLOAT16, False, header=False)


def _float16_tiles_pay(x: Array, weight: PackedArray) -> bool:
    """Tiles of f16 do, unless the search has found int8, or registers, faster on this driver."""
    device, format = x.device, weight._format

    def alone(choice: str) -> tuple[Iterable[Command], Array]:
        output, padded = Output.plain(x), weight._chunks * format.chunk
        product: Product = StagedMatMul(output, (weight,), x, staged_form(weight, True, True))
        if choice == "float16 tiles":
            product = MatMul(output, (weight,), allocate((len(x), padded), dtypes.float16, device))
        return product._alone(product._tilings()[0])

    problem = f"inner product of {len(x)} x {weight.shape[1]} to {weight.shape[0]} {weight.type}"
    trial = partial(time_tilings, alone, limit=ROUNDING_LIMIT)
    return tuned(device, problem, ("float16 tiles", "staged"), trial) == "float16 tiles"


def as_float16(x: Array, padded: int) -> Array:
    """Under `jit`, whatever makes `x` writes these instead.

    What is too large becomes infinite, and so shows in the result. Clamping would hide it.
    """
    term = Call(identity, (Input(x),), dtypes.float16)
    if padded == x.shape[1]:
        return elementwise.evaluate("linear", term, x.shape, x.device)
    result = zeros((x.shape[0], padded), dtype=dtypes.float16, device=x.device)
    elementwise.write("linear", Output(result[:, : x.shape[1]], term))
    return result


def tiled_product(output: Output, weight: PackedArray, x: Array, fast: bool) -> Product:
    """The operator for many tokens, with the inner product that suits the device."""
    format = weight._format
    if (
        may_round(weight, fast)
        and takes_matrix_units(x.device, format)
        and _float16_tiles_pay(x, weight)
    ):
        padded = weight._chunks * format.chunk
        key = ("halves", x._identity(), padded)
        return MatMul(
            output, (weight,), derive_once(key, [x._storage], lambda: as_float16(x, padded))
        )
    return StagedMatMul(output, (weight,), x, staged_form(weight, fast, True))
