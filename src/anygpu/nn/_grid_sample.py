"""Reads images at places that another array gives."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal, get_args

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Strided
from anygpu._core.array import Array
from anygpu._runtime.launcher import device_of
from anygpu.lang import Const, Vector, clamp, floor, helper, i32, isnan, rint, select, struct
from anygpu.lang._floats import format_of
from anygpu.nn._checking import check_choice, check_floats
from anygpu.nn._convolution.pixels import Gather, Pixels, gather, is_channels_last, new_image
from anygpu.nn._plain import has_float64, wide

Mode = Literal["bilinear", "nearest", "bicubic"]
Padding = Literal["zeros", "border", "reflection"]

_FARTHEST = 1e9  # keeps an infinite coordinate out of the arithmetic
_SHARPNESS = -0.75  # of Keys's cubic


def _near(distance: float) -> float:
    return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1.0


def _far(distance: float) -> float:
    return _SHARPNESS * (((distance - 5.0) * distance + 8.0) * distance - 4.0)


@struct
class Sampling(Gather):
    x: Pixels
    grid: Strided
    mode: Const[str]
    padding: Const[str]
    corners: Const[bool]

    def _padded(self, at: float, extent: float) -> float:
        if self.padding == "reflection":
            edge, span = (0.0, extent - 1.0) if self.corners else (-0.5, extent)
            period = 2.0 * select(span > 0.0, span, 1.0)
            at = edge + abs(at - edge - period * rint((at - edge) / period))
        return at if self.padding == "zeros" else clamp(at, 0.0, extent - 1.0)

    def _taps(self, given: float, extent: float) -> list[tuple[int, Any]]:
        """Along one axis, with their weights."""
        share = (select(isnan(given), -1.0, clamp(given, -_FARTHEST, _FARTHEST)) + 1.0) * 0.5
        at = share * (extent - 1.0) if self.corners else share * extent - 0.5
        at = at if self.mode == "bicubic" else self._padded(at, extent)
        below = floor(at)
        past = at - below
        if self.mode == "bicubic":
            weights = _far(past + 1.0), _near(past), _near(1.0 - past), _far(2.0 - past)
            taps = [(self._padded(below + i, extent), w) for i, w in enumerate(weights, -1)]
        elif self.mode == "bilinear":
            taps = [(below, 1.0 - past), (below + 1.0, past)]
        else:
            taps = [(rint(at), 1.0)]
        return [(i32(clamp(place, -1.0, extent)), weight) for place, weight in taps]

    def _sample(self, sample: int, channel: int, position: list[int], count: int) -> Any:
        given = [self.grid.load([sample, *position, i], 1)[0] for i in range(len(position))]
        axes = zip(given[::-1], self.x.extents, strict=True)
        terms, real = [], format_of(given[0]).element
        for taps in itertools.product(*(self._taps(at, real(extent)) for at, extent in axes)):
            places, weights = zip(*taps, strict=True)
            terms.append(self.x.read(sample, channel, places, count) * math.prod(weights))
        return sum(terms[1:], terms[0])

    def _run(self, place: list[int], count: int) -> Any:
        if self.x.channels_last:
            return self._sample(place[0], place[-1], place[1:-1], count)
        positions = ([*place[2:-1], place[-1] + i] for i in range(count))
        return Vector(self._sample(place[0], place[1], at, 1)[0] for at in positions)

    @helper
    def values(self, place: list[int], count: int) -> Vector[Any]:
        values: Vector[Any] = self._run(place, count)
        return values


def grid_sample(
    x: Array,
    grid: Array,
    mode: Mode = "bilinear",
    padding_mode: Padding = "zeros",
    align_corners: bool = False,
) -> Array:
    """Reads `x` of shape (batch, channels, *space) at the places in `grid`, as PyTorch does.

    `grid` is (batch, height, width, 2), or (batch, depth, height, width, 3) for volumes, which have
    no "bicubic" mode. Its coordinates start with the last axis of `x`, and run from -1 to 1: from
    edge to edge, or with `align_corners` from the first pixel's centre to the last's. NaN is -1.
    """
    name = "grid_sample"
    check_floats(name, x=x, grid=grid)
    check_choice(name, "mode", mode, get_args(Mode) if x.ndim == 4 else ("bilinear", "nearest"))
    check_choice(name, "padding_mode", padding_mode, get_args(Padding))
    device = device_of(name, [x._storage, grid._storage])
    fits = x.ndim == grid.ndim in (4, 5) and (len(grid), grid.shape[-1]) == (len(x), x.ndim - 2)
    if not fits or 0 in x.shape[2:]:
        raise ValueError(
            f"{name}: x of shape {x.shape} and grid of shape {grid.shape} are not (batch, "
            "channels, *space) and (batch, *results, axes), with 2 or 3 non-empty axes in x"
        )
    if has_float64(x, grid) and x.dtype != grid.dtype:
        return grid_sample(wide(x), wide(grid), mode, padding_mode, align_corners).astype(x.dtype)
    last = is_channels_last(x)
    out = new_image((*x.shape[:2], *grid.shape[1:-1]), x.dtype, device, last)
    if out.size:
        options = mode, padding_mode, bool(align_corners)
        source = Sampling(Pixels.of(x, last), fused_io.strided(grid), *options)
        gather(out, last, source, 4 ** (x.ndim - 2), x, grid)
    return out
