"""Normalisation. Sums are float32, and a variance is taken after subtracting the mean."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from anygpu._compiler import fused_io, terms
from anygpu._compiler.inlining import seen_as
from anygpu._compiler.rewrite import Graph, Stage, rule
from anygpu._compiler.splitting import bindable, widest_axis
from anygpu._compiler.terms import Input, Output
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.layout import Shape, axis_index
from anygpu._core.operator import Operator, apply
from anygpu._integers import ceil_div
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.index.views import moveaxis
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.elementwise import Elementwise
from anygpu._ops.map.fusion import Loading
from anygpu._ops.sizing import power_of_two, run_width, simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, device_of
from anygpu._runtime.storage import Storage
from anygpu.lang._target import MAX_BUFFERS
from anygpu.nn import _plain
from anygpu.nn._checking import check_floats
from anygpu.nn._dividing import Divisor, Padded
from anygpu.nn._norm_kernels import MOMENTS, Groups, NormKind, Rows, measure_parts, normalise

_MOST_IN_REGISTERS = 8  # vectors in the registers of one invocation
_MOST_PARTS = 256  # every part of a row reads the moments of them all
_CACHED_ON_CPU = 1 << 15  # values that a core passes over several times without leaving its cache
_LONGEST_ROW = 1 << 30


class _Plan(NamedTuple):
    workgroup: tuple[int, int]
    parts: int
    turns: int
    held: int


def _plan(device: Device, runs: int) -> _Plan:
    """How to cover a row of this many loads."""
    if lanes := simd_lanes(device):
        parts = min(ceil_div(runs, _CACHED_ON_CPU), _MOST_PARTS)
        return _Plan((lanes, 1), parts, ceil_div(runs, parts * lanes), 0)
    total, usual = min(256, device.target.max_workgroup), _MOST_IN_REGISTERS // 2
    widest = min(512, device.target.max_workgroup)
    if runs <= widest * _MOST_IN_REGISTERS:
        across = next(
            (n for n in (8, 32, 64, 128, 256) if n * usual >= runs and n < widest), widest
        )
        held = power_of_two(ceil_div(runs, across))
        return _Plan((across, max(1, total // across)), 1, held, held)
    turns = max(usual, ceil_div(runs, total * _MOST_PARTS))
    return _Plan((total, 1), ceil_div(runs, total * turns), turns, usual if turns == usual else 0)


@dataclass(eq=False)
class Norm(Loading):
    """Normalises over the last `axes` axes. With `group`, over that many rows of those together."""

    kind: ClassVar[NormKind]
    shape: Shape
    weight: Array | None
    eps: float
    bias: Array | None = None
    axes: int = 1
    group: int | None = None

    @property
    def _split(self) -> int:
        return len(self.shape) - self.axes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self._split])

    def operands(self) -> list[Storage]:
        own = [array._storage for array in (self.weight, self.bias) if array is not None]
        return own + terms.storages(self.x)

    def reserved_buffers(self) -> int:
        return int(self._arranged()[1].parts > 1)

    def gives_partners(self) -> bool:
        return self.group is None

    def _arranged(self) -> tuple[Rows, _Plan]:
        device = self.output.array.device
        count, columns = self.rows, math.prod(self.shape[self._split :])
        lanes = simd_lanes(device)
        width, groups = run_width(device, columns), None
        if self.group is not None:
            samples, channels = self.shape[:2]
            in_sample, plane = ceil_div(channels, self.group), Padded.of(columns, lanes or width)
            groups = Groups(Divisor.of(in_sample), self.group, channels, plane)
            count, columns = samples * in_sample, self.group * plane.length
        if columns > _LONGEST_ROW:
            raise ValueError(f"a norm covers at most 2**30 values, not {columns:,}")
        plan, x = _plan(device, columns // width), fused_io.reader(self.x, self.shape, self._split)
        return Rows(x, groups, count, columns, plan.turns, plan.held, width, self.kind), plan

    def commands(self, kept: Array | None = None) -> Iterable[Command]:
        """`kept` receives the input."""
        rows, plan = self._arranged()
        grid: dict[str, Any] = {
            "groups": (plan.parts, ceil_div(rows.count, plan.workgroup[1])),
            "workgroup": plan.workgroup,
            "work": 8 * rows.count * rows.columns,
        }
        parts = None
        if plan.parts > 1:
            shape = (rows.count, plan.parts, MOMENTS)
            parts = allocate(shape, dtypes.float32, self.output.array.device)
            yield measure_parts(parts, rows, **grid)
        learned = [None if a is None else fused_io.strided(a) for a in (self.weight, self.bias)]
        copy = None if kept is None else fused_io.writer(Output.plain(kept), self._split)
        yield normalise(self.writer(), copy, rows, parts, *learned, self.eps, **grid)


class RmsNorm(Norm):
    """Always over one axis and without a bias, so that a linear layer can take it over."""

    kind = "rms"


class CentredNorm(Norm):
    kind = "centred"


class LengthNorm(Norm):
    kind = "length"


@dataclass(eq=False)
class _SumAndNorm(Operator):
    """A norm that also stores its input, which it computes. Transformers want both."""

    norm: Norm
    total: Array
    options: tuple[str, ...] = ()

    def reads(self) -> Iterable[Storage]:
        return self.norm.reads()

    def writes(self) -> Iterable[Storage]:
        return [*self.norm.writes(), self.total._storage]

    def commands(self) -> Iterable[Command]:
        return self.norm.commands(self.total)


@rule(Norm, Stage.LAST)
def _keep_input(graph: Graph, norm: Norm) -> bool:
    if not isinstance(norm.x, Input):
        return False
    x = norm.x.array
    producer = graph.deferrable(x._storage, norm)
    if not isinstance(producer, Elementwise) or not producer.output.fills_storage:
        return False
    term = seen_as(producer.output, x) if x._layout.is_dense else None
    if term is None or x.nbytes != x._storage.size or not terms.is_plain(term):
        return False
    fused = replace(norm, x=term)
    written = {x._storage, norm.output.array._storage}
    arrays = [leaf.array for leaf in terms.inputs(term)]
    used = len(fused.operands()) + fused.reserved_buffers() + norm.output.buffer_count()
    if (
        terms.has_swaps(term)
        or not written.isdisjoint(fused.reads())
        or (arrays and widest_axis(arrays) is not None)
        or used >= MAX_BUFFERS
    ):
        return False
    graph.remove(producer)
    graph.replace(norm, _SumAndNorm(fused, x, options=norm.options))
    return True


@fast_path("norm")
def _probe(device: Device) -> Array:
    return rms_norm(drawn(device, 3, 1024))


def _run(
    name: str,
    norm: type[Norm],
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    axes: int = 1,
    group: int | None = None,
) -> Array:
    features = x.shape[x.ndim - axes :] if group is None else x.shape[1:2]
    if x.ndim < axes:
        raise ValueError(f"{name}: x of shape {x.shape} has fewer than {axes} axes")
    for role, array in (("weight", weight), ("bias", bias)):
        if array is not None and array.shape != features:
            raise ValueError(
                f"{name}: x of shape {x.shape} needs a {role} of shape {features}, "
                f"not {array.shape}"
            )
    if not eps >= 0:
        raise ValueError(f"{name}: eps is {eps}, but must not be negative")
    device = device_of(name, [a._storage for a in (x, weight, bias) if a is not None])
    if _plain.needs_plain(x, weight, bias):
        return _plain.norm(name, x, weight, bias, eps, axes, group)
    weight, bias = (a if a is None or a.ndim == 1 else a.reshape(-1) for a in (weight, bias))
    result = allocate(x.shape, x.dtype, device)
    with _probe.verified(device):
        for out, part in bindable(result, x, x.ndim - axes if group is None else 1):
            apply(norm(Output.plain(out), Input(part), part.shape, weight, eps, bias, axes, group))
    return result


@launch_cached
def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis."""
    check_floats("rms_norm", x=x, weight=weight)
    return _run("rms_norm", RmsNorm, x, weight, None, eps)


@launch_cached
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`.

    It covers the last axis, or as many last axes as `weight` or `bias` has.
    """
    check_floats("layer_norm", x=x, weight=weight, bias=bias)
    axes = max(1 if array is None else max(array.ndim, 1) for array in (weight, bias))
    return _run("layer_norm", CentredNorm, x, weight, bias, eps, axes)


@launch_cached
def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """`layer_norm` over each group of channels of `x`, whose shape is (batch, channels, ...).

    A group has `ceil(channels / num_groups)` channels, the last perhaps fewer. `weight` and `bias`
    have one value for each channel.
    """
    check_floats("group_norm", x=x, weight=weight, bias=bias)
    if x.ndim < 2 or not 1 <= operator.index(num_groups) <= x.shape[1]:
        raise ValueError(
            f"group_norm: x of shape {x.shape} has no axis 1 to cut into {num_groups} groups"
        )
    group = ceil_div(x.shape[1], num_groups)
    return _run("group_norm", CentredNorm, x, weight, bias, eps, x.ndim - 2, group)


def normalize(x: Array, *, axis: int = 1, eps: float = 1e-12) -> Array:
    """`x / max(length, eps)`, where `length` is the Euclidean one along an axis."""
    check_floats("normalize", x=x)
    axis = axis_index("normalize", axis, x.ndim)
    return moveaxis(_run("normalize", LengthNorm, moveaxis(x, axis, -1), None, None, eps), -1, axis)
