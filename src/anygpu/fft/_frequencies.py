"""The frequencies of a transform's outputs, and their order."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays
from anygpu._core.default_float import default_float
from anygpu._core.layout import axis_index
from anygpu._ops.index.padding import roll
from anygpu._ops.map.creation import DeviceLike, asarray


def _frequencies(name: str, n: int, d: float, dtype: Any, device: DeviceLike) -> Array:
    dtype = default_float() if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(dtype):
        raise TypeError(f"{name} gives real floats, not {dtype}")
    if operator.index(n) < 1 or float(d) == 0:
        raise ValueError(f"{name} needs a positive length and a spacing but 0, not {n} and {d}")
    return asarray(getattr(np.fft, name)(n, float(d)), dtype=dtype, device=device)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """The frequencies of `fft`'s outputs, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """The frequencies of `rfft`'s outputs, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(name: str, x: Array, axes: int | Sequence[int] | None, direction: int) -> Array:
    check_arrays(name, x)
    given = range(x.ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    chosen = tuple(axis_index(name, axis, x.ndim) for axis in given)
    shifts = tuple(direction * (x.shape[axis] // 2) for axis in chosen)
    return roll(x, shifts, axis=chosen) if chosen else x.copy()


def fftshift(x: Array, /, axes: int | Sequence[int] | None = None) -> Array:
    """A spectrum with frequency zero moved to the middle of `axes`, or of all of them."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: Array, /, axes: int | Sequence[int] | None = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
