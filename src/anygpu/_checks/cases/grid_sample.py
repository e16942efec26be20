"""Reading images at given places."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

import anygpu as ag
from anygpu import nn
from anygpu._checks.case import Case, Draw, Tier


def _padded(at: Any, extent: int, padding_mode: str, align_corners: bool) -> Any:
    if padding_mode == "reflection" and extent > 1:
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        at = low + span - abs((at - low) % (2 * span) - span)
    return at if padding_mode == "zeros" else np.clip(at, 0, extent - 1)


def _taps(given: Any, extent: int, mode: str, padding_mode: str, align_corners: bool) -> Any:
    at = (given + 1) / 2 * (extent - align_corners) - (0 if align_corners else 0.5)
    padded = partial(_padded, extent=extent, padding_mode=padding_mode, align_corners=align_corners)
    if mode == "nearest":
        return [(np.rint(padded(at)), 1)]
    if mode == "bilinear":
        places = [np.floor(padded(at)) + i for i in (0, 1)]
        return [(place, 1 - abs(place - padded(at))) for place in places]
    places = [np.floor(at) + i for i in (-1, 0, 1, 2)]
    near, far = [1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]
    pairs = zip(places, (far, near, near, far), strict=True)
    return [(padded(place), np.polyval(cubic, abs(place - at))) for place, cubic in pairs]


def reference(x: Any, grid: Any, *options: Any) -> Any:
    extents, total = x.shape[2:], np.zeros((x.shape[1], *grid.shape[:-1]))
    samples = np.arange(len(x)).reshape(-1, *[1] * len(extents))
    framed = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(1, 1)] * len(extents), (0, 0)])
    axes = [_taps(grid[..., -1 - axis], n, *options) for axis, n in enumerate(extents)]
    for taps in itertools.product(*axes):
        places = [np.clip(t[0], -1, n).astype(int) + 1 for t, n in zip(taps, extents, strict=True)]
        total += np.moveaxis(framed[(samples, *places)], -1, 0) * math.prod(t[1] for t in taps)
    return np.moveaxis(total, 0, 1)


def _case(
    mode: Any,
    padding: Any,
    corners: bool,
    axes: int = 2,
    last: bool = False,
    tier: Tier = Tier.FULL,
) -> Case:
    def inputs(d: Draw) -> list[Any]:
        return [
            d.normal(2, 4, *(3, 7, 5)[-axes:]),
            d.uniform(-2.5, 2.5, 2, *(2, 9, 6)[-axes:], axes),
        ]

    def call(x: Any, grid: Any) -> Any:
        x = ag.moveaxis(ag.moveaxis(x, 1, -1).copy(), -1, 1) if last else x
        return nn.grid_sample(x, grid, mode, padding, corners)

    variant = f"{axes}d {mode}, {padding}" + ", corners" * corners + ", channels last" * last
    return Case(
        "grid_sample",
        variant,
        inputs,
        call,
        lambda x, grid: reference(x, grid, mode, padding, corners),
        limit=1e-11,
        tier=tier,
    )


CASES = [
    _case("bilinear", "zeros", False, tier=Tier.DEFAULT),
    _case("bilinear", "reflection", True, last=True),
    _case("bilinear", "border", False, axes=3),
    _case("nearest", "reflection", False),
    _case("nearest", "zeros", True, axes=3, last=True),
    _case("bicubic", "reflection", False),
    _case("bicubic", "zeros", True, last=True),
    _case("bicubic", "border", False),
]
