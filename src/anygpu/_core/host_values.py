"""Looks at lists and NumPy arrays before their values go to a device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core.array import Array

_NUMBERS = frozenset({bool, int, float, complex})
_PLAIN = frozenset({np.ndarray, np.memmap})


def _check_subclass(values: NDArray[Any]) -> None:
    if hasattr(values, "filled") and isinstance(values, np.ma.MaskedArray):
        if np.any(values.mask):
            raise TypeError(
                "anygpu has no masked arrays, and would lose this one's mask; "
                "pass `x.compressed()`, or `x.filled(numpy.nan)` to a function such as `nanmean`"
            )
        values = values.data
    if type(values) not in _PLAIN:
        raise TypeError(
            f"anygpu would lose what a {type(values).__name__} means beyond its values; "
            "if those are all that matter, pass `numpy.asarray(x)`"
        )


def find_array(data: Any) -> Array | None:
    """The first anygpu array in nested lists. Refuses masks, units and their kind on the way."""
    if isinstance(data, Array):
        return data
    if isinstance(data, np.ndarray):
        _check_subclass(data)
    elif isinstance(data, list | tuple) and not _NUMBERS.issuperset(map(type, data)):
        for item in data:
            if (found := find_array(item)) is not None:
                return found
    return None


def as_numpy(data: Any, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    """`numpy.asarray`, which refuses to drop a mask or another subclass's meaning."""
    find_array(data)
    return np.asarray(data, dtype, copy=copy)
