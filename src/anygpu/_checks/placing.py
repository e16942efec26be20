"""Puts a case's inputs on a device, contiguous or as awkward views."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._checks.guards import poison
from anygpu._core.array import Array, upload
from anygpu._core.layout import Layout, Shape
from anygpu._runtime.devices import Device

VIEWS = ("offset", "stepped", "transposed")


def _layout(shape: Shape, view: str) -> Layout:
    if view == "dense" or not shape:
        return Layout.dense(shape, int(view != "dense"))
    *outer, last = shape
    if view == "offset":  # rows with gaps, from an odd element on
        return Layout.dense((*outer, last + 3)).indexed((..., slice(1, last + 1)))
    if view == "stepped":  # every second element, and the first axis backwards
        stepped = Layout.dense((*outer, 2 * last)).indexed((..., slice(1, None, 2)))
        return stepped.indexed(slice(None, None, -1))
    return Layout.dense(shape[::-1], 1).permuted(range(len(shape))[::-1])


class Placed:
    """An array on a device, with poison in any gaps between its elements."""

    def __init__(self, values: NDArray[Any], view: str, device: Device) -> None:
        self._layout = _layout(values.shape, view)
        size = self._layout.bounds[1] * values.itemsize
        self._before = poison(size, 0).view(values.dtype)
        self._elements(self._before)[...] = values
        self._whole = upload(self._before, device)
        self.array: Array = self._whole._view(self._layout)

    def _elements(self, whole: NDArray[Any]) -> NDArray[Any]:
        shape, strides, offset = self._layout
        steps = [stride * whole.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(
            whole[offset:].view(f"V{whole.itemsize}"), shape, steps
        ).view(whole.dtype)

    def read(self) -> tuple[NDArray[Any], bool]:
        """The values now, and whether the gaps are as they were."""
        after = np.array(self._whole)
        values = self._elements(after).copy()
        self._elements(after)[...] = self._elements(self._before)
        return values, after.tobytes() == self._before.tobytes()
