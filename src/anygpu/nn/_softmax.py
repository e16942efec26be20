"""Softmax along any axis: its checks, and how a device covers it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygpu._compiler import fused_io, terms
from anygpu._compiler.splitting import bisected, widest_axis
from anygpu._compiler.terms import Call, Input, Number, Output, Term
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.layout import Shape, axis_index
from anygpu._core.operator import apply
from anygpu._integers import ceil_div
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.index.views import moveaxis
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.fusion import Loading
from anygpu._ops.sizing import power_of_two, run_width, simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage
from anygpu.nn import _plain
from anygpu.nn._attention.options import (
    Alibi,
    check_mask,
    check_options,
    check_positions,
    checked_device,
    in_periods,
    masked,
    repeated,
)
from anygpu.nn._checking import check_floats
from anygpu.nn._softmax_kernels import Lines, Places, Plan, measure_parts, softmax_lines

_MOST_IN_REGISTERS = 8  # loads in the registers of one invocation
_MOST_TURNS = 1024  # of an invocation; drivers cut long loops short
_FEW_COLUMNS = 16  # with fewer after the axis, invocations lie along the axis


def _arrange(device: Device, length: int, columns: int) -> tuple[Plan, tuple[int, int]]:
    """How invocations cover a line, and their workgroup."""
    simd = simd_lanes(device)
    total = simd or min(256, device.target.max_workgroup)
    if columns > 1:
        across = simd or (32 if columns < 4 * total else total)
        held = 4 if length <= 4 or simd else 16
        return Plan(1, 1, held, length <= held), (across, total // across)
    width = run_width(device, length)
    runs, widest = length // width, min(1024, device.target.max_workgroup)
    choices = [simd] if simd else [n for n in (8, 32, 128, 256, 512, 1024) if n <= widest]
    lanes = next((n for n in choices if n * 4 >= runs), choices[-1])
    if runs > lanes * _MOST_IN_REGISTERS:
        return Plan(total, width, 4, False), (total, 1)
    held = power_of_two(ceil_div(runs, lanes))
    return Plan(lanes, width, held, True), (lanes, max(1, total // lanes))


class _Positions(NamedTuple):
    causal: bool
    offset: int
    alibi: float | None
    sinks: Array | None
    heads: int
    last_axes: int  # from the heads on


@dataclass(eq=False)
class Softmax(Loading):
    shape: Shape
    axis: int
    positions: _Positions | None
    masked: bool

    @property
    def _columns(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def _split(self) -> int:
        return self.axis + (self._columns > 1)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: self._split])

    def operands(self) -> list[Storage]:
        sinks = None if self.positions is None else self.positions.sinks
        return terms.storages(self.x) + ([] if sinks is None else [sinks._storage])

    def reserved_buffers(self) -> int:
        return 1

    def _places(self) -> Places | None:
        if self.positions is None:
            return None
        (causal, offset, alibi, sinks, heads, _), queries = self.positions, (1, *self.shape)[-2]
        bound = None if sinks is None else fused_io.strided(sinks)
        return Places(heads, queries, offset, causal, Alibi.of(alibi, heads), bound)

    def commands(self) -> Iterable[Command]:
        device, columns, length = self.output.array.device, self._columns, self.shape[self.axis]
        rows = math.prod(self.shape[: self.axis])
        plan, workgroup = _arrange(device, length, columns)
        groups = (ceil_div(columns, workgroup[0]), ceil_div(rows, workgroup[1]))
        turns = ceil_div(length, plan.turn)
        wanted = 8 * device.capabilities.compute_units // math.prod(groups)
        # Every part reads the states of all, so those must stay few beside its own values.
        most = math.isqrt(length) // 2 if columns > 1 else turns
        part_turns = min(_MOST_TURNS, ceil_div(turns, max(1, min(wanted, most))))
        parts = ceil_div(turns, part_turns)
        lines = Lines(
            fused_io.reader(self.x, self.shape, self._split),
            rows,
            length,
            columns if columns > 1 else None,
            part_turns * plan.turn,
            self._places(),
            plan,
            self.masked,
        )
        work = 16 * rows * length * columns
        grid: dict[str, Any] = {"groups": (*groups, parts), "workgroup": workgroup, "work": work}
        states = None
        if parts > 1:
            states = allocate((rows, parts, columns, 2), dtypes.float32, device)
            yield measure_parts(states, lines, **grid)
        yield softmax_lines(self.writer(), states, lines, **grid)


@fast_path("softmax")
def _probe(device: Device) -> Array:
    return softmax(drawn(device, 3, 1024))


def _scaled(x: float, scale: float) -> float:
    return x * scale


def _apply(out: Array, x: Term, axis: int, positions: _Positions | None, masked: bool) -> None:
    """Halves the work until each array fits in a binding, along an axis whose places are alike."""
    free = range(out.ndim if positions is None else out.ndim - positions.last_axes)
    cut = next((other for other in free if other != axis and out.shape[other] > 1), None)
    if cut is None or widest_axis([out, *(leaf.array for leaf in terms.inputs(x))]) is None:
        apply(Softmax(Output.plain(out), x, out.shape, axis, positions, masked))
        return
    for key in bisected(out.shape, cut):
        _apply(out[key], terms.indexed(x, key), axis, positions, masked)


@launch_cached
def softmax(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    tile_mask: bool = False,
    causal: bool = False,
    offset: int = 0,
    alibi: float | None = None,
    sinks: Array | None = None,
) -> Array:
    """`exp(z) / sum(exp(z))` along an axis, where z is `scale * x + mask`.

    A boolean `mask` is True where a value counts. If none does, the result is zeros. The remaining
    options are those of `attention`, for scores of shape (..., heads, queries, keys).
    """
    name = "softmax"
    check_floats(name, x=x)
    axis, mask = axis_index(name, axis, x.ndim), check_mask(name, mask, x.shape, tile_mask)
    heads = math.prod(x.shape[-3:-2])
    check_options(name, heads, (), window=None, scale=scale, softcap=None, sinks=sinks)
    check_positions(name, offset, alibi)
    device, positions = checked_device(name, x, mask, sinks), None
    if causal or alibi is not None or sinks is not None:
        if axis != x.ndim - 1:
            raise ValueError(f"{name}: causal, alibi and sinks need the last axis, not axis {axis}")
        splits_heads = mask is not None and mask.shape[-3:] != x.shape[-3:]
        positions = _Positions(bool(causal), offset, alibi, sinks, heads, 3 + splits_heads)
    if _plain.needs_plain(x, mask, sinks):
        weights = _plain.softmax(_plain.wide(x) * scale, axis, mask, causal, offset, alibi, sinks)
        return weights.astype(x.dtype, copy=False)
    out = result = allocate(x.shape, x.dtype, device)
    if mask is not None and mask.shape != x.shape:
        if mask.shape[axis] != x.shape[axis]:
            raise ValueError(
                f"{name}: a mask of shape {mask.shape} cannot repeat along axis {axis}"
            )
        axis += sum(n != own for n, own in zip(x.shape[:axis], mask.shape, strict=False))
        x, out, mask = in_periods(x, mask), in_periods(out, mask), repeated(mask, x)
    if 1 < math.prod(x.shape[axis + 1 :]) < _FEW_COLUMNS:
        mask = None if mask is None else moveaxis(mask, axis, -1)
        x, out, axis = moveaxis(x, axis, -1), moveaxis(out, axis, -1), x.ndim - 1
    scores: Term = Input(x)
    if scale != 1:
        scores = Call(_scaled, (scores, Number(scale, dtypes.float32)), dtypes.float32)
    if result.size:
        with _probe.verified(device):
            scores = scores if mask is None else masked(scores, mask)
            _apply(out, scores, axis, positions, mask is not None or bool(causal))
    return result
