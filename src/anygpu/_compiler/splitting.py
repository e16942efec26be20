"""Cuts work into parts whose arrays each fit in a binding."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from anygpu._core.array import Array
from anygpu._core.layout import Shape
from anygpu._runtime.launcher import MAX_ELEMENTS, binding_limit
from anygpu._runtime.storage import Storage


def fits_binding(storage: Storage) -> bool:
    return storage.size <= min(binding_limit(storage.device), MAX_ELEMENTS)


def widest_axis(arrays: Sequence[Array]) -> int | None:
    """The axis to cut, if one of the arrays is too large for a binding."""
    widest = max(arrays, key=lambda array: array._binding().size)
    if widest._binding().size <= min(binding_limit(widest.device), MAX_ELEMENTS):
        return None
    shape, strides, _ = widest._layout
    return max(range(len(shape)), key=lambda axis: (shape[axis] - 1) * abs(strides[axis]))


def bisected(shape: Shape, axis: int) -> list[tuple[slice, ...]]:
    middle = shape[axis] // 2
    middle -= middle % 16 if middle > 16 else 0  # keeps vectors and pairs whole
    return [(slice(None),) * axis + (part,) for part in (slice(middle), slice(middle, None))]


def batches(
    arrays: Sequence[Array], whole: Collection[int], scratch: int = 0
) -> Iterator[Sequence[Array]]:
    """Matching parts of the arrays that each fit a binding, cut on any axis but those in `whole`.

    `scratch` is the bytes for each element of the first array that must fit one as well.
    """
    first = arrays[0]
    free = [axis for axis, extent in enumerate(first.shape) if axis not in whole and extent > 1]
    roomy = first.size * scratch <= binding_limit(first.device)
    if not free and (size := max(array.size for array in arrays)) > MAX_ELEMENTS:
        raise ValueError(f"this operation works along at most 2**31 - 1 elements, not {size:,}")
    if not free or (roomy and widest_axis(arrays) is None):
        yield arrays
        return
    strides = max(arrays, key=lambda array: array._binding().size)._layout.strides
    axis = max(free, key=lambda axis: (first.shape[axis] - 1) * abs(strides[axis]))
    for key in bisected(first.shape, axis):
        yield from batches([array[key] for array in arrays], whole, scratch)


def bindable(out: Array, x: Array, axes: int = 1) -> Iterator[tuple[Array, Array]]:
    """Both arrays, halved along their first `axes` axes until each part fits in a binding."""
    axis = next((axis for axis in range(axes) if x.shape[axis] > 1), None)
    if axis is not None and widest_axis([out, x]) is not None:
        for key in bisected(x.shape, axis):
            yield from bindable(out[key], x[key], axes)
    elif out.size:
        yield out, x
