"""Views whose elements overlap."""

from __future__ import annotations

from typing import Any

from anygpu._core.array import Array
from anygpu._core.layout import Layout, as_shape, axis_index
from anygpu._ops.map.creation import asarray

__all__ = ["as_strided", "sliding_window_view"]


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    """A view of every window of a shape, whose axes come last."""
    name, values, window = "sliding_window_view", asarray(x), as_shape(window_shape)
    named = range(values.ndim) if axis is None else as_shape(axis)
    axes = [axis_index(name, each, values.ndim) for each in named]
    if len(axes) != len(window):
        raise ValueError(f"{name}: a window of shape {window} for {len(axes)} axes")
    shape, (_, strides, offset) = list(values.shape), values._layout
    for each, extent in zip(axes, window, strict=True):
        if not 0 <= extent <= shape[each]:
            raise ValueError(f"{name}: a window of shape {window} does not fit in {values.shape}")
        shape[each] -= extent - 1
    return values._view(Layout((*shape, *window), (*strides, *(strides[a] for a in axes)), offset))


def as_strided(x: Any, shape: Any = None, strides: Any = None) -> Array:
    """A view with any shape and strides in bytes, which must stay within the memory of `x`."""
    values = asarray(x)
    extents = values.shape if shape is None else as_shape(shape)
    steps = values.strides if strides is None else as_shape(strides)
    if (
        len(steps) != len(extents)
        or min(extents, default=0) < 0
        or any(step % values.itemsize for step in steps)
    ):
        raise ValueError(f"as_strided: no {values.dtype} view has shape {extents}, strides {steps}")
    layout = Layout(extents, tuple(n // values.itemsize for n in steps), values._layout.offset)
    if layout.bounds[0] < 0 or layout.bounds[1] * values.itemsize > values._storage.size:
        raise ValueError(f"as_strided: shape {extents} with strides {steps} leaves the array")
    return values._view(layout)
