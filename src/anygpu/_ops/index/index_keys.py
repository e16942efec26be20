"""What a key such as `[mask, ..., [0, 2]]` selects, by NumPy's rules."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygpu._core.array import Array
from anygpu._core.host_values import as_numpy
from anygpu._runtime.launcher import device_of


class Index(NamedTuple):
    """Integers for one axis, or a mask over several. What came from the host stays there."""

    values: Array | NDArray[Any]
    axes: int

    @property
    def is_mask(self) -> bool:
        return self.values.dtype.kind == "b"


class Selection(NamedTuple):
    """`view` has had the key's basic parts applied. The indices name its axes from `axis` on."""

    view: Array
    axis: int
    indices: list[Index]

    @property
    def axes(self) -> int:
        return sum(index.axes for index in self.indices)

    def lengths(self) -> list[int]:
        """How many places each index chooses from."""
        extents = iter(self.view.shape[self.axis :])
        return [math.prod(next(extents) for _ in range(index.axes)) for index in self.indices]


def _parsed(part: Any) -> Any:
    """An `Index`, an integer, a slice, None or the ellipsis."""
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if not isinstance(part, Array | np.ndarray | bool | np.bool_) and hasattr(part, "__index__"):
        return operator.index(part)
    if isinstance(part, Sequence) and not isinstance(part, str | bytes):
        part = as_numpy(part) if np.size(part) else np.asarray(part, np.int32)
    elif isinstance(part, bool | np.bool_ | np.ndarray):
        part = as_numpy(part)
    elif not isinstance(part, Array):
        raise IndexError(
            f"an index is an integer, a slice, None, ..., or an array of integers or bools, "
            f"not {part!r}"
        )
    if part.dtype.kind not in "biu":
        raise IndexError(f"index arrays hold bools or integers, not {part.dtype}")
    return Index(part, part.ndim if part.dtype.kind == "b" else 1)


def _consumed(part: Any) -> int:
    return part.axes if isinstance(part, Index) else int(part is not None and part is not Ellipsis)


def selection(x: Array, key: Any) -> Selection:
    parts = [_parsed(part) for part in (key if isinstance(key, tuple) else [key])]
    spare = x.ndim - sum(map(_consumed, parts))
    if spare < 0:
        raise IndexError(f"too many indices for shape {x.shape}")
    basic: list[Any] = []
    indices: list[Index] = []
    named: list[int] = []  # the axes of the view that they index
    axis = 0
    for part in parts:
        if isinstance(part, Index):
            # A mask of no dimensions chooses from a new axis.
            basic += [slice(None)] * part.axes or [None]
            index = part if part.axes else Index(part.values[None], 1)
            indices.append(index)
            named += range(axis, axis + index.axes)
            axis += index.axes
        else:
            basic.append(part)
            axis += spare if part is Ellipsis else not isinstance(part, int)
    layout = x._layout.indexed(tuple(basic))
    if not indices:
        return Selection(x._view(layout), 0, [])
    # Beside an array, an integer counts as one too. Those that are not neighbours go first.
    places = [i for i, part in enumerate(parts) if isinstance(part, Index | int)]
    first = named[0] if places[-1] - places[0] < len(places) else 0
    others = [axis for axis in range(len(layout.shape)) if axis not in named]
    chosen = Selection(
        x._view(layout.permuted(others[:first] + named + others[first:])), first, indices
    )
    _check(chosen)
    return chosen


def _check(chosen: Selection) -> None:
    axis = chosen.axis
    for index in chosen.indices:
        if isinstance(index.values, Array):
            device_of("indexing", [chosen.view._storage, index.values._storage])
        extents = chosen.view.shape[axis : axis + index.axes]
        pairs = zip(index.values.shape, extents, strict=False)
        if index.is_mask and any(own not in (0, extent) for own, extent in pairs):
            raise IndexError(f"a mask of shape {index.values.shape} cannot index axes of {extents}")
        axis += index.axes
