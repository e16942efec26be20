"""Arrays shifted along their axes, with something in the place of what lies outside."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from anygpu._compiler.fused_io import Reader
from anygpu._compiler.splitting import batches
from anygpu._compiler.terms import Output
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.layout import Shape, axis_index
from anygpu._core.operator import apply
from anygpu._ops.index.producing import Operand, Produced, Run, Source
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.creation import as_term
from anygpu.lang import Const, Vector, clamp, helper, i32, select, struct

__all__ = ["pad", "roll"]

Mode = Literal["constant", "wrap", "edge", "reflect"]


@struct
class _Shift:
    """One axis: its extent in the source and in the result, and where the source begins."""

    mode: Const[str]
    length: i32
    extent: i32
    before: i32

    def origin(self, coordinate: int) -> int:
        """Where a coordinate of the result reads. With a constant, that may be outside."""
        place = coordinate - self.before
        if self.mode == "wrap":
            return place % self.length
        if self.mode == "reflect":
            place %= select(self.length > 1, 2 * self.length - 2, 1)
            return select(place < self.length, place, 2 * self.length - 2 - place)
        return clamp(place, 0, self.length - 1) if self.mode == "edge" else place

    def holds(self, place: int, count: int = 1) -> bool:
        return (place >= 0) & (place <= self.length - count)


@struct
class _Shifted(Source):
    outer: tuple[_Shift, ...]  # the rows' axes from the first that is shifted, innermost first
    last: _Shift
    source: Reader
    fill: Reader

    @helper
    def block(self, row: int, run: Run) -> list[Vector[Any]]:
        origin, step, inside = 0, 1, True
        for axis in self.outer:
            place = axis.origin(row % axis.extent)
            inside &= axis.holds(place)
            origin, step, row = origin + place * step, step * axis.length, row // axis.extent
        origin += row * step
        last, columns = self.last, range(run.width)
        first = last.origin(run.start) if last.mode == "wrap" else run.start - last.before
        if inside & last.holds(first, run.reach):
            return [Vector([self.source.load(origin, first + run.lane + i)[0] for i in columns])]
        fill, places = self.fill.load(0, 0)[0], [last.origin(run.column + i) for i in columns]
        values = [
            self.source.load(origin, p)[0] if inside & last.holds(p) else fill for p in places
        ]
        return [Vector(values)]


def _shifted(x: Array, shape: Shape, before: Sequence[int], mode: str, fill: complex = 0) -> Array:
    result = allocate(shape, x.dtype, x.device)
    filler = Operand(as_term(fill, (1,), x.dtype, x.device), (1,), 0)
    moved = [axis for axis in range(x.ndim) if before[axis] or shape[axis] != x.shape[axis]]
    if not x.size:
        result[...] = fill
        return result
    if not moved:
        return x.copy()
    for out, source in batches([result, x], moved):
        # Axes after the last shifted one lengthen its rows, unless those would have to be bent.
        split = moved[-1] + (mode not in ("constant", "wrap") and moved[-1] < x.ndim - 1)
        inner = int(np.prod(out.shape[split + 1 :]))
        *outer, last = (
            _Shift(mode, source.shape[axis] * n, out.shape[axis] * n, before[axis] * n)
            for axis in range(moved[0], split + 1)
            for n in [inner if axis == split else 1]
        )
        make = functools.partial(_Shifted, tuple(reversed(outer)), last)
        inputs = Operand.of(source, split), filler
        apply(Produced(Output.plain(out), make, inputs, last.extent))
    return result


@launch_cached
def pad(
    x: Array, /, pad_width: Any, mode: Mode = "constant", *, constant_values: complex = 0
) -> Array:
    """`x` with more entries around it: a "constant", or its own by "wrap", "edge" or "reflect".

    `pad_width` is one count, one `(before, after)`, or such a pair for each axis.
    """
    check_arrays("pad", x)
    if mode not in get_args(Mode):
        raise ValueError(f"pad: mode is one of {', '.join(get_args(Mode))}, not {mode!r}")
    fill = constant_values.item() if isinstance(constant_values, np.generic) else constant_values
    if not isinstance(fill, int | float | complex):
        raise TypeError(f"pad: constant_values is one number, not {constant_values!r}")
    try:
        widths = np.broadcast_to(pad_width, (x.ndim, 2))
    except ValueError:
        raise ValueError(f"pad: widths {pad_width!r} do not go with shape {x.shape}") from None
    if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
        raise ValueError(f"pad: widths are whole and not negative, unlike {pad_width!r}")
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths.tolist(), strict=True))
    if mode != "constant" and any(new and not n for n, new in zip(x.shape, shape, strict=True)):
        raise ValueError(f"pad: mode {mode!r} cannot extend an empty axis of shape {x.shape}")
    return _shifted(x, shape, widths[:, 0].tolist(), mode, fill)


@launch_cached
def roll(x: Array, /, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Array:
    """`x` moved on along some axes, its end coming round to the start. With none, as if flat."""
    check_arrays("roll", x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = np.atleast_1d(shift), np.atleast_1d(axis)
    matched = shifts.size == axes.size or 1 in (shifts.size, axes.size)
    if not matched or any(
        a.ndim > 1 or (a.size and a.dtype.kind not in "iu") for a in (shifts, axes)
    ):
        raise ValueError(f"roll: shift {shift!r} does not go with axis {axis!r}")
    before = [0] * x.ndim
    for count, named in zip(*np.broadcast_arrays(shifts, axes), strict=True):
        index = axis_index("roll", int(named), x.ndim)
        before[index] = (before[index] + int(count)) % (x.shape[index] or 1)
    return _shifted(x, x.shape, before, "wrap")
