"""Copies whose source runs along another axis than their destination, through tiles."""

from __future__ import annotations

import math

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._compiler.terms import Output, Result
from anygpu._core import dtypes
from anygpu._core.dtypes import DType
from anygpu._core.layout import merge_axes
from anygpu._integers import ceil_div
from anygpu._ops.sizing import run_width, simd_lanes
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu.lang import Const, Vector, barrier, group_id, i32, local_id, shared, workgroup_size

_TILE = 32
SHORTEST_SIDE = 16  # or else most of each tile would be empty
_FEWEST_ELEMENTS = 2048


@Kernel
def _transpose(
    out: Writer,
    source: Reader,
    kind: Const[type],
    rows: i32,  # of each matrix in `out`; `source` has that many columns
    columns: i32,
    read_width: Const[int],
    write_width: Const[int],
) -> None:
    tile = shared(kind, _TILE * (_TILE + 1))  # type: ignore[var-annotated]
    left, top, matrix = group_id(0) * _TILE, group_id(1) * _TILE, group_id(2)
    own, threads = local_id(), workgroup_size()

    def place(start: int, width: int) -> tuple[int, int]:
        across = _TILE // width
        if threads <= across:  # said apart, so that the compiler sees one line for all lanes
            return start // across, (start % across + own) * width
        return (start + own) // across, own % across * width

    for start in range(0, _TILE * _TILE // read_width, threads):
        line, first = place(start, read_width)
        if left + line < columns and top + first < rows:
            values = source.load(matrix * columns + left + line, top + first, read_width)
            for i, value in enumerate(values):
                tile[line * (_TILE + 1) + first + i] = value
    barrier()
    for start in range(0, _TILE * _TILE // write_width, threads):
        line, first = place(start, write_width)
        if top + line < rows and left + first < columns:
            run = Vector([tile[(first + i) * (_TILE + 1) + line] for i in range(write_width)])
            out.store(matrix * rows + top + line, left + first, run)


def transposed(
    out: Writer, source: Reader, dtype: DType, shape: tuple[int, int, int], device: Device
) -> Command:
    """`out` sees `shape` as matrices, rows and columns; `source` gives each matrix transposed."""
    matrices, rows, columns = shape
    lanes = simd_lanes(device)
    widths = [run_width(device, extent) for extent in (rows, columns)]
    return _transpose(
        *(out, source, dtypes.ELEMENT[dtype], rows, columns, *widths),
        groups=(ceil_div(columns, _TILE), ceil_div(rows, _TILE), matrices),
        workgroup=lanes or 128,
        work=24 * math.prod(shape),
    )


def crossed_axes(output: Output) -> tuple[list[int], int, int] | None:
    """If every large input is contiguous along one axis, and the destination along another.

    Gives the merged extents, and those two axes among them.
    """
    array = output.array
    if output.rows is not None or array.ndim < 2 or array.size < _FEWEST_ELEMENTS:
        return None
    inputs = [layout.strides for layout in terms.layouts(output.term)]
    if not inputs or array._layout.strides in inputs:
        return None
    extents, (own, *others) = merge_axes(array.shape, [array._layout.strides, *inputs])
    fastest = {strides.index(1) if 1 in strides else -1 for strides in others if all(strides)}
    if len(fastest) != 1 or 1 not in own or terms.has_swaps(output.term):
        return None
    down, across = fastest.pop(), own.index(1)
    if down in (-1, across) or min(extents[down], extents[across]) < SHORTEST_SIDE:
        return None
    return extents, down, across


def tiled_command(output: Output) -> Command | None:
    if (crossed := crossed_axes(output)) is None:
        return None
    array, (extents, down, across) = output.array, crossed
    term = terms.reshaped(output.term, tuple(extents))
    assert term is not None
    outer = [axis for axis in range(len(extents)) if axis not in (down, across)]
    read, wide = [*outer, across, down], dtypes.widened(array.dtype)
    term = terms.converted(terms.viewed(term, lambda layout: layout.permuted(read)), wide)
    source = fused_io.reader(term, tuple(extents[axis] for axis in read), len(outer) + 1)
    target = array._view(array.reshape(extents)._layout.permuted([*outer, down, across]))
    out = fused_io.writer(
        Output(target, terms.converted(Result(0, wide), array.dtype)), len(outer) + 1
    )
    shape = (math.prod(extents[axis] for axis in outer), extents[down], extents[across])
    return transposed(out, source, wide, shape, array.device)
