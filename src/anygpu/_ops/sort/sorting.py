"""Stable sorting along any axis."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu._autodiff.primitive import has_gradient
from anygpu._compiler.splitting import batches
from anygpu._compiler.terms import Call, Input, Number
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.layout import axis_index
from anygpu._ops.components import components_of, is_complex
from anygpu._ops.index.along_axis import take_along_axis
from anygpu._ops.index.views import moveaxis
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map import elementwise
from anygpu._ops.ordering import order_of
from anygpu._ops.sort.sort_rows import sort_rows
from anygpu.lang import i32, isnan


def order_by(keys: Sequence[Array], axis: int, descending: bool = False) -> Array:
    """The indices that sort by the last key, then by the one before it, and so on."""
    first, *others = (part for key in keys for part in _real_keys(key, descending))
    order = argsort(first, axis, descending=descending)
    for key in others:
        step = argsort(take_along_axis(key, order, axis), axis, descending=descending)
        order = take_along_axis(order, step, axis)
    return order


def _nan_rank(real: float, imaginary: float, weight: int) -> int:
    return weight * (2 * i32(isnan(real)) + i32(isnan(imaginary)))


def _real_keys(key: Array, descending: bool) -> list[Array]:
    """As in NumPy, complex numbers sort by their real part first, and those with a NaN last."""
    if not is_complex(key):
        return [key]
    real, imaginary = components_of(key)
    weight = Number(-1 if descending else 1, dtypes.int32)
    rank = Call(_nan_rank, (Input(real), Input(imaginary), weight), dtypes.int8)
    return [imaginary, real, elementwise.evaluate("sort", rank, key.shape, key.device)]


def _sort(
    name: str, x: Array, axis: int | None, descending: bool, *, locates: bool = False
) -> Array:
    check_arrays(name, x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_index(name, axis, x.ndim)
    if is_complex(x) or (has_gradient(x) and not locates):
        indices = order_by([x], axis, descending)
        return indices if locates else take_along_axis(x, indices, axis)
    result = allocate(x.shape, dtypes.int64 if locates else x.dtype, x.device)
    order, rows = order_of(x.dtype, bool(descending)), [moveaxis(a, axis, -1) for a in (x, result)]
    if x.size:
        for source, out in batches(rows, [x.ndim - 1], order.key_dtype.itemsize):
            sort_rows(order, source, None if locates else out, out if locates else None)
    return result


@launch_cached
def sort(
    x: Array, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """A sorted copy, flattened if `axis` is None. It is always stable, with NaN last."""
    return _sort("sort", x, axis, descending)


@launch_cached
def argsort(
    x: Array, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """The indices that would `sort` the array. Among equal values the lower index comes first."""
    return _sort("argsort", x, axis, descending, locates=True)
