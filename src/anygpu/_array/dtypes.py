"""The dtypes that arrays can have, and how they combine."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from anygpu._runtime.device import Device
from anygpu.lang._types import ELEMENTS

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16 = np.dtype(ml_dtypes.bfloat16)

ELEMENT = {np.dtype(name): element for name, element in ELEMENTS.items()}


def is_float(dtype: DType) -> bool:
    return ELEMENT[dtype].loaded.is_float


def widened(dtype: DType) -> DType:
    """The dtype of 32 bits or more in which arithmetic on this one is done."""
    return dtype if dtype.itemsize >= 4 else float32 if is_float(dtype) else int32


def supported(device: Device) -> list[DType]:
    absent = [float64] * (not device.target.float64) + [int64, uint64] * (not device.target.int64)
    return [dtype for dtype in ELEMENT if dtype not in absent]


def check(dtype: Any, device: Device) -> DType:
    """The dtype itself, if arrays on this device can have it."""
    found: DType = np.dtype(dtype)
    if found not in ELEMENT:
        raise TypeError(f"anygpu has no dtype {found}")
    if found.itemsize == 8 and found not in supported(device):
        narrower = found.name.replace("64", "32")
        raise TypeError(f'{device} has no {found}; pass dtype=ag.{narrower} or device="cpu"')
    return found


def index_dtype(device: Device) -> DType:
    return int64 if device.target.int64 else int32


def promote(a: DType, b: DType) -> DType:
    """As NumPy, except that a float beside an integer keeps its dtype, as in PyTorch."""
    if a == b:
        return a
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if bfloat16 in (a, b):
        return float64 if float64 in (a, b) else float32
    return np.promote_types(a, b)


def promote_with_number(dtype: DType, number: bool | int | float, device: Device) -> DType:
    """A Python number adopts the array's dtype unless it is of a wider kind."""
    if isinstance(number, float):
        return dtype if is_float(dtype) else float32
    return index_dtype(device) if dtype == bool_ and not isinstance(number, bool) else dtype
