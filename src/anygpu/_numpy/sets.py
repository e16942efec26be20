"""Distinct values and membership, from sorted order."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from anygpu._compiler.terms import Number
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.complexes import Complex
from anygpu._core.layout import axis_index
from anygpu._numpy.joining import concat
from anygpu._numpy.ranges import arange
from anygpu._ops.components import is_complex
from anygpu._ops.index.compaction import refuse_while_tracing, true_positions
from anygpu._ops.index.indexing import take
from anygpu._ops.index.slots import write_slots
from anygpu._ops.index.views import moveaxis
from anygpu._ops.map.arithmetic import minimum
from anygpu._ops.map.creation import assign, full
from anygpu._ops.map.mapping import is_nan, mapped
from anygpu._ops.operands import arrays_of, comparable, compared_dtype
from anygpu._ops.ordering import float_key
from anygpu._ops.reduce import reduction
from anygpu._ops.scan.scan import cumsum
from anygpu._ops.sort.searching import places_in
from anygpu._ops.sort.sorting import argsort, order_by, sort


class UniqueAll(NamedTuple):
    """The named tuple that `unique_all` gives."""

    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    """The named tuple that `unique_counts` gives."""

    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    """The named tuple that `unique_inverse` gives."""

    values: Array
    inverse_indices: Array


def _differ(a: Any, b: Any, equal_nan: Any) -> Any:
    """By their keys, as the sort saw them: a driver may take subnormal numbers for zero."""
    if isinstance(a, Complex):
        apart = (float_key(a.real) != float_key(b.real)) | (float_key(a.imag) != float_key(b.imag))
    elif a.type.is_float:
        apart = float_key(a) != float_key(b)
    else:
        return a != b
    both_nan = is_nan(a) & is_nan(b)
    return apart & ~both_nan | both_nan & ~equal_nan


def _unequal(a: Array, b: Array, equal_nan: bool = False) -> Array:
    return mapped("unique", _differ, dtypes.bool_, a, b, Number(equal_nan, dtypes.bool_))


def _firsts(ordered: Array, equal_nan: bool) -> Array:
    """Whether each sorted entry, along the first axis, begins a run of equal ones."""
    marks = allocate(ordered.shape[:1], dtypes.bool_, ordered.device)
    assign(marks[:1], True)
    changes = _unequal(ordered[1:], ordered[:-1], equal_nan)
    assign(marks[1:], changes if ordered.ndim == 1 else reduction.any(changes, 1))
    return marks


def _ranks(firsts: Array, order: Array) -> Array:
    """The number of each entry's run, in the order from before the sort."""
    ranks = cumsum(firsts, dtype=dtypes.int32) - 1
    result = allocate(firsts.shape, dtypes.int64, firsts.device)
    write_slots(result, order, ranks.astype(result.dtype, copy=False), 0, distinct=True)
    return result


def _run_lengths(starts: Array, total: int) -> Array:
    counts = allocate(starts.shape, dtypes.int64, starts.device)
    assign(counts[:-1], starts[1:] - starts[:-1])
    assign(counts[-1:], total - starts[-1:])
    return counts


def _distinct(
    name: str, x: Array, wanted: tuple[bool, ...], axis: int | None = None, equal_nan: bool = False
) -> list[Array]:
    """The values, and those of their indices, inverse indices and counts that are `wanted`."""
    check_arrays(name, x)
    refuse_while_tracing(name)
    wants_indices, wants_inverse, wants_counts = wanted
    if axis is None:
        entries = x.reshape(-1)
    else:
        moved = moveaxis(x, axis_index(name, axis, x.ndim), 0)
        entries = moved.reshape(len(moved), math.prod(moved.shape[1:]))
    if axis is None and not wants_indices and not wants_inverse:
        order, ordered = None, sort(entries)
    else:
        order = argsort(entries) if axis is None else _row_order(entries)
        ordered = take(entries, order, 0)
    firsts = _firsts(ordered, equal_nan and axis is None)
    starts = true_positions(name, firsts)
    values = take(ordered, starts, 0)
    results = [
        values if axis is None else moveaxis(values.reshape(len(values), *moved.shape[1:]), 0, axis)
    ]
    if order is not None and wants_indices:
        results.append(take(order, starts))
    if order is not None and wants_inverse:
        results.append(_ranks(firsts, order).reshape(x.shape if axis is None else -1))
    return [*results, _run_lengths(starts, len(entries))] if wants_counts else results


def _row_order(rows: Array) -> Array:
    if not rows.size:
        return arange(len(rows), device=rows.device)
    return order_by(list(rows.T[::-1]), 0)


def unique(
    x: Array,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct values in order, or the distinct slices along `axis`, as in NumPy."""
    results = _distinct("unique", x, (return_index, return_inverse, return_counts), axis, equal_nan)
    return tuple(results) if len(results) > 1 else results[0]


def unique_values(x: Array, /) -> Array:
    """The distinct values in order. Each NaN is distinct."""
    return _distinct("unique_values", x, (False, False, False))[0]


def unique_counts(x: Array, /) -> UniqueCounts:
    """The distinct `values`, and their `counts`."""
    return UniqueCounts(*_distinct("unique_counts", x, (False, False, True)))


def unique_inverse(x: Array, /) -> UniqueInverse:
    """The distinct `values`, and the `inverse_indices` that rebuild `x` from them."""
    return UniqueInverse(*_distinct("unique_inverse", x, (False, True, False)))


def unique_all(x: Array, /) -> UniqueAll:
    """The distinct `values`, their first flat `indices`, `inverse_indices` and `counts`."""
    return UniqueAll(*_distinct("unique_all", x, (True, True, True)))


def isin(x1: Any, x2: Any, /, *, assume_unique: bool = False, invert: bool = False) -> Array:
    """Whether each of `x1` equals some value of `x2`; with `invert`, whether it equals none.

    `assume_unique` is NumPy's hint, and changes nothing.
    """
    if isinstance(x1, Array):
        x2 = comparable("isin", x1, x2)
    else:
        check_arrays("isin", x2)
        x1 = comparable("isin", x2, x1)
    if not x1.size or not x2.size:
        return full(x1.shape, bool(invert), device=x1.device)
    dtype = compared_dtype(x1, x2)
    if dtypes.is_float(dtype) and x1.dtype.kind + x2.dtype.kind in ("iu", "ui"):
        # float64 would round them. Only values that both int64 and uint64 hold can be equal.
        signed = x1.astype(dtypes.int64, copy=False)
        found: Array = isin(signed, x2.astype(dtypes.int64, copy=False)) & (signed >= 0)
        return ~found if invert else found
    values, table = x1.astype(dtype, copy=False), x2.astype(dtype, copy=False).reshape(-1)
    if is_complex(values):
        both = concat([values.reshape(-1), table])
        order = argsort(both)
        ranks = _ranks(_firsts(take(both, order), False), order)
        values, table = ranks[: x1.size].reshape(x1.shape), ranks[x1.size :]
    table = sort(table)
    nearest = take(table, minimum(places_in(table, values, 0), table.size - 1))
    absent = _unequal(values, nearest)
    return absent if invert else ~absent


def lexsort(keys: Any, /, axis: int = -1) -> Array:
    """The indices that sort by the last of `keys`, then by the one before it, and so on."""
    if not len(keys):
        raise ValueError("lexsort needs at least one key")
    arrays = arrays_of("lexsort", *keys)
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"lexsort: the keys have different shapes: {sorted(shapes)}")
    return order_by(arrays, axis_index("lexsort", axis, arrays[0].ndim))
