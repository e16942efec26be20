"""How far results on the host are from what they should be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core import dtypes


def nmse(got: NDArray[Any], wanted: NDArray[Any]) -> float:
    """Σ(got - wanted)² / Σ wanted², with `wanted` rounded to the dtype of `got`.

    It is infinite if NaNs or infinities are not in the same places, or if integers differ at all.
    """
    if dtypes.is_complex(got.dtype):
        return nmse(np.stack([got.real, got.imag]), np.stack([wanted.real, wanted.imag]))
    if not dtypes.is_float(got.dtype):
        exact = got.view(np.uint8) if got.dtype == dtypes.bool_ else got
        return 0.0 if np.array_equal(exact, wanted) else math.inf
    with np.errstate(all="ignore"):
        a, b = got.astype(np.float64), wanted.astype(got.dtype).astype(np.float64)
        finite = np.isfinite(b)
        if not np.isfinite(a[finite]).all() or not np.array_equal(a[~finite], b[~finite], True):
            return math.inf
        scale = np.abs(b[finite]).max(initial=0.0)
        if not scale:
            return math.inf if a[finite].any() else 0.0
        a, b = a[finite] / scale, b[finite] / scale
        return float(np.sum((a - b) ** 2) / np.sum(b**2))
