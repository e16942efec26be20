"""Python numbers, converted to a tensor's dtype as PyTorch converts them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import DType

NUMBERS = (bool, int, float, complex)


def wrapped(value: Any, dtype: DType) -> Any:
    """An integer keeps its low bits."""
    if dtype.kind == "b":
        return bool(value)
    if dtype.kind not in "iu":
        return value
    span = 1 << 8 * dtype.itemsize
    low = -span // 2 if dtype.kind == "i" else 0
    return (int(value) - low) % span + low


def rounded(value: Any, dtype: DType) -> Any:
    if not dtypes.is_float(dtype):
        return wrapped(value, dtype)
    with np.errstate(over="ignore"):
        return float(np.array(float(value)).astype(dtype))


@functools.cache
def _largest(dtype: DType) -> float:
    return float(ag.finfo(dtype).max)


def checked(value: Any, dtype: DType) -> Any:
    """Raises for a number out of range. Small negative ones wrap into an unsigned dtype."""
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        fits = (bounds.min or -bounds.max) <= value <= bounds.max
    elif dtypes.is_float(dtype) and not isinstance(value, complex):
        fits = not math.isfinite(value) or abs(value) <= _largest(dtype)
    else:
        fits = dtype.kind in "bc"
    if not fits:
        raise RuntimeError(f"value cannot be converted to type {dtype} without overflow: {value}")
    return wrapped(value, dtype)


def as_array(value: Any, like: Array) -> Array:
    if isinstance(value, Array):
        return value
    return ag.full((), value, dtype=like.dtype, device=like.device)
