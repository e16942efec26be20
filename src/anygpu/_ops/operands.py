"""The further arguments of a routine as arrays, without loss of their precision."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import DType
from anygpu._ops.map.creation import asarray
from anygpu._runtime.launcher import device_of

HOST_VALUES = (list, tuple, range, np.ndarray, np.generic, int, float, complex)


def beside(name: str, x: Array, values: Any, precision: DType | None = None) -> Array:
    """`values` on the device of `x`. Python's floats get its precision, or the one given."""
    if isinstance(values, Array):
        device_of(name, [x._storage, values._storage])
        return values
    found = asarray(values, device=x.device)
    if hasattr(values, "dtype") or not dtypes.is_inexact(found.dtype):
        return found
    precise = dtypes.promote(found.dtype, precision or dtypes.real_of(x.dtype))
    return found if precise == found.dtype else asarray(values, dtype=precise, device=x.device)


def first_operand(name: str, value: Any) -> Array:
    """For a call among whose arguments no array names a device."""
    if not isinstance(value, HOST_VALUES):
        raise TypeError(f"{name} takes arrays, lists or numbers, not {type(value).__name__}")
    return asarray(value)


def arrays_of(name: str, *values: Any) -> list[Array]:
    """All as arrays, beside the first that is one; if none is, on the default device."""
    first = next((value for value in values if isinstance(value, Array)), None)
    if first is None:
        if not values:
            return []
        first = first_operand(name, values[0])
        values = first, *values[1:]
    return [beside(name, first, value) for value in values]


def comparable(name: str, x: Array, values: Any) -> Array:
    """As `beside`. Under a float32 default, a Python number takes the dtype of `x` if it can."""
    if dtypes.follows_numpy():
        return beside(name, x, values)
    if dtypes.is_inexact(x.dtype):
        if type(values) not in (int, float):
            return beside(name, x, values)
        with np.errstate(over="ignore"):
            return asarray(float(values), dtype=x.dtype, device=x.device)
    is_integer = type(values) is int and x.dtype != dtypes.bool_
    if is_integer and np.iinfo(x.dtype).min <= values <= np.iinfo(x.dtype).max:
        return asarray(values, dtype=x.dtype, device=x.device)
    return beside(name, x, values, dtypes.float64)


def compared_dtype(a: Array, b: Array) -> DType:
    """One that keeps the values of both apart."""
    dtype = dtypes.promote(a.dtype, b.dtype)
    if dtypes.is_inexact(a.dtype) != dtypes.is_inexact(b.dtype):
        dtype = dtypes.promote(dtype, dtypes.float64)
    return dtype
