"""Arrays as text."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu._core.array import Array
from anygpu._core.operator import is_tracing
from anygpu._numpy.joining import concat


def _is_abridged(x: Array) -> bool:
    return bool(x.size > np.get_printoptions()["threshold"])


def _values(x: Array, **options: Any) -> str:
    """As NumPy prints them. Of a large array, only the corners are read."""
    if not _is_abridged(x):
        return np.array2string(np.asarray(x), **options)
    edge = np.get_printoptions()["edgeitems"]
    # The longest axes first, so that the copies are small.
    for extent, axis in sorted(zip(x.shape, range(x.ndim), strict=True), reverse=True):
        if extent > 2 * edge + 1:  # one entry more is kept, for NumPy to leave out
            ends = slice(edge + 1), slice(extent - edge, None)
            x = concat([x[(slice(None),) * axis + (end,)] for end in ends], axis)
    return np.array2string(np.asarray(x), threshold=0, **options)


def as_text(x: Array, labelled: bool) -> str:
    if x._storage.placeholder or is_tracing():
        return f"<traced Array of shape {x.shape}, {x.dtype}>"
    x = x._constant()
    if not labelled:
        return _values(x)
    shape = f", shape={x.shape}" if _is_abridged(x) or (x.ndim > 1 and not x.size) else ""
    text = _values(x, separator=", ", prefix="Array(")
    return f"Array({text}{shape}, dtype={x.dtype}, device='{x.device}')"
