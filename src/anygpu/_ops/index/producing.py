"""One kernel for operators whose outputs each come from a few inputs, such as pads and gathers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.terms import Input, Term
from anygpu._core.array import Array
from anygpu._core.layout import Shape
from anygpu._integers import ceil_div
from anygpu._ops.map.fusion import Fusable, inline_operand
from anygpu._ops.sizing import run_width, simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import Const, Vector, global_id, group_id, i32, local_id, struct, workgroup_size

_TURNS_ON_CPU = 64  # keeps the cost of starting a workgroup small


class Run(NamedTuple):
    """An invocation's `width` columns, within `reach` columns that all its SIMD lanes cover."""

    start: int
    lane: int
    width: int
    reach: int

    @property
    def column(self) -> int:
        return self.start + self.lane


@struct
class Source:
    """Computes the values at a place."""

    def block(self, row: int, run: Run) -> list[Vector[Any]]:
        """One vector for each of the neighbouring rows that an invocation takes."""
        raise NotImplementedError


@Kernel
def _produce(
    out: Writer,
    source: Source,
    blocks: i32,
    columns: i32,
    height: Const[int],
    width: Const[int],
    turns: Const[int],
) -> None:
    def produce(run: Run) -> None:
        if run.column < columns:
            for i, values in enumerate(source.block(global_id(1) * height, run)):
                out.store(global_id(1) * height + i, run.column, values)

    if global_id(1) < blocks:
        if turns == 1:
            produce(Run(global_id(0) * width, 0, width, width))
        else:
            lanes = workgroup_size(0)
            first = group_id(0) * turns * lanes
            for start in range(first, first + min(columns - first, turns * lanes), lanes):
                produce(Run(start, local_id(0), 1, lanes))


def produced(
    out: Writer, source: Source, rows: int, columns: int, device: Device, height: int = 1
) -> Command:
    lanes, blocks, work = simd_lanes(device), rows // height, 32 * rows * columns
    arguments = out, source, blocks, columns, height
    if lanes and columns >= lanes // 2:
        groups = (ceil_div(columns, lanes * _TURNS_ON_CPU), blocks)
        return _produce(*arguments, 1, _TURNS_ON_CPU, groups=groups, workgroup=lanes, work=work)
    width = run_width(device, columns)
    return _produce(*arguments, width, 1, threads=(columns // width, blocks), work=work)


class Operand(NamedTuple):
    """A term whose first `split` axes are rows. If it `fuses`, `jit` may compute it in place."""

    term: Term
    shape: Shape
    split: int
    fuses: bool = False

    @staticmethod
    def of(x: Array, split: int | None = None, fuses: bool = False) -> Operand:
        return Operand(Input(x), x.shape, x.ndim - 1 if split is None else split, fuses)

    def reader(self) -> Reader:
        return fused_io.reader(self.term, self.shape, self.split)


@dataclass(eq=False)
class Produced(Fusable):
    """Fills its output from the source that `make` builds of a reader for each input."""

    make: Callable[..., Source]
    inputs: tuple[Operand, ...]
    columns: int
    height: int = 1  # rows in a block; it divides their number

    @property
    def rows(self) -> int:
        return math.prod(self.output.shape) // self.columns

    def operands(self) -> list[Storage]:
        return [storage for operand in self.inputs for storage in terms.storages(operand.term)]

    def source(self) -> Source:
        return self.make(*(operand.reader() for operand in self.inputs))

    def commands(self) -> Iterable[Command]:
        device = self.output.array.device
        yield produced(self.writer(), self.source(), self.rows, self.columns, device, self.height)


@rule(Produced, Stage.LOAD)
def _compute_while_loading(graph: Graph, operator: Produced) -> bool:
    for index, operand in enumerate(operator.inputs):
        term = inline_operand(graph, operator, operand.term) if operand.fuses else None
        if term is not None:
            inputs = list(operator.inputs)
            inputs[index] = operand._replace(term=term)
            graph.replace(operator, replace(operator, inputs=tuple(inputs)))
            return True
    return False
