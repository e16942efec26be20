"""Other views of an array's elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anygpu._array.array import Array
from anygpu._array.layout import as_shape, axis_index


def reshape(x: Array, /, shape: int | Iterable[int]) -> Array:
    """The same elements in another shape: a view where strides allow, else a copy."""
    return x.reshape(shape)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    """A view with the axes in another order."""
    order = [axis_index("permute_dims", axis, x.ndim) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"permute_dims: {tuple(axes)} is no order of {x.ndim} axes")
    return x._view(x._layout.permuted(order))


def moveaxis(x: Array, source: int, destination: int, /) -> Array:
    """A view with one axis in another place."""
    order = list(range(x.ndim))
    moved = order.pop(axis_index("moveaxis", source, x.ndim))
    order.insert(axis_index("moveaxis", destination, x.ndim), moved)
    return x._view(x._layout.permuted(order))


def broadcast_to(x: Array, /, shape: int | Iterable[int]) -> Array:
    """A read-only view that repeats `x` along new axes and those of extent 1."""
    return x._view(x._layout.broadcast(as_shape(shape)))
