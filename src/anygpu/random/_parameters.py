"""Checks the sizes, dtypes and parameters of a draw."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.default_float import default_float
from anygpu._core.dtypes import DType
from anygpu._core.host_values import as_numpy
from anygpu._core.layout import Shape, broadcast_shapes
from anygpu._ops.requiring import require
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import MAX_ELEMENTS

Parameter: TypeAlias = Array | ArrayLike
Size: TypeAlias = int | Sequence[int] | None


class Range(NamedTuple):
    low: float
    high: float
    words: str


@functools.cache
def _within(allowed: Range, dtype: DType) -> Range:
    """Narrowed to what a float dtype can hold. Devices may flush subnormals to zero."""
    limits = np.finfo(dtype)
    least = 2 * float(limits.tiny) if allowed.low > 0 else max(allowed.low, float(limits.min))
    words = allowed.words.format(dtype)
    return Range(least, min(allowed.high, float(limits.max)), words)


FINITE = Range(-math.inf, math.inf, "finite in {}")
NOT_NEGATIVE = Range(0.0, math.inf, "0 or more, and finite in {}")
# Shapes and degrees of freedom. GPUs cannot divide by the very largest floats.
POSITIVE = Range(math.ulp(0.0), 1e30, "above 0 in {}, and at most 1e30")
PROBABILITY = Range(0.0, 1.0, "from 0 to 1")


def whole_number(name: str, what: str, value: Any, most: int = MAX_ELEMENTS) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name}: {what} must be an integer, not {value!r}")
    if not 0 <= operator.index(value) <= most:
        raise ValueError(f"{name}: {what} must be from 0 to {most:,}, not {value}")
    return operator.index(value)


def shape_of(name: str, size: Size, shapes: Sequence[Shape] = ()) -> Shape:
    """The result's shape, given those of the parameters."""
    shape = common = broadcast_shapes(name, list(shapes)) if any(shapes) else ()
    if size is not None:
        listed = isinstance(size, tuple | list) or getattr(size, "ndim", 0) > 0
        extents: Any = size if listed else [size]
        shape = tuple(whole_number(name, "size", extent) for extent in extents)
        pairs = zip(reversed(common), reversed(shape), strict=False)
        if len(common) > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
            raise ValueError(f"{name}: parameters of shape {common} do not fit size {shape}")
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"{name}: one draw has at most 2**31 - 1 elements, not shape {shape}")
    return shape


def shapes_of(values: Iterable[Any]) -> list[Shape]:
    return [getattr(value, "shape", ()) for value in values]


def float_dtype(name: str, dtype: Any, values: Iterable[Any] = ()) -> DType:
    """As asked; else float64 if a parameter on the device is; else the default float."""
    if dtype is None:
        wide = any(isinstance(value, Array) and value.dtype == dtypes.float64 for value in values)
        return dtypes.float64 if wide else default_float()
    if np.dtype(dtype) not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"{name} draws float32 or float64, not {np.dtype(dtype)}; use `astype`")
    return dtypes.as_dtype(dtype)


def numbers(name: str, what: str, value: Any, device: Device, whole: bool = False) -> Any:
    """A Python number, a NumPy array, or an array on the device."""
    if type(value) is int or (type(value) is float and not whole):
        return value
    if not isinstance(value, Array):
        value = as_numpy(value)
    elif value.device is not device:
        raise ValueError(
            f"{name}: {what} is on {value.device} and the generator on {device}; "
            "move it with `.to_device()`"
        )
    real = value.dtype.kind in "biuf" or value.dtype == dtypes.bfloat16
    if not (value.dtype.kind in "iu" if whole else real):
        raise TypeError(
            f"{name}: {what} takes {'integers' if whole else 'real numbers'}, not {value.dtype}"
        )
    return value if isinstance(value, Array) or value.ndim else value.item()


def _check_range(name: str, what: str, value: Any, allowed: Range) -> None:
    holds, found = (value >= allowed.low) & (value <= allowed.high), ""
    if not isinstance(value, Array) and holds is not True and not np.all(holds):
        found = f", not {np.asarray(value)[np.logical_not(holds)].flat[0]}"
    require(holds, f"{name}: {what} must be {allowed.words}{found}")


def real(name: str, what: str, value: Any, allowed: Range, dtype: DType, device: Device) -> Any:
    """A checked parameter, which is to be used as `dtype` but has not yet been rounded to it."""
    allowed = _within(allowed, dtype)
    if value.__class__ in (int, float) and allowed.low <= value <= allowed.high:
        return value * 1.0  # `float` would keep `jit` from making a parameter of it
    value = numbers(name, what, value, device)
    if isinstance(value, Array) and value.dtype != dtypes.float64:
        value = value.astype(dtype, copy=False)
    elif isinstance(value, np.ndarray):
        value = value.astype(np.float64)
    _check_range(name, what, value, allowed)
    return float(value) if isinstance(value, int) else value


def check_whole(name: str, what: str, value: Any, low: int, high: int) -> None:
    """For integers that `numbers` has passed."""
    words = f"from {low:,} to {high:,}"
    if not isinstance(value, int):  # a bound outside its dtype cannot be compared with it
        limits = np.iinfo(value.dtype)
        if low <= limits.min and limits.max <= high:
            return
        low, high = max(low, limits.min), min(high, limits.max)
    _check_range(name, what, value, Range(low, high, words))
