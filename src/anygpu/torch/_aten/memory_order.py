"""Arrays keep whatever order of axes they have in memory, so that no step transposes an image."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu._core.array import Array
from anygpu._core.dtypes import DType
from anygpu._core.operator import derive_once

Order = tuple[int, ...]  # axes, outermost first


def order_of(strides: Sequence[int | None]) -> Order:
    """The plain order, where a stride is unknown or repeats values."""
    steps = [abs(stride or 0) for stride in strides]
    axes = range(len(steps))
    return tuple(sorted(axes, key=lambda axis: -steps[axis]) if all(steps) else axes)


def memory_order(x: Array) -> Order:
    shape, strides, _ = x._layout
    return order_of([s if n > 1 else x.size << 20 for n, s in zip(shape, strides, strict=True)])


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def permuted(x: Array, order: Order) -> Array:
    return x._view(x._layout.permuted(order))


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype == dtype:
        return x
    order = memory_order(x)
    return permuted(permuted(x, order).astype(dtype), inverse(order))


def arranged(x: Array, order: Order, dtype: DType) -> Array:
    """`x`, dense in this order. All who ask for the same share one copy."""
    ordered = permuted(x, order)
    if ordered._layout.is_dense and x.dtype == dtype:
        return x
    key = "arranged", x._identity(), order, dtype
    return derive_once(key, [x._storage], lambda: permuted(ordered.astype(dtype), inverse(order)))
