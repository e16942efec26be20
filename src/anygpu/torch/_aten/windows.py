"""Sliding windows over the last axes as strided views, and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu import nn
from anygpu._core.array import Array
from anygpu._core.layout import Layout, Shape
from anygpu.torch._aten.shapes import pad

Sizes = Sequence[int]


def per_axis(sizes: Sizes, axes: int) -> Shape:
    return tuple(sizes) * (axes if len(sizes) == 1 else 1)


class Windows(NamedTuple):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def of(axes: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Windows:
        return Windows(*(per_axis(s, axes) for s in (kernel, stride or kernel, padding, dilation)))

    def _reach(self, counts: Sizes) -> list[int]:
        """The extents that so many windows cover, with padding."""
        return [(n - 1) * s + (k - 1) * d + 1 for n, k, s, _, d in zip(counts, *self, strict=True)]

    def _widths(self, extents: Sizes, counts: Sizes) -> list[int]:
        """As `pad` takes them: from `extents` to the reach."""
        axes = zip(self._reach(counts), extents, self.padding, strict=True)
        return [width for reach, n, p in reversed(list(axes)) for width in (p, reach - n - p)]

    def view(self, x: Array, counts: Sizes, fill: float = 0) -> Array:
        """Of shape (..., *counts, *kernel)."""
        axes = len(counts)
        padded = pad(x, self._widths(x.shape[-axes:], counts), fill)
        shape, strides, offset = padded._layout
        between = [step * n for step, n in zip(strides[-axes:], self.stride, strict=True)]
        within = [step * n for step, n in zip(strides[-axes:], self.dilation, strict=True)]
        shape = (*shape[:-axes], *counts, *self.kernel)
        return padded._view(Layout(shape, (*strides[:-axes], *between, *within), offset))

    def summed(self, columns: Array, extents: Sizes) -> Array:
        """Adds (..., *kernel, *counts) up into (..., *extents): the transpose of `view`."""
        axes = len(extents)
        outer, counts = columns.shape[: -2 * axes], columns.shape[-axes:]
        flat = columns.reshape(1, math.prod(outer) * math.prod(self.kernel), math.prod(counts))
        reach = self._reach(counts)
        whole = nn.fold(flat, reach, self.kernel, self.dilation, 0, self.stride)
        return pad(whole.reshape(*outer, *reach), [-n for n in self._widths(extents, counts)])
