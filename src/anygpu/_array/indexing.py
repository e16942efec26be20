"""Reading and writing the rows that an index array names."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anygpu._array import elementwise, hooks
from anygpu._array.array import Array, allocate
from anygpu._array.creation import as_term, asarray
from anygpu._array.hooks import Reader, Strided, Writer
from anygpu._array.kernel import launch
from anygpu._array.layout import axis_index
from anygpu._array.terms import Input, Output
from anygpu._runtime.launcher import MAX_ELEMENTS, Kernel, device_of
from anygpu.lang import Const, checked_index, global_id, i32


def check_indices(name: str, indices: Array, length: int) -> None:
    if not isinstance(indices, Array) or indices.dtype.kind not in "iu":
        found = indices.dtype if isinstance(indices, Array) else type(indices).__name__
        raise IndexError(f"{name} takes an anygpu array of integers as indices, not {found}")
    if indices.size and not length:
        raise IndexError(f"{name}: an axis of extent 0 has no valid index")


def on_device(indices: Any, beside: Array) -> Any:
    if not isinstance(indices, list | np.ndarray):
        return indices
    values = np.asarray(indices)
    if values.dtype.kind not in "iu" and values.size:
        raise IndexError(f"indices are integers, not {values.dtype}")
    if values.size and max(int(values.max()), -int(values.min())) > MAX_ELEMENTS:
        raise IndexError("an index is out of range for any array")
    return asarray(values, dtype=np.int32, device=beside.device)


@Kernel
def _take(
    out: Writer,
    source: Reader,
    indices: Strided,
    length: i32,
    first: i32,  # `source` holds `held` entries of the axis, from this one on
    held: i32,
    count: i32,
    rows: i32,
    runs: i32,
    width: Const[int],
) -> None:
    run, row = global_id(0), global_id(1)
    if run < runs and row < rows:
        chosen = checked_index(indices.load([row % count], 1)[0], length) - first
        if 0 <= chosen < held:
            values = source.load(row // count * held + chosen, run * width, width)
            out.store(row, run * width, values)


def _gather(out: Array, x: Array, indices: Array, axis: int, length: int, first: int = 0) -> None:
    """`indices` is flat, and `x` the part of the source that begins at `first` along the axis."""
    cut = elementwise.widest_axis([x])
    if cut == axis:
        for key in elementwise.halves(x.shape, axis):
            _gather(out, x[key], indices, axis, length, first + (key[axis].start or 0))
        return
    cut = elementwise.widest_axis([out]) if cut is None else cut
    if cut is not None:
        for key in elementwise.halves(out.shape, cut):
            source, chosen = (x, indices[key[axis]]) if cut == axis else (x[key], indices)
            _gather(out[key], source, chosen, axis, length, first)
        return
    rows, columns = math.prod(out.shape[: axis + 1]), math.prod(out.shape[axis + 1 :])
    width = 1 if x.device.capabilities.simd_registers else math.gcd(columns, hooks.WIDEST)
    writer = hooks.writer(Output.plain(out), axis + 1)
    arrays = writer, hooks.reader(Input(x), x.shape, axis + 1), hooks.strided(indices)
    sizes = length, first, x.shape[axis], indices.size, rows, columns // width
    launch(_take(*arrays, *sizes, width, threads=(columns // width, rows)))


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The entries of `x` at `indices` along an axis; of the flattened array if there is none."""
    indices = on_device(indices, x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_index("take", axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    check_indices("take", indices, length)
    device = device_of("take", [x._storage, indices._storage])
    result = allocate((*before, *indices.shape, *after), x.dtype, device)
    if result.size:
        flat = result.reshape(*before, indices.size, *after)
        _gather(flat, x, indices.reshape(-1), axis, length)
    return result


def set_rows(target: Array, indices: Array, values: Any, *, row_axes: int = 1) -> None:
    """`target[indices] = values`, the indices counting through the first `row_axes` axes."""
    if target.ndim < row_axes:
        raise IndexError(f"too many indices for shape {target.shape}")
    indices = on_device(indices, target)
    check_indices("assignment", indices, math.prod(target.shape[:row_axes]))
    flat, row = indices.reshape(-1), target.shape[row_axes:]
    if indices._storage is target._storage:
        flat = flat.copy()
    if indices.ndim != 1 and not isinstance(values, int | float):
        term = as_term(values, indices.shape + row, target.dtype, target.device)
        whole = elementwise.evaluate("assignment", term, indices.shape + row, target.device)
        values = whole.reshape(flat.size, *row)
    term = as_term(values, (flat.size, *row), target.dtype, target.device)
    elementwise.write("assignment", Output(target, term, flat, row_axes))
