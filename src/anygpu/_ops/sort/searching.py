"""Binary search in a sorted array."""

from __future__ import annotations

from typing import Any, Literal

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._compiler.splitting import batches, bisected, widest_axis
from anygpu._compiler.terms import Input, Output, Result
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._ops.components import check_ordered
from anygpu._ops.index.indexing import take
from anygpu._ops.launch_cache import launch_cached
from anygpu._ops.map.creation import assign
from anygpu._ops.operands import comparable, compared_dtype
from anygpu._ops.ordering import Order, order_of
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Const, Vector, global_id, i32, select


@Kernel
def _search(
    out: Writer,
    order: Const[Order],
    table: Reader,
    values: Reader,
    length: i32,
    bits: i32,
    size: i32,
    ties: i32,
) -> None:
    """Settles the place a bit at a time, so that all invocations take the same number of turns."""
    if global_id() < size:
        key, place = order.compared(order.encode(values.load(global_id(), 0)[0])), 0
        for bit in range(bits - 1, -1, -1):
            further = place + (1 << bit)
            other = order.compared(order.encode(table.load(0, min(further, length) - 1)[0]))
            precedes = (other < key) | (further <= ties) & (other == key)
            place = select(precedes & (further <= length), further, place)
        out.store(global_id(), 0, Vector([place]))


@launch_cached
def places_in(table: Array, values: Array, ties: int, dtype: DType = dtypes.int32) -> Array:
    """How many entries of a sorted row precede each value. The first `ties` do so when equal."""
    if widest_axis([table]) is not None:
        first, second = (table[key] for key in bisected(table.shape, 0))
        later = places_in(second, values, max(ties - first.size, 0), dtype)
        return places_in(first, values, ties, dtype) + later
    result = allocate(values.shape, dtype, table.device)
    if not table.size or not values.size:
        assign(result, 0)
        return result
    common, length = compared_dtype(table, values), table.size
    entries = fused_io.reader(terms.converted(Input(table), common), table.shape, 0)
    for out, part in batches([result, values], []):
        writer = fused_io.writer(
            Output(out, terms.converted(Result(0, dtypes.int32), dtype)), out.ndim
        )
        reader = fused_io.reader(terms.converted(Input(part), common), part.shape, part.ndim)
        sizes = length, length.bit_length(), out.size
        order, work = order_of(common, False), 16 * out.size * length.bit_length()
        launch(_search(writer, order, entries, reader, *sizes, ties, threads=out.size, work=work))
    return result


def searchsorted(
    x1: Array, x2: Any, /, side: Literal["left", "right"] = "left", sorter: Any = None
) -> Array:
    """Where each of `x2` would go in the sorted `x1`: before the equal values, or after them.

    `sorter` holds the indices that sort `x1`, if it is not sorted itself. NaN counts as greatest.
    """
    check_arrays("searchsorted", x1)
    if side not in ("left", "right"):
        raise ValueError(f'searchsorted: side is "left" or "right", not {side!r}')
    table = x1 if sorter is None else take(x1, sorter)
    if x1.ndim != 1 or table.shape != x1.shape:
        raise ValueError(
            f"searchsorted takes one dimension, and a sorter as long, not shape {table.shape}"
        )
    values = comparable("searchsorted", x1, x2)
    check_ordered("searchsorted", x1, values)
    return places_in(table, values, table.size * (side == "right"), dtypes.int64)
