"""Binary search in a sorted array."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from anygpu._array import dtypes, hooks, terms
from anygpu._array.array import Array, allocate, check_arrays
from anygpu._array.creation import asarray, assign
from anygpu._array.dtypes import DType
from anygpu._array.elementwise import halves, widest_axis
from anygpu._array.hooks import Reader, Writer
from anygpu._array.indexing import take
from anygpu._array.kernel import launch
from anygpu._array.ordering import Order, order_of
from anygpu._array.parts import check_ordered
from anygpu._array.rows import batches
from anygpu._array.terms import Input, Output, Result
from anygpu._runtime.launcher import Kernel, device_of
from anygpu.lang import Const, Vector, boolean, global_id, i32, select


@Kernel
def _search(
    out: Writer,
    order: Const[Order],
    table: Reader,
    values: Reader,
    length: i32,
    bits: i32,
    size: i32,
    right: boolean,
) -> None:
    """Settles the place a bit at a time, so that all invocations take the same number of turns."""
    if global_id() < size:
        key, place = order.compared(order.encode(values.load(global_id(), 0)[0])), 0
        for bit in range(bits - 1, -1, -1):
            further = place + (1 << bit)
            other = order.compared(order.encode(table.load(0, min(further, length) - 1)[0]))
            precedes = (other < key) | right & (other == key)
            place = select(precedes & (further <= length), further, place)
        out.store(global_id(), 0, Vector([place]))


def compared_dtype(a: Array, b: Array) -> DType:
    """One that keeps the values of both apart, as far as the device allows."""
    dtype = dtypes.promote(a.dtype, b.dtype)
    if dtypes.is_inexact(a.dtype) != dtypes.is_inexact(b.dtype):
        dtype = dtypes.promote(dtype, dtypes.float64 if a.device.target.float64 else dtypes.float32)
    return dtypes.check(dtype, a.device)


def places_in(table: Array, values: Array, right: bool, dtype: DType = dtypes.int32) -> Array:
    """How many entries of a sorted, flat table precede each value; with `right`, equal ones too."""
    if widest_axis([table]) is not None:
        first, second = (places_in(table[k], values, right, dtype) for k in halves(table.shape, 0))
        return first + second
    result = allocate(values.shape, dtype, table.device)
    if not table.size or not values.size:
        assign(result, 0)
        return result
    common, length = compared_dtype(table, values), table.size
    entries = hooks.reader(terms.converted(Input(table), common), table.shape, 0)
    for out, part in batches([result, values], []):
        writer = hooks.writer(
            Output(out, terms.converted(Result(0, dtypes.int32), dtype)), out.ndim
        )
        reader = hooks.reader(terms.converted(Input(part), common), part.shape, part.ndim)
        sizes = length, length.bit_length(), out.size
        order, work = order_of(common, False), 16 * out.size * length.bit_length()
        launch(_search(writer, order, entries, reader, *sizes, right, threads=out.size, work=work))
    return result


def beside(name: str, x: Array, values: Any) -> Array:
    """`values` as an array on the device of `x`. Python's floats get the precision of `x`."""
    if isinstance(values, Array):
        device_of(name, [x._storage, values._storage])
        return values
    found = asarray(values, device=x.device)
    if not hasattr(values, "dtype") and dtypes.is_inexact(found.dtype):
        precise = dtypes.promote(found.dtype, dtypes.real_of(x.dtype))
        return found if precise == found.dtype else asarray(values, dtype=precise, device=x.device)
    return found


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
    return places_in(table, values, side == "right", dtypes.index_dtype(x1.device))


def comparable(name: str, x: Array, values: Any) -> Array:
    """As `beside`, but a Python number takes the dtype of `x` where it can, as in `x == number`."""
    is_integer = type(values) is int and x.dtype.kind in "iu"
    if is_integer and np.iinfo(x.dtype).min <= values <= np.iinfo(x.dtype).max:
        return asarray(values, dtype=x.dtype, device=x.device)
    if type(values) in (int, float) and dtypes.is_inexact(x.dtype):
        with np.errstate(over="ignore"):
            return asarray(float(values), dtype=x.dtype, device=x.device)
    return beside(name, x, values)
