"""The methods of ufuncs, such as `add.at` and `maximum.accumulate`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from anygpu._compiler.terms import Input
from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays, scalar_if_lone
from anygpu._core.host_values import as_numpy
from anygpu._core.layout import axis_index
from anygpu._core.operator import is_tracing
from anygpu._numpy.joining import concat, stack
from anygpu._numpy.reduction_options import replaced, with_options
from anygpu._numpy.scattering import scatter_reduce
from anygpu._ops.index.index_keys import selection
from anygpu._ops.index.indexing import _slots as slots_of
from anygpu._ops.index.indexing import check_writable, take
from anygpu._ops.index.views import broadcast_to, moveaxis
from anygpu._ops.map.creation import asarray, assign, empty, full
from anygpu._ops.map.ufuncs import mask_of, write_out
from anygpu._ops.operands import arrays_of, beside, first_operand
from anygpu._ops.reduce import reduction
from anygpu._ops.reduce.reduction import Axes, Over, total_dtype
from anygpu._ops.scan.scan import cumprod, cumsum

Ufunc = Callable[..., Array]

_REDUCTIONS: dict[str, Ufunc] = {
    "add": reduction.sum,
    "multiply": reduction.prod,
    "maximum": reduction.max,
    "minimum": reduction.min,
    "logical_and": reduction.all,
    "logical_or": reduction.any,
}
_SCANS: dict[str, Ufunc] = {"add": cumsum, "multiply": cumprod}
_SCATTERS: dict[str, Literal["sum", "prod", "max", "min"]] = {
    "add": "sum",
    "subtract": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
}
# These may be grouped as a tree. Any other takes a launch for each value along the axis.
_ASSOCIATIVE = frozenset(_REDUCTIONS) | {
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_xor"),
    *("fmax", "fmin", "gcd", "lcm", "hypot", "logaddexp", "logaddexp2"),
}


def _operand(function: Ufunc, method: str, values: Any, dtype: Any) -> Array:
    """In the dtype of the results, since those are fed back in."""
    name = f"{function.__name__}.{method}"
    x = values if isinstance(values, Array) else first_operand(name, values)
    if dtype is None and function.__name__ in _SCANS:
        dtype = total_dtype(x, None)
    elif dtype is None:
        nothing = empty(0, x.dtype, device=x.device)
        dtype = function(nothing, nothing).dtype
        if dtype == dtypes.bool_ != x.dtype and not name.startswith("logical"):
            raise TypeError(f"{name} takes bools, not {x.dtype}")
    return x.astype(dtype, copy=False)


def _finished(function: Ufunc, result: Array, out: Any) -> Array:
    if out is None:
        return scalar_if_lone(result)
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    if isinstance(out, Array) and out.shape != result.shape:
        raise ValueError(f"{function.__name__}: out has shape {out.shape}, not {result.shape}")
    return write_out(function.__name__, Input(result), result.shape, out)


def _folded(function: Ufunc, rows: Array) -> Array:
    """Along the last axis, which is not empty."""
    if function.__name__ not in _ASSOCIATIVE:
        return functools.reduce(function, moveaxis(rows, -1, 0)).astype(rows.dtype)
    while (length := rows.shape[-1]) > 1:
        half = length // 2
        pairs = function(rows[..., :half], rows[..., half : 2 * half])
        rows = concat([pairs, rows[..., -1:]], -1) if length % 2 else pairs
    return rows[..., 0].copy()


def _identity(function: Ufunc, dtype: dtypes.DType) -> Any:
    found = getattr(getattr(np, function.__name__, None), "identity", None)
    return None if found is None else np.array(found).astype(dtype)


def ufunc_reduce(
    function: Ufunc,
    array: Any,
    axis: Axes = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """Combine the values along some axes."""
    name, fast = f"{function.__name__}.reduce", _REDUCTIONS.get(function.__name__)
    options: dict[str, Any] = {"keepdims": keepdims}
    if function.__name__ in _SCANS:  # which convert as they load
        x, options["dtype"] = arrays_of(name, array)[0], dtype
    else:
        x = _operand(function, "reduce", array, dtype)
    axis = None if not x.ndim and axis in (0, -1) else axis
    if fast is not None:
        if where is not True or initial is not None:
            fast, options = with_options(fast), options | {"where": where, "initial": initial}
        return _finished(function, fast(x, axis, **options), out)
    over, identity = Over.of(name, x, axis, keepdims), _identity(function, x.dtype)
    if len(over.axes) > 1 and function.__name__ not in _ASSOCIATIVE:
        raise ValueError(f"{name} depends on the order of the values, so it takes one axis")
    start = identity if initial is None else initial
    if start is None and where is not True:
        raise ValueError(f"{name}: `where` may leave no value, so it needs `initial`")
    if start is None:
        over.check_filled()
        return _finished(function, _folded(function, over.rows(x)).reshape(over.result), out)
    if where is not True and identity is not None:
        x, where = replaced(name, x, where, identity), True
    rows = over.rows(x)
    total = full(rows.shape[:-1], start, x.dtype, device=x.device)
    if where is True:
        total = _folded(function, concat([total[..., None], rows], -1))
    else:
        masks = over.rows(broadcast_to(mask_of(name, x, where), x.shape))
        for i in range(over.count):
            function(total, rows[..., i], out=total, where=masks[..., i])
    return _finished(function, total.reshape(over.result), out)


def _scanned(function: Ufunc, x: Array) -> Array:
    """Along the first axis, from the scan of its pairs, so that the work is linear."""
    result = x.copy()
    if len(x) > 1:
        odd = _scanned(function, function(x[:-1:2], x[1::2]))
        result[1::2] = odd
        result[2::2] = function(odd[: (len(x) - 1) // 2], x[2::2])
    return result


def ufunc_accumulate(
    function: Ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Array:
    """The running results of `reduce` along an axis."""
    name, x = function.__name__, _operand(function, "accumulate", array, dtype)
    axis = axis_index(f"{name}.accumulate", axis, x.ndim)
    if name in _SCANS:
        return _finished(function, _SCANS[name](x, axis, x.dtype), out)
    rows = moveaxis(x, axis, 0)
    if name in _ASSOCIATIVE or len(rows) < 2:
        result = _scanned(function, rows)
    else:
        running = [rows[0]]
        for row in rows[1:]:
            running.append(function(running[-1], row))
        result = stack(running)
    return _finished(function, moveaxis(result, 0, axis), out)


def ufunc_reduceat(
    function: Ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Array:
    """`reduce` from each index up to the next; where that is no greater, the value at the index."""
    x, starts = _operand(function, "reduceat", array, dtype), as_numpy(indices)
    name = f"{function.__name__}.reduceat"
    rows = moveaxis(x, axis_index(name, axis, x.ndim), 0)
    if starts.ndim != 1 or (starts < 0).any():
        raise IndexError(f"{name} takes a row of indices from 0 up, not {starts.tolist()}")
    result, starts = take(rows, starts, 0), starts.astype(np.int64)
    rest = np.maximum(np.diff(starts, append=len(rows)) - 1, 0)
    segments = np.repeat(np.arange(len(starts)), rest)
    places = np.arange(len(segments)) + (starts + 1 - (np.cumsum(rest) - rest))[segments]
    ufunc_at(function, result, segments, take(rows, places, 0))
    return _finished(function, moveaxis(result, 0, axis), out)


def ufunc_outer(function: Ufunc, a: Any, b: Any, /, **options: Any) -> Array:
    """The function of each value of `a` and each of `b`."""
    a, b = arrays_of(f"{function.__name__}.outer", a, b)
    return function(a[(..., *[None] * b.ndim)], b, **options)


def _in_rounds(function: Ufunc, table: Array, slots: Array, values: Array | None) -> None:
    """Each round takes the next value of every slot that has one left."""
    if is_tracing():
        raise RuntimeError(
            f"{function.__name__}.at reads its indices, so `jit` cannot trace it; "
            "that of `add`, `subtract`, `multiply`, `maximum` and `minimum` it can"
        )
    keys = np.asarray(slots).astype(np.int64)
    keys = np.where((keys < 0) & (keys >= -len(table)), keys + len(table), keys)
    order = np.argsort(keys, kind="stable")
    rounds = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    by_round = order[np.argsort(rounds, kind="stable")]
    for own in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        operands = [table[keys[own]]] + ([] if values is None else [values[own]])
        table[keys[own]] = function(*operands)


def ufunc_at(function: Ufunc, a: Array, indices: Any, b: Any = None, /) -> None:
    """`a[indices] = function(a[indices], b)`, once for each time that an index occurs."""
    name = f"{function.__name__}.at"
    check_arrays(name, a)
    if (b is None) == hasattr(function, "reduce"):
        raise ValueError(f"{name} takes {'a' if b is None else 'no'} second operand")
    chosen = selection(a, indices)
    view, axis, axes = chosen.view, chosen.axis, chosen.axes
    check_writable(name, view)
    if not chosen.indices:
        assign(view, function(view) if b is None else function(view, b))
        return
    slots = slots_of(chosen)
    shape = (*view.shape[:axis], *slots.shape, *view.shape[axis + axes :])
    if 0 in shape:
        return
    target = moveaxis(view, range(axis, axis + axes), range(axes))
    table, values = target.reshape(math.prod(target.shape[:axes]), -1), None
    if b is not None:
        is_number = type(b) in (int, float) and dtypes.promote_with_number(a.dtype, b) == a.dtype
        given = asarray(b, a.dtype, device=a.device) if is_number else beside(name, a, b)
        order = range(axis, axis + slots.ndim), range(slots.ndim)
        values = moveaxis(broadcast_to(given, shape), *order).reshape(slots.size, -1)
    kind, slots = _SCATTERS.get(function.__name__), slots.reshape(-1)
    if values is not None and kind and _adds_up_alike(kind, a.dtype, values.dtype):
        values = values.astype(a.dtype, copy=False)
        values = -values if function.__name__ == "subtract" else values
        table = scatter_reduce(table, 0, broadcast_to(slots[:, None], values.shape), values, kind)
    else:
        table = table.copy()
        _in_rounds(function, table, slots, values)
    assign(target, table.reshape(target.shape))


def _adds_up_alike(kind: str, target: dtypes.DType, given: dtypes.DType) -> bool:
    """Whether converting the values first gives the same as converting each step's result."""
    if target.kind in "iu" and given.kind in "iu" and kind in ("sum", "prod"):
        return True  # they wrap alike
    return dtypes.is_inexact(target) or dtypes.promote(target, given) == target
