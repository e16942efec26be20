"""Windows that taper a signal. Each is a small table, which NumPy makes and the device keeps."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core.array import Array
from anygpu._core.default_float import default_float
from anygpu._ops.map.creation import DeviceLike, asarray

__all__ = ["bartlett", "blackman", "hamming", "hanning", "kaiser"]


def _kept(values: NDArray[Any], device: DeviceLike) -> Array:
    return asarray(values, default_float(), device=device)


def bartlett(M: int, *, device: DeviceLike = None) -> Array:
    """A triangular window of `M` points."""
    return _kept(np.bartlett(M), device)


def blackman(M: int, *, device: DeviceLike = None) -> Array:
    """Blackman's window of `M` points."""
    return _kept(np.blackman(M), device)


def hamming(M: int, *, device: DeviceLike = None) -> Array:
    """Hamming's window of `M` points."""
    return _kept(np.hamming(M), device)


def hanning(M: int, *, device: DeviceLike = None) -> Array:
    """Hann's window of `M` points."""
    return _kept(np.hanning(M), device)


def kaiser(M: int, beta: float, *, device: DeviceLike = None) -> Array:
    """Kaiser's window of `M` points, which narrows as `beta` grows."""
    return _kept(np.kaiser(M, beta), device)
