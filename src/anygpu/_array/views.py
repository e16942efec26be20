"""Other views of an array's elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anygpu._array import dtypes
from anygpu._array.array import Array
from anygpu._array.layout import Layout, as_shape, axis_index

__all__ = ["broadcast_to", "imag", "moveaxis", "permute_dims", "real", "reshape"]


def as_pairs(z: Array) -> Array:
    """A view of a complex array as reals, with a new last axis for the two parts."""
    shape, strides, offset = z._layout
    layout = Layout((*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset)
    return Array(z._storage, dtypes.real_of(z.dtype), layout)


def from_pairs(x: Array) -> Array:
    """Floats with a last axis of 2, as complex numbers: a view where strides allow, else a copy."""
    dtype = dtypes.complex_of(x.dtype)
    shape, (*strides, last), offset = x._layout
    odd = offset % 2 or any(stride % 2 and n > 1 for n, stride in zip(shape, strides, strict=False))
    if x.dtype != dtypes.real_of(dtype) or last != 1 or odd:
        return from_pairs(x.astype(dtypes.real_of(dtype)))
    layout = Layout(shape[:-1], tuple(stride // 2 for stride in strides), offset // 2)
    return Array(x._storage, dtype, layout)


def real(x: Array, /) -> Array:
    """A view of the real parts."""
    return as_pairs(x)[..., 0] if dtypes.is_complex(x.dtype) else x[...]


def imag(x: Array, /) -> Array:
    """A view of the imaginary parts; zeros if the array is real."""
    return as_pairs(x)[..., 1] if dtypes.is_complex(x.dtype) else x._filled(0)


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
