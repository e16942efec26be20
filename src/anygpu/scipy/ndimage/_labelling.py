"""Connected components, by a union-find in which each tree's root is its first element."""

from __future__ import annotations

from typing import Any

import numpy as np

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.kernel import launch
from anygpu._ops.index.compaction import refuse_while_tracing
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Buffer, atomic_min, global_id, helper, i32, unroll
from anygpu.scipy.ndimage._calling import delivered, output_dtype
from anygpu.scipy.ndimage._morphology import generate_binary_structure
from anygpu.scipy.ndimage._stencil import table

_BACKGROUND = -1
_MOST_HOPS = 1024  # in one launch; a longer path takes more rounds


@helper
def _root(parents: Buffer[i32], place: int) -> int:
    hops, parent = 0, parents[place]
    while (parent != place) & (hops < _MOST_HOPS):
        place, parent, hops = parent, parents[parent], hops + 1
    return place


@Kernel
def _join(
    parents: Buffer[i32],
    changed: Buffer[i32],
    steps: Buffer[i32],
    shape: tuple[i32, ...],
    neighbours: i32,
    size: i32,
) -> None:
    """A race can lose a link, which the next round then finds again."""
    place = global_id()
    if place < size and parents[place] != _BACKGROUND:
        own = _root(parents, place)
        if own != parents[place]:
            atomic_min(parents, place, own)
            changed[0] = 1
        for neighbour in range(neighbours):
            other, rest, stride, is_inside = place, place, 1, True
            for axis in unroll(len(shape) - 1, -1, -1):
                step = steps[neighbour * len(shape) + axis]
                is_inside &= (rest % shape[axis] + step >= 0) & (
                    rest % shape[axis] + step < shape[axis]
                )
                other, rest, stride = (
                    other + step * stride,
                    rest // shape[axis],
                    stride * shape[axis],
                )
            if is_inside and parents[other] != _BACKGROUND:
                other = _root(parents, other)
                if other != own:
                    atomic_min(parents, max(own, other), min(own, other))
                    own, changed[0] = min(own, other), 1


def label(input: Any, structure: Any = None, output: Any = None) -> Any:
    """A number from 1 for each connected region that is not zero, and how many there are."""
    x = ag.asarray(input)
    links = (
        generate_binary_structure(x.ndim, 1) if structure is None else np.asarray(structure) != 0
    )
    if links.shape != (3,) * x.ndim or (links != np.flip(links)).any():
        raise ValueError(f"label takes a symmetric structure of shape {(3,) * x.ndim}")
    refuse_while_tracing("label", "call it outside")
    places = ag.arange(x.size, dtype=dtypes.int32, device=x.device)
    parents = ag.where(x.reshape(-1) != 0, places, _BACKGROUND)
    earlier = np.argwhere(links)[: np.count_nonzero(links) // 2] - 1
    while earlier.size and x.size:
        changed = ag.zeros(1, dtypes.int32, device=x.device)
        job = table(earlier, dtypes.int32, x.device), x.shape, len(earlier), x.size
        launch(_join(parents, changed, *job, threads=x.size, work=256 * x.size * len(earlier)))
        if not changed:
            break
    numbers = ag.cumulative_sum(parents == places, dtype=dtypes.int32, include_initial=True)
    count, dtype = int(numbers[-1]), output_dtype(output, dtypes.int32)
    if int(np.asarray(count).astype(dtype)) != count:
        raise ValueError(f"label: an `output` of {dtype} cannot number {count} regions")
    labels = delivered(numbers[parents + 1].reshape(x.shape), output, dtypes.int32)
    return count if isinstance(output, Array) else (labels, count)
