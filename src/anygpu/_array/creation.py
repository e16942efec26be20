"""Making arrays, and copying into them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from anygpu._array import dtypes, elementwise, terms
from anygpu._array.array import Array, allocate, upload
from anygpu._array.dtypes import DType
from anygpu._array.layout import Shape, as_shape
from anygpu._array.terms import Input, Number, Output, Term
from anygpu._graph.operator import is_tracing
from anygpu._runtime.backend import Span
from anygpu._runtime.device import Device
from anygpu._runtime.discovery import get_device

__all__ = ["arange", "array", "asarray", "astype", "empty", "full", "ones", "zeros"]

DeviceLike = Device | str | None


def _host_values(data: Any, dtype: Any, device: Device) -> np.ndarray[Any, Any]:
    if dtype is None and not hasattr(data, "dtype"):
        # Python's numbers have no width of their own.
        found = np.asarray(data).dtype
        defaults = {
            dtypes.float64: dtypes.float32,
            dtypes.complex128: dtypes.complex64,
            dtypes.int64: dtypes.index_dtype(device),
        }
        dtype = defaults.get(found, found)
    values = np.asarray(data, dtype)
    return values.astype(dtypes.check(values.dtype.newbyteorder("="), device), copy=False)


def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> Array:
    """`obj` as an array, copied only if it must be. Python floats become float32."""
    if isinstance(obj, Array) and (device is None or get_device(device) is obj.device):
        result = astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy))
        if copy is False and result is not obj:
            raise ValueError(f"asarray: {obj.dtype} cannot become {result.dtype} without a copy")
        return result
    place = get_device(device)
    if copy is False:
        raise ValueError(f"asarray: values reach {place} only as a copy")
    result = upload(_host_values(obj, dtype, place), place)
    # A traced function may change the array, and each call must start from the same values.
    return result.copy() if is_tracing() else result


def array(obj: Any, /, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """A new array with the values of `obj`."""
    return asarray(obj, dtype=dtype, device=device, copy=True)


def astype(x: Array, dtype: Any, /, *, copy: bool = True) -> Array:
    """The values converted to another dtype; floats truncate to integers."""
    wanted = dtypes.check(dtype, x.device)
    if wanted == x.dtype and not copy:
        return x
    return elementwise.evaluate("astype", terms.converted(Input(x), wanted), x.shape, x.device)


def empty(shape: int | Iterable[int], *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An uninitialised array, of float32 by default."""
    place, extents = get_device(device), as_shape(shape)
    if any(extent < 0 for extent in extents):
        raise ValueError(f"shape {extents} has a negative extent")
    return allocate(extents, dtypes.check(dtypes.float32 if dtype is None else dtype, place), place)


def full(
    shape: int | Iterable[int], fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> Array:
    """An array of one value."""
    value = _host_values(fill_value, dtype, get_device(device))
    result = empty(shape, dtype=value.dtype, device=device)
    assign(result, value.item())
    return result


def zeros(shape: int | Iterable[int], *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of zeros, of float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Iterable[int], *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """An array of ones, of float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
) -> Array:
    """Evenly spaced values from `start` up to, but without, `stop`."""
    if dtype is None:
        dtype = _host_values([start, stop or 0, step], None, get_device(device)).dtype
    return asarray(np.arange(start, stop, step), dtype=dtype, device=device)


def as_term(value: Any, shape: Shape, dtype: DType, device: Device) -> Term:
    """A number or array as part of an expression of this shape and dtype."""
    if isinstance(value, complex):
        return terms.converted(Number(value, dtypes.complex_of(dtype)), dtype)
    if isinstance(value, int | float):
        return Number(np.array(value, dtype).item() if dtype.kind in "iub" else value, dtype)
    source = value if isinstance(value, Array) else asarray(value, dtype=dtype, device=device)
    return terms.converted(Input(source._view(source._layout.broadcast(shape))), dtype)


def assign(target: Array, values: Any) -> None:
    """`target[...] = values`."""
    if isinstance(values, Array) and values._identity() == target._identity():
        return  # the last step of `x[key] += y`
    storage, offset, size, _ = target._binding()
    whole_words = target._layout.is_dense and offset % 4 == size % 4 == 0
    from_host = isinstance(values, np.ndarray) and values.shape == target.shape
    if from_host and whole_words and not is_tracing():
        data = np.ascontiguousarray(values, target.dtype).reshape(-1).view(np.uint8)
        target.device.upload(
            Span(storage.span.allocation, storage.span.offset + offset, size), data
        )
        return
    term = as_term(values, target.shape, target.dtype, target.device)
    elementwise.write("assignment", Output(target, term))
