"""Operators that take over the elementwise work around them, as prologues and epilogues."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Writer
from anygpu._compiler.inlining import inline_producer
from anygpu._compiler.nodes import Producer
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.splitting import widest_axis
from anygpu._compiler.terms import Input, Output, Result, Term
from anygpu._ops.map.elementwise import Elementwise, strided_arrays
from anygpu._runtime.launcher import binding_limit
from anygpu._runtime.masking import currently_off
from anygpu._runtime.storage import Storage
from anygpu.lang._target import MAX_BUFFERS


@dataclass(eq=False)
class Fusable(Producer):
    """An operator whose kernel ends in an epilogue, and so can take over elementwise work."""

    options: tuple[str, ...] = field(default_factory=currently_off.get, kw_only=True)

    @property
    def rows(self) -> int:
        """How many rows its kernel sees in the output."""
        raise NotImplementedError

    def operands(self) -> list[Storage]:
        """What it reads apart from the epilogue; one for each buffer that its kernel binds."""
        raise NotImplementedError

    def reserved_buffers(self) -> int:
        """How many more its kernels may bind, such as for scratch."""
        return 0

    def gives_partners(self) -> bool:
        """Whether its kernel can supply the neighbouring column of each pair."""
        return False

    def joined(self, other: Fusable) -> Self | None:
        """One operator that computes both results, its own first, if there is one."""
        return None

    def reads(self) -> Iterable[Storage]:
        return self.operands() + self.output.reads()

    def writer(self) -> Writer:
        split = fused_io.row_axes(self.output.shape, self.rows)
        assert split is not None
        return fused_io.writer(self.output, split)


@dataclass(eq=False)
class Loading(Fusable):
    """One that reads `x` through a prologue, so that `jit` can compute it in place."""

    x: Term


def inline_operand(graph: Graph, operator: Fusable, term: Term) -> Term | None:
    """For a prologue: `term`, an operand of `operator`, with one input computed in place."""
    fused = inline_producer(graph, operator, term, _spare_buffers(operator, operator.output))
    if fused is None or terms.has_swaps(fused):
        return None
    arrays = [leaf.array for leaf in terms.inputs(fused)]
    clashes = any(array._storage is operator.output.array._storage for array in arrays)
    return None if clashes or (arrays and widest_axis(arrays) is not None) else fused


@rule(Loading, Stage.LOAD)
def _compute_while_loading(graph: Graph, operator: Loading) -> bool:
    x = inline_operand(graph, operator, operator.x)
    if x is not None:
        graph.replace(operator, replace(operator, x=x))
    return x is not None


def _spare_buffers(operator: Fusable, output: Output) -> int:
    used = len(operator.operands()) + operator.reserved_buffers() + output.buffer_count()
    return MAX_BUFFERS - used


def _absorb(term: Term, producer: Fusable, index: int) -> Term | None:
    """`term` with its reads of the producer's array turned into the kernel's result `index`."""
    made = producer.output
    if not made.fills_storage or not isinstance(made.term, Result):
        return None

    def change(leaf: Input | Result) -> Term | None:
        if isinstance(leaf, Result) or leaf.array._storage is not made.array._storage:
            return leaf
        same = leaf.array.nbytes == made.array.nbytes and leaf.array._layout.is_dense
        if not same or leaf.array.dtype != made.array.dtype:
            return None
        if leaf.swapped and not producer.gives_partners():
            return None
        return Result(index, made.array.dtype, leaf.swapped)

    absorbed = terms.substituted(term, change)
    gathered = absorbed is not None and made.array._storage in terms.storages(absorbed)
    return None if gathered else absorbed


def _can_finish(producer: Fusable, output: Output) -> bool:
    split = fused_io.row_axes(output.shape, producer.rows)
    operands = producer.operands()
    limit = binding_limit(output.array.device)
    return (
        split is not None
        and (split < len(output.shape) or not terms.has_swaps(output.term))
        and (
            output.rows is None
            or output.rows.size == producer.rows
            or (split > 1 and math.prod(output.shape[split:]) % fused_io.WIDEST == 0)
        )
        and output.array._storage not in operands
        and _spare_buffers(producer, output) >= 0
        and all(array._binding().size <= limit for array in strided_arrays(output))
    )


@rule(Elementwise, Stage.STORE)
def _finish_in_producer(graph: Graph, operator: Elementwise) -> bool:
    producers = [
        graph.sole_producer(storage, operator) for storage in dict.fromkeys(operator.reads())
    ]
    fused: Fusable | None = None
    count, output = 0, operator.output
    for producer in producers:
        if not isinstance(producer, Fusable):
            continue
        both = producer if fused is None else fused.joined(producer)
        term = None if both is None else _absorb(output.term, producer, count)
        if both is not None and term is not None and _can_finish(both, replace(output, term=term)):
            fused, count, output = both, count + 1, replace(output, term=term)
    if fused is not None:
        graph.replace(operator, replace(fused, output=output))
    return fused is not None
