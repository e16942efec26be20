"""Experts with many tokens each, as operators over the one GEMM."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Writer
from anygpu._compiler.terms import Output
from anygpu._core.array import Array
from anygpu._core.operator import derive_once
from anygpu._integers import ceil_div
from anygpu._ops.gemm import kernel
from anygpu._ops.gemm.inner_products import InnerProduct
from anygpu._ops.gemm.kernel import Job, Work
from anygpu._ops.gemm.tiler import Bounds, Plan, Sizes
from anygpu._runtime.launcher import Command
from anygpu.lang import Const, group_id, struct
from anygpu.nn._experts.grouping import Batches
from anygpu.nn._experts.kernels import Pairs, Stack
from anygpu.nn._experts.products import BatchedMatVec, ExpertProduct
from anygpu.nn._linear.gemm import as_float16, packed_plans, staged_float16, takes_matrix_units
from anygpu.nn._linear.loaders import Tokens, packed_work
from anygpu.nn._linear.operator import is_tiled, may_round, staged_form
from anygpu.nn._linear.staging import Form, Staged
from anygpu.quant._packed_array import PackedArray

_UNEVEN = 1.3  # a tile should hold this many times the mean, or half the experts need two


@dataclass
class _Scatter:
    """Sends each of an expert's results to its pair's row."""

    out: Writer
    job: _Batched
    expert: int
    pair: Any = None

    def preloaded(self, position: int, row: int, count: int) -> _Scatter:
        return replace(self, pair=self.job.batches.pair(position))

    def store(self, position: int, row: int, *results: Any) -> None:
        self.out.store(self.pair, row, *self.job.stack.biased(self.expert, row, results))


@struct
class _Batched(Job):
    """A workgroup takes a tile of rows for a batch of pairs."""

    out: Writer
    stack: Stack
    pairs: Pairs
    batches: Batches
    x: Staged
    width: Const[int]

    def is_idle(self) -> bool:
        expert, first, end = self.batches.batch(group_id(0))
        return (first == end) | ~self.stack.answers_for(expert)  # type: ignore[return-value]

    def work(self, inner: InnerProduct) -> Work:
        expert, first, end = self.batches.batch(group_id(0))
        tokens = Tokens(self.x, first, end, lambda at: self.pairs.x_row(self.batches.pair(at)))
        weights, out = self.stack.matrices(expert), _Scatter(self.out, self, expert)
        depths = 0, weights[0].chunks * weights[0].format.chunk
        return packed_work(inner, weights, tokens, depths, out, self.width)


class _Tiled(ExpertProduct):
    def _plans(self, form: Form) -> list[Plan]:
        weight, device = self.weights[0], self.x.device
        (experts, rows, _), format = weight.shape, weight._format
        depth = weight._chunks * format.chunk
        pairs = math.ceil(_UNEVEN * self.ids.size / experts)
        sizes = Sizes(experts, pairs, rows * len(self.weights), depth)
        return packed_plans(device, format, form, sizes, Bounds(1))

    def _gemm(self, x: Staged, inner: InnerProduct, commands: list[Command]) -> list[Command]:
        rows, batches = self.weights[0].shape[1], self._batches(inner.tile.rows, commands)
        width = math.gcd(rows, fused_io.WIDEST)
        return commands + [
            kernel.matmul(
                *(_Batched(self.writer(), stack, self._pairs, batches, x, width), inner),
                groups=(batches.count, ceil_div(rows * len(self.weights), inner.tile.columns)),
                workgroup=inner.threads,
                work=work,
            )
            for stack, work in self._stacks()
        ]


@dataclass(eq=False)
class ExpertMatMul(_Tiled):
    """On matrix units. `x` is float16, contiguous and padded to whole chunks."""

    def _tilings(self) -> list[Any]:
        return self._plans(Form.FLOAT16)

    def _tiled(self, tiling: Plan) -> Iterable[Command]:
        return self._gemm(staged_float16(self.x), tiling.inner, [])


@dataclass(eq=False)
class ExpertStagedMatMul(_Tiled, BatchedMatVec):
    """For so many pairs without matrix units that it pays to decode weights to shared memory."""

    def _tilings(self) -> list[Any]:
        return self._plans(self.form)

    def _tiled(self, tiling: Any) -> Iterable[Command]:
        commands: list[Command] = []
        return self._gemm(self._in_memory(self._source(), commands), tiling.inner, commands)


def batched_product(
    output: Output, weight: PackedArray, x: Array, fast: bool, ids: Array, inputs: int
) -> ExpertProduct:
    """The operator for so many pairs that they are sorted by expert."""
    format, device = weight._format, x.device
    if may_round(weight, fast) and takes_matrix_units(device, format):
        padded = weight._chunks * format.chunk
        key = ("halves", x._identity(), padded)
        halves = derive_once(key, [x._storage], lambda: as_float16(x, padded))
        return ExpertMatMul(output, (weight,), halves, ids=ids, inputs=inputs)
    tiled = is_tiled(device, ids.size // weight.shape[0])
    kind = ExpertStagedMatMul if tiled else BatchedMatVec
    return kind(output, (weight,), x, staged_form(weight, fast, tiled), ids=ids, inputs=inputs)
