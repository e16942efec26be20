"""Normalisation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from anygpu._array import hooks, terms
from anygpu._array.array import Array, allocate
from anygpu._array.elementwise import Fusable, inline_operand
from anygpu._array.fast_paths import drawn, fast_path
from anygpu._array.hooks import Reader, Strided, Writer
from anygpu._array.terms import Input, Output, Term
from anygpu._graph.operator import apply
from anygpu._graph.rewrite import Graph, Stage, rule
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command, Kernel, device_of
from anygpu._runtime.storage import Storage
from anygpu.lang import (
    Const,
    Vector,
    f32,
    global_id,
    i32,
    local_id,
    rsqrt,
    workgroup_size,
    workgroup_sum,
)
from anygpu.nn._checking import check_floats


@Kernel
def _rms_norm(
    out: Writer,
    x: Reader,
    weight: Strided | None,
    eps: f32,
    rows: i32,
    columns: i32,
    width: Const[int],
) -> None:
    row, own, step = min(global_id(1), rows - 1), local_id(0) * width, workgroup_size(0) * width
    squares = 0.0
    for start in range(0, columns, step):
        if start + own < columns:
            values = x.load(row, start + own, width)
            squares += sum(values * values)
    factor = rsqrt(workgroup_sum(squares, workgroup_size(0)) / f32(columns) + eps)
    if global_id(1) < rows:
        for start in range(0, columns, step):
            if start + own < columns:
                values = x.load(row, start + own, width) * factor
                if weight is not None:
                    values *= Vector(weight.load([start + own], width))
                out.store(row, start + own, values)


@dataclass(eq=False)
class RmsNorm(Fusable):
    x: Term
    shape: tuple[int, ...]
    weight: Array | None
    eps: float

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def operands(self) -> list[Storage]:
        own = [] if self.weight is None else [self.weight._storage]
        return own + [leaf.array._storage for leaf in terms.inputs(self.x)]

    def commands(self) -> Iterable[Command]:
        device, columns = self.output.array.device, self.shape[-1]
        if device.capabilities.simd_registers:
            width, workgroup = 1, (device.target.subgroup_size or 16, 1)
        else:
            width, total = math.gcd(columns, hooks.WIDEST), min(256, device.target.max_workgroup)
            across = total if columns >= 256 * width else 32
            workgroup = (across, total // across)
        x = hooks.reader(self.x, self.shape, len(self.shape) - 1)
        weight = None if self.weight is None else hooks.strided(self.weight)
        yield _rms_norm(
            *(self.writer(), x, weight, self.eps, self.rows, columns, width),
            threads=(1, self.rows),
            workgroup=workgroup,
            work=8 * self.rows * columns,
        )


@rule(RmsNorm, Stage.LOAD)
def _compute_input_in_place(graph: Graph, norm: RmsNorm) -> bool:
    x = inline_operand(graph, norm, norm.x)
    if x is None:
        return False
    graph.replace(norm, replace(norm, x=x))
    return True


@fast_path("rms_norm")
def _probe(device: Device) -> Array:
    return rms_norm(drawn(device, 3, 1024))


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis."""
    check_floats("rms_norm", x=x, weight=weight)
    if x.ndim == 0 or (weight is not None and weight.shape != x.shape[-1:]):
        wanted = "no weight" if weight is None else f"a weight of shape {weight.shape}"
        raise ValueError(f"rms_norm: x of shape {x.shape} does not go with {wanted}")
    if not eps >= 0:
        raise ValueError(f"rms_norm: eps is {eps}, but must not be negative")
    result = allocate(x.shape, x.dtype, x.device)
    with _probe.verified(x.device):
        norm = RmsNorm(Output.plain(result), Input(x), x.shape, weight, eps)
    device_of("rms_norm", norm.operands())
    if result.size:
        apply(norm)
    return result
