"""Adds each expert's bias to its results."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Reader, Strided, Writer
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.terms import Input, Result
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.map.fusion import Fusable
from anygpu._runtime.launcher import Command, Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import Const, Vector, global_id, i32
from anygpu.nn._experts.grouping import NO_EXPERT, Choices
from anygpu.nn._experts.products import ExpertProduct, fits


@Kernel
def _add_id(
    out: Writer,
    x: Reader,
    bias: Strided,
    choices: Choices,
    pairs: i32,
    columns: i32,
    width: Const[int],
) -> None:
    column, pair = global_id(0) * width, global_id(1)
    if column < columns and pair < pairs:
        expert, values = choices.expert(pair), x.load(pair, column, width)
        if expert != NO_EXPERT:
            values += Vector(bias.load([expert, column], width))
        out.store(pair, column, values)


@dataclass(eq=False)
class ExpertBias(Fusable):
    x: Array
    bias: Array
    ids: Array

    @property
    def rows(self) -> int:
        return self.ids.size

    def operands(self) -> list[Storage]:
        return [self.x._storage, self.bias._storage, self.ids._storage]

    def reserved_buffers(self) -> int:
        return 1

    def commands(self) -> Iterable[Command]:
        experts, columns = self.bias.shape
        width = (
            1 if self.x.device.capabilities.simd_registers else math.gcd(columns, fused_io.WIDEST)
        )
        x, choices = fused_io.reader(Input(self.x), self.x.shape, 2), Choices.of(self.ids, experts)
        arguments = (
            self.writer(),
            x,
            fused_io.strided(self.bias),
            choices,
            self.rows,
            columns,
            width,
        )
        yield _add_id(*arguments, threads=(columns // width, self.rows))


@rule(ExpertBias, Stage.INLINE)
def _add_in_product(graph: Graph, add: ExpertBias) -> bool:
    product = graph.sole_producer(add.x._storage, add)
    if (
        not isinstance(product, ExpertProduct)
        or product.biases[0] is not None
        or not isinstance(product.output.term, Result)
        or product.output.array._identity() != add.x._identity()
        or add.x.dtype != dtypes.float32
        or product.ids._identity() != add.ids._identity()
        or product.weights[0].shape[:2] != add.bias.shape
        or not fits(fused := replace(product, output=add.output, biases=(add.bias,)))
    ):
        return False
    graph.replace(add, fused)
    return True
