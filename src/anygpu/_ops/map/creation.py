"""Making arrays, and copying into them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._autodiff.primitive import has_gradient, primitive
from anygpu._compiler import terms
from anygpu._compiler.control import transferred
from anygpu._compiler.symbols import Symbol
from anygpu._compiler.terms import Input, Number, Output, Term
from anygpu._core import dtypes, sharing
from anygpu._core.array import Array, allocate, upload
from anygpu._core.default_float import default_float
from anygpu._core.dtypes import DType
from anygpu._core.host_values import as_numpy, find_array
from anygpu._core.layout import Shape, as_shape
from anygpu._core.operator import current_tapes, is_tracing
from anygpu._ops.launch_cache import cached_call
from anygpu._ops.map import elementwise
from anygpu._runtime.backend import Span
from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device

__all__ = [
    "array",
    "asarray",
    "ascontiguousarray",
    "astype",
    "copy",
    "empty",
    "empty_like",
    "from_dlpack",
    "full",
    "full_like",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]

DeviceLike = Device | str | None
_ARRAYS = (Array, np.ndarray)


def _default_dtype(found: DType) -> DType:
    """What stands for the dtype that NumPy gives to Python's numbers, which have no width."""
    if found == dtypes.complex128:
        return dtypes.complex_of(default_float())
    return default_float() if found == dtypes.float64 else found


def _first_item(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _host_values(data: Any, dtype: Any) -> NDArray[Any]:
    first = _first_item(data)
    if dtype is None and type(first) in (int, float, complex, bool, list, tuple, range):
        dtype = _default_dtype(np.asarray(data).dtype)
    elif dtype is not None and np.dtype(dtype).kind in "iufV" and np.iscomplexobj(first):
        raise TypeError(f"complex values would lose their imaginary parts as {np.dtype(dtype)}")
    with np.errstate(over="ignore"):
        values = np.asarray(data, dtype)
    return values.astype(dtypes.as_dtype(values.dtype.newbyteorder("=")), copy=False)


def _nested(items: Any, dtype: Any, device: Device) -> Array:
    """Lists of arrays are joined where they are."""
    parts = [
        item
        if isinstance(item, int | float | complex)
        else asarray(item, dtype=dtype, device=device)
        for item in items
    ]
    shapes = {getattr(part, "shape", ()) for part in parts}
    if len(shapes) > 1:
        raise ValueError(f"asarray: the items have different shapes, {sorted(shapes)}")
    if dtype is None and dtypes.follows_numpy():  # in a list, numbers count with their full width
        dtype = dtypes.promote_all(result_dtype([part]) for part in parts)
    result = empty((len(parts), *shapes.pop()), dtype=dtype or result_dtype(parts), device=device)
    for index, part in enumerate(parts):
        assign(result[index, ...], part)
    return result


def has_dtype(value: Any) -> bool:
    """Whether its own dtype counts in promotion. A Python number takes that of the others."""
    return isinstance(value, Array) or (isinstance(value, np.generic) and dtypes.follows_numpy())


def result_dtype(values: Iterable[Any]) -> DType:
    """Of arrays, NumPy scalars and Python numbers together."""
    values = list(values)
    dtype = dtypes.promote_all(dtypes.as_dtype(x.dtype) for x in values if has_dtype(x))
    for value in values:
        if not has_dtype(value):
            number = value.item() if isinstance(value, np.generic) else value
            dtype = dtypes.promote_with_number(dtype, number)
    return dtype


@primitive(lambda gradient, _, x, device: (gradient.to_device(x.device),))
def _moved(x: Array, device: Device) -> Array:
    return transferred(x, device) if is_tracing() else asarray(x, device=device)


def asarray(
    obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = None
) -> Array:
    """`obj` as an array. Python floats become the default float.

    Values from the host are copied, unless `copy=False` asks the CPU to share their memory.
    """
    if isinstance(obj, Array) and (device is None or get_device(device) is obj.device):
        obj = obj if type(obj) is Array else obj._view(obj._layout)  # as NumPy drops a subclass
        copies = obj._is_scalar if copy is None else copy  # `+=` must not reach a scalar
        result = astype(obj, obj.dtype if dtype is None else dtype, copy=copies)
        if copy is False and result is not obj:
            raise ValueError(f"asarray: {obj.dtype} cannot become {result.dtype} without a copy")
        return result
    first = find_array(obj)
    place = get_device(first.device if device is None and first is not None else device)
    if copy is False:
        shared = sharing.shared(as_numpy(obj, dtype, copy=False), place)
        if shared is None:
            raise ValueError(f"asarray: these values reach {place} only as a copy")
        return shared
    if isinstance(obj, Array) and (is_tracing() or has_gradient(obj)):
        return _moved(asarray(obj, dtype), place)
    if type(obj) is Symbol:
        return full((), obj, dtype, device=place)
    if first is not obj and first is not None:
        return _nested(obj, dtype, place)
    result = upload(_host_values(obj, dtype), place)
    # A traced function may change the array, and each call must start from the same values.
    return result.copy() if is_tracing() else result


def array(
    obj: Any, /, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = True
) -> Array:
    """A new array with the values of `obj`."""
    return asarray(obj, dtype=dtype, device=device, copy=copy)


def copy(x: Array, /) -> Array:
    """The same values in new, contiguous memory."""
    return array(x)


def ascontiguousarray(obj: Any, /, dtype: Any = None) -> Array:
    """`obj` as an array whose elements lie in order, copied only if they do not."""
    x = asarray(obj, dtype)
    return x if x._layout.is_dense else x.copy()


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Another library's array. In host memory it stays on the CPU, shared rather than copied."""
    if isinstance(x, Array):
        return asarray(x[...], device=device, copy=copy)
    place = get_device("cpu" if device is None else device)
    values = as_numpy(x) if isinstance(x, np.ndarray) else sharing.imported(x, copy)
    shared = None if copy else sharing.shared(values, place)
    if shared is None and copy is False:
        raise BufferError(f"from_dlpack: these values reach {place} only as a copy")
    return asarray(values, device=place) if shared is None else shared


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> Array:
    """The values converted to another dtype; floats truncate to integers."""
    if not isinstance(x, Array):
        raise TypeError(f"astype takes an anygpu array, not {type(x).__name__}")
    if device is not None and get_device(device) is not x.device:
        return asarray(x, dtype=dtype, device=device)
    wanted = dtypes.as_dtype(dtype)
    if wanted == x.dtype and not copy:
        return x
    return converted(x, wanted)


def converted(x: Array, dtype: DType) -> Array:
    """A dense copy in this dtype."""
    return cached_call((astype, dtype), (x,), _converted, x, dtype)


def _converted(x: Array, dtype: DType) -> Array:
    return elementwise.evaluate("astype", terms.converted(Input(x), dtype), x.shape, x.device)


def empty(shape: int | Iterable[int], dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An uninitialised array, of the default float unless a dtype is given."""
    place, extents = get_device(device), as_shape(shape)
    if min(extents, default=0) < 0:
        raise ValueError(f"shape {extents} has a negative extent")
    return allocate(extents, dtypes.as_dtype(default_float() if dtype is None else dtype), place)


def full(
    shape: int | Iterable[int], fill_value: Any, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """An array of one value, or of an array broadcast to the shape."""
    if isinstance(fill_value, np.generic):
        dtype, fill_value = fill_value.dtype if dtype is None else dtype, fill_value.item()
    if fill_value.__class__ not in (bool, int, float, complex):  # a symbol passes for its number
        fill_value = asarray(fill_value, dtype=dtype, device=device)
        dtype, device = fill_value.dtype, fill_value.device
    elif dtype is None:
        is_huge = type(fill_value) is int and fill_value >= 2**63
        dtype = dtypes.uint64 if is_huge else result_dtype([fill_value])
    result = empty(shape, dtype, device=device)
    assign(result, fill_value)
    return result


def zeros(shape: int | Iterable[int], dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array of zeros, of the default float unless a dtype is given."""
    return full(shape, 0, default_float() if dtype is None else dtype, device=device)


def ones(shape: int | Iterable[int], dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """An array of ones, of the default float unless a dtype is given."""
    return full(shape, 1, default_float() if dtype is None else dtype, device=device)


def _like(x: Array, dtype: Any, shape: Any, device: DeviceLike) -> dict[str, Any]:
    if not isinstance(x, Array):
        raise TypeError(f"the model for a new array is an anygpu array, not {type(x).__name__}")
    return {
        "shape": x.shape if shape is None else shape,
        "dtype": x.dtype if dtype is None else dtype,
        "device": device or x.device,
    }


def empty_like(
    x: Array, /, dtype: Any = None, *, shape: Any = None, device: DeviceLike = None
) -> Array:
    """An uninitialised array that by default has the shape, dtype and device of `x`."""
    return empty(**_like(x, dtype, shape, device))


def full_like(
    x: Array, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: DeviceLike = None
) -> Array:
    """As `full`, by default with the shape, dtype and device of `x`."""
    return full(fill_value=fill_value, **_like(x, dtype, shape, device))


def zeros_like(
    x: Array, /, dtype: Any = None, *, shape: Any = None, device: DeviceLike = None
) -> Array:
    """Zeros that by default have the shape, dtype and device of `x`."""
    return zeros(**_like(x, dtype, shape, device))


def ones_like(
    x: Array, /, dtype: Any = None, *, shape: Any = None, device: DeviceLike = None
) -> Array:
    """Ones that by default have the shape, dtype and device of `x`."""
    return ones(**_like(x, dtype, shape, device))


def as_term(value: Any, shape: Shape, dtype: DType, device: Device) -> Term:
    """A number or array as part of an expression of this shape and dtype."""
    if type(value) is Symbol:
        value = (value.item() if isinstance(value, np.generic) else value).operand(dtype, device)
    if isinstance(value, np.generic) and value.dtype in dtypes.ELEMENT:
        value = value.item()
    if isinstance(value, complex):
        return terms.converted(Number(value, dtypes.complex_of(dtype)), dtype)
    if isinstance(value, int | float):
        return terms.number(value, dtype)
    source = value if isinstance(value, Array) else asarray(value, dtype=dtype, device=device)
    return terms.converted(Input(source._view(source._layout.broadcast(shape))), dtype)


def assign(target: Array, values: Any) -> None:
    """`target[...] = values`."""
    is_aliased = isinstance(values, Array) and values._storage is target._storage
    if is_aliased and values._identity() == target._identity():
        return  # the last step of `x[key] += y`
    if isinstance(values, _ARRAYS) and values.ndim > target.ndim:
        extra = values.ndim - target.ndim
        if set(values.shape[:extra]) == {1}:  # NumPy lets these go
            values = values[(0,) * extra + (...,)]
    from_host = isinstance(values, np.ndarray) and values.shape == target.shape
    if from_host and target._layout.is_dense and not is_tracing() and not current_tapes():
        storage, offset, size, _ = target._binding()
        if offset % 4 == size % 4 == 0:
            if type(values) is not np.ndarray or values.dtype != target.dtype:
                values = _host_values(as_numpy(values), target.dtype)
            allocation, start, _ = storage.span
            data = values.ravel().view(np.uint8)
            storage.device._upload(Span(allocation, start + offset, size), data)
            return
    cached_call(assign, (target, values), _write, target, values)


def _write(target: Array, values: Any) -> None:
    term = as_term(values, target.shape, target.dtype, target.device)
    elementwise.write("assignment", Output(target, term))
