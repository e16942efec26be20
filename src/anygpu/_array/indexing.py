"""Reading and writing the rows that an index array names."""

from __future__ import annotations

import math
from typing import Any

from anygpu._array import elementwise, hooks
from anygpu._array.array import Array, allocate
from anygpu._array.creation import as_term
from anygpu._array.hooks import Reader, Strided, Writer
from anygpu._array.kernel import launch
from anygpu._array.layout import axis_index
from anygpu._array.terms import Input, Output
from anygpu._runtime.launcher import Kernel, device_of
from anygpu.lang import Const, checked_index, global_id, i32


def check_indices(name: str, indices: Array, length: int) -> None:
    if not isinstance(indices, Array) or indices.dtype.kind not in "iu":
        found = indices.dtype if isinstance(indices, Array) else type(indices).__name__
        raise IndexError(f"{name} takes an anygpu array of integers as indices, not {found}")
    if indices.size and not length:
        raise IndexError(f"{name}: an axis of extent 0 has no valid index")


@Kernel
def _take(
    out: Writer,
    source: Reader,
    indices: Strided,
    length: i32,
    count: i32,
    rows: i32,
    runs: i32,
    width: Const[int],
) -> None:
    run, row = global_id(0), global_id(1)
    if run < runs and row < rows:
        chosen = checked_index(indices.load([row % count], 1)[0], length)
        out.store(row, run * width, source.load(row // count * length + chosen, run * width, width))


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The entries of `x` at `indices` along an axis; of the flattened array if there is none."""
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_index("take", axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    check_indices("take", indices, length)
    device = device_of("take", [x._storage, indices._storage])
    result = allocate((*before, *indices.shape, *after), x.dtype, device)
    rows, columns = math.prod(before) * indices.size, math.prod(after)
    if result.size:
        width = 1 if device.capabilities.simd_registers else math.gcd(columns, hooks.WIDEST)
        out = hooks.writer(Output.plain(result), result.ndim - len(after))
        source = hooks.reader(Input(x), x.shape, axis + 1)
        flat, runs = hooks.strided(indices.reshape(-1)), columns // width
        launch(
            _take(out, source, flat, length, indices.size, rows, runs, width, threads=(runs, rows))
        )
    return result


def set_rows(target: Array, indices: Array, values: Any, *, row_axes: int = 1) -> None:
    """`target[indices] = values`, the indices counting through the first `row_axes` axes."""
    if target.ndim < row_axes:
        raise IndexError(f"too many indices for shape {target.shape}")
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
