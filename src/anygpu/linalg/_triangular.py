"""Triangular systems: small blocks by substitution in shared memory, and the rest by matmul."""

from __future__ import annotations

import math
from typing import Any

from anygpu._array import dtypes
from anygpu._array.array import Array
from anygpu._array.hooks import Reader, Writer
from anygpu._array.kernel import launch
from anygpu._array.layout import broadcast_shapes
from anygpu._array.rows import batches, check_arrays, row_reader, row_writer, simd_lanes
from anygpu._array.views import broadcast_to
from anygpu._runtime.launcher import Kernel, device_of
from anygpu.lang import Const, Vector, barrier, group_id, i32, local_id, shared, workgroup_size

_COLUMNS = 16  # right-hand sides that a workgroup takes
_SPARE_SHARED = 1024  # bytes


@Kernel
def _substitute(
    x: Writer,
    sides: Reader,  # may be the very array that `x` writes
    a: Reader,
    kind: Const[Any],
    n: i32,
    columns: i32,
    block: Const[int],
    unit: Const[bool],
) -> None:
    """As each row is solved, the whole workgroup takes it out of the rows below."""
    across, down = workgroup_size(0), workgroup_size(1)
    own, line, matrix = local_id(0), local_id(1), group_id(1)
    column = group_id(0) * across + own
    factors, rest = shared(kind, block * (block + 1)), shared(kind, block * across)
    for start in range(0, n * block, workgroup_size()):
        row, j = (start + local_id()) // block, (start + local_id()) % block
        if row < n and j <= row:
            factors[j * (block + 1) + row] = kind(a.load(matrix * n + row, j)[0])
    for start in range(0, n, down):
        if start + line < n:
            given = sides.load(matrix * n + start + line, min(column, columns - 1))[0]
            rest[(start + line) * across + own] = given
    for j in range(n):
        barrier()
        solved = rest[j * across + own]
        if not unit:
            solved /= factors[j * (block + 2)]
        for start in range(j + 1, n, down):
            if start + line < n:
                rest[(start + line) * across + own] -= (
                    factors[j * (block + 1) + start + line] * solved
                )
        if line == 0 and column < columns:
            x.store(matrix * n + j, column, Vector([solved]))


def _solve_lower(a: Array, x: Array, unit: bool) -> None:
    """`x` holds the right-hand sides, and gets the solution."""
    device, (n, columns) = x.device, x.shape[-2:]
    fits = 64 * (65 + _COLUMNS) * x.dtype.itemsize <= device.target.shared_bytes - _SPARE_SHARED
    block = 64 if fits else 32
    if n > block:
        half = -(-n // (2 * block)) * block
        top, bottom = x[..., :half, :], x[..., half:, :]
        _solve_lower(a[..., :half, :half], top, unit)
        bottom -= a[..., half:, :half].astype(x.dtype, copy=False) @ top
        _solve_lower(a[..., half:, half:], bottom, unit)
        return
    count, across = math.prod(x.shape[:-2]), _COLUMNS if columns > 2 else 1
    sizes = dtypes.ELEMENT[x.dtype], n, columns, block, unit
    launch(
        _substitute(
            *(row_writer(x), row_reader(x), row_reader(a), *sizes),
            groups=(-(-columns // across), count),
            workgroup=(across, max(1, (simd_lanes(device) or min(128, across * block)) // across)),
            work=8 * x.size * n,
        )
    )


def solve_triangular(a: Array, b: Array, /, *, upper: bool, unitriangular: bool = False) -> Array:
    """The `x` with `a @ x == b`, for `a` of shape (..., n, n) and `b` of (..., n, k) or (n,).

    Only the `upper` or lower triangle of `a` is read, and with `unitriangular` its diagonal counts
    as ones. A zero on the diagonal gives infinities or NaN.
    """
    name = "solve_triangular"
    check_arrays(name, a, b)
    device_of(name, [a._storage, b._storage])
    dtype = dtypes.promote(a.dtype, b.dtype)
    if not dtypes.is_float(dtype):
        raise TypeError(f"{name} takes floats, not {a.dtype} and {b.dtype}")
    sides = b[:, None] if b.ndim == 1 else b
    if min(a.ndim, sides.ndim) < 2 or a.shape[-2:] != (sides.shape[-2],) * 2:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} are not (n, n) and (n, k)")
    outer = broadcast_shapes(name, [a.shape[:-2], sides.shape[:-2]])
    result = x = broadcast_to(sides, outer + sides.shape[-2:]).astype(dtypes.widened(dtype))
    a = broadcast_to(a, outer + a.shape[-2:])
    if upper:  # which is a lower system, read from its far corner
        a, x = a[..., ::-1, ::-1], x[..., ::-1, :]
    for part, factors in batches([x, a], [x.ndim - 2, x.ndim - 1]) if x.size else ():
        _solve_lower(factors, part, bool(unitriangular))
    return (result[..., 0] if b.ndim == 1 else result).astype(dtype, copy=False)
