"""The kernel that rotates pairs of channels, and its fusions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Formula, Reader, Strided, Writer
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.terms import Call, Input
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.layout import Shape
from anygpu._core.operator import Operator
from anygpu._ops.map.creation import as_term
from anygpu._ops.map.elementwise import Elementwise
from anygpu._ops.map.fusion import Fusable, Loading
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    f32,
    fma,
    global_id,
    helper,
    i32,
    local_id,
    rsqrt,
    select,
    struct,
    u32,
    workgroup_size,
    workgroup_sum,
)
from anygpu.lang._target import MAX_BUFFERS
from anygpu.nn._norm import RmsNorm


def _rotated(x: float, cosine: float, partner: float, sine: float) -> float:
    return fma(x, cosine, partner * sine)


def _rotated_back(x: float, cosine: float, partner: float, sine: float) -> float:
    return _rotated(x, cosine, -partner, sine)


@struct
class _Norm:
    """An RMS norm of each head, and the epilogue that it had."""

    eps: f32
    weight: Strided | None
    finish: Formula

    def apply(self, values: Vector[float], factor: float, row: int, column: int) -> Vector[float]:
        values = values * factor
        if self.weight is not None:
            values *= Vector(self.weight.load([column], len(values)))
        return Vector(self.finish.evaluate(row, column, len(values), [values], ()))


@struct
class _Heads:
    """A row for each head of each token."""

    x: Reader
    norm: _Norm | None
    rows: i32
    size: i32
    width: Const[int]

    @helper
    def norm_factor(self, row: int) -> float:
        if self.norm is None:
            return 1.0
        squares, own = 0.0, local_id(0) * self.width
        for start in range(0, self.size, workgroup_size(0) * self.width):
            if start + own < self.size:
                values = self.x.load(row, start + own, self.width)
                squares += sum(values * values)
        return rsqrt(workgroup_sum(squares, workgroup_size(0)) / f32(self.size) + self.norm.eps)

    def load(self, row: int, column: int, factor: float) -> Vector[float]:
        values = self.x.load(row, column, self.width)
        return values if self.norm is None else self.norm.apply(values, factor, row, column)


@ProbedKernel
def _rope(
    out: Writer,
    x: _Heads,
    table: Buffer[f32],
    heads: i32,
    positions: i32,
    first_token: i32,
    offset: i32,
    pairs: i32,
    interleaved: Const[bool],
    backward: Const[bool],
) -> None:
    row, width = min(global_id(1), x.rows - 1), x.width
    factor = x.norm_factor(row)
    if global_id(1) >= x.rows:
        return
    token, head = divmod(u32(row), u32(heads))
    cosines = i32((token + u32(first_token)) % u32(positions)) * 2 * pairs
    for start in range(0, x.size, workgroup_size(0) * width):
        column = start + local_id(0) * width
        if column < x.size:
            values, channel = x.load(row, column, factor), column - offset
            if 0 <= channel < 2 * pairs:
                if interleaved and width > 1:
                    partners = Vector(values[i ^ 1] for i in range(width))
                else:
                    across = select(channel < pairs, channel + pairs, channel - pairs)
                    partners = x.load(
                        row, offset + (channel ^ 1 if interleaved else across), factor
                    )
                cosine = table.load(cosines + channel, width)
                sine = table.load(positions * 2 * pairs + cosines + channel, width)
                turn = _rotated_back if backward else _rotated
                values = Vector(map(turn, values, cosine, partners, sine))
            out.store(i32(token), i32(head) * x.size + column, values)


@dataclass(eq=False)
class Rope(Loading):
    """Its output has a row for each token, so that it can go to the slots of a cache."""

    shape: Shape
    table: Array
    first_token: int  # counted through all axes before the heads
    offset: int
    interleaved: bool
    backward: bool
    norm: RmsNorm | None = None  # which takes `x` first

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-2])

    def operands(self) -> list[Storage]:
        own = [self.table._storage, *terms.storages(self.x)]
        if self.norm is None:
            return own
        weights = [] if self.norm.weight is None else [self.norm.weight._storage]
        return own + weights + terms.storages(self.norm.output.term)

    def commands(self) -> Iterable[Command]:
        device, (heads, size), pairs = self.table.device, self.shape[-2:], self.table.shape[-1] // 2
        width = math.gcd(
            fused_io.WIDEST, size, self.offset, 2 * pairs if self.interleaved else pairs
        )
        norm = None
        if self.norm is not None:
            weight = None if self.norm.weight is None else fused_io.strided(self.norm.weight)
            norm = _Norm(self.norm.eps, weight, self.norm.writer().formula)
            width = math.gcd(width, norm.finish.width)
        if device.capabilities.simd_registers:
            width, workgroup = 1, (device.target.subgroup_size or 16, 1)
        else:
            across = 16 if size <= 16 * width else 32
            workgroup = (across, 128 // across)
        rows, x = self.rows * heads, fused_io.reader(self.x, self.shape, len(self.shape) - 1)
        yield _rope(
            *(self.writer(), _Heads(x, norm, rows, size, width), self.table, heads),
            *(math.prod(self.table.shape[1:-1]), self.first_token, self.offset, pairs),
            *(self.interleaved, self.backward),
            threads=(1, rows),
            workgroup=workgroup,
            work=16 * rows * size,
        )


def _follows_product(graph: Graph, reader: Operator) -> bool:
    """Whether its input comes, perhaps through elementwise work, from such as a linear layer."""
    producers = (graph.producer(storage, reader) for storage in reader.reads())
    return any(
        isinstance(reader, Rope) and _follows_product(graph, producer)
        if isinstance(producer, Elementwise)
        else isinstance(producer, Fusable)
        and not isinstance(producer, RmsNorm)
        and producer.gives_partners()
        for producer in producers
    )


@rule(Rope, Stage.INLINE)
def _leave_to_epilogue(graph: Graph, rope: Rope) -> bool:
    """Where partners are neighbours, the kernel that computes them can also rotate them."""
    made, table = rope.output.array, rope.table
    whole = rope.output.fills_storage and table.shape[-1] == made.shape[-1]
    if not (
        rope.interleaved and whole and isinstance(rope.x, Input) and _follows_product(graph, rope)
    ):
        return False
    cosine, sine = (
        as_term(t[..., None, :], made.shape, dtypes.float32, made.device) for t in table
    )
    operands = rope.x, cosine, replace(rope.x, swapped=True), sine
    term = Call(_rotated_back if rope.backward else _rotated, operands, made.dtype)
    graph.replace(rope, Elementwise(replace(rope.output, term=term)))
    return True


def _with_norm(graph: Graph, rope: Rope) -> Rope | None:
    if rope.norm is not None or not isinstance(rope.x, Input):
        return None
    x = rope.x.array
    norm = graph.sole_producer(x._storage, rope)
    if not isinstance(norm, RmsNorm) or norm.shape[-1] != x.shape[-1]:
        return None
    made, term = norm.output, terms.reshaped(norm.x, x.shape)
    whole = made.fills_storage and x._layout.is_dense and x.size == made.array.size
    if term is None or not whole or x.dtype != made.array.dtype or terms.has_swaps(made.term):
        return None
    fused = replace(rope, x=term, norm=norm, options=(*rope.options, *norm.options))
    fits = len(fused.operands()) + fused.output.buffer_count() <= MAX_BUFFERS
    return fused if fits and fused.output.array._storage not in fused.operands() else None


@rule(Rope, Stage.LOAD)
def _take_over_norm(graph: Graph, rope: Rope) -> bool:
    fused = _with_norm(graph, rope)
    if fused is not None:
        graph.replace(rope, fused)
    return fused is not None
