"""NumPy's other products, and diagonals."""

from __future__ import annotations

import math
import operator
from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays
from anygpu._core.layout import Layout, axis_index
from anygpu._ops.components import is_complex
from anygpu._ops.gemm.matmul import matmul
from anygpu._ops.index.views import moveaxis
from anygpu._ops.map.arithmetic import conj, multiply
from anygpu._ops.map.creation import assign, zeros
from anygpu._ops.operands import arrays_of
from anygpu._ops.reduce import reduction


def _over_last_axes(name: str, x1: Any, x2: Any, second_axis: int) -> Array:
    a, b = arrays_of(name, x1, x2)
    if not a.ndim or not b.ndim:
        return multiply(a, b) if dtypes.follows_numpy() else multiply(x1, x2)
    right = moveaxis(b, max(second_axis, -b.ndim), 0)
    if a.shape[-1] != len(right):
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} differ along the summed axes")
    product = matmul(a, right.reshape(len(right), math.prod(right.shape[1:])))
    return product.reshape((*a.shape[:-1], *right.shape[1:]))


def dot(a: Any, b: Any, /) -> Array:
    """Sums over the last axis of `a`, and the last but one of `b` or else its only one."""
    return _over_last_axes("dot", a, b, -2)


def inner(a: Any, b: Any, /) -> Array:
    """Sums over the last axes of both."""
    return _over_last_axes("inner", a, b, -1)


def vdot(a: Any, b: Any, /) -> Array:
    """The dot product of the flattened arrays, of which the first is conjugated."""
    a, b = (x.reshape(-1) for x in arrays_of("vdot", a, b))
    return _over_last_axes("vdot", conj(a) if is_complex(a) else a, b, -1)


def outer(a: Any, b: Any, /) -> Array:
    """Each value of `a` times each of `b`, as a matrix."""
    a, b = (x.reshape(-1) for x in arrays_of("outer", a, b))
    return multiply(a[:, None], b)


def kron(a: Any, b: Any, /) -> Array:
    """The Kronecker product: a block for each value of `a`, which is that value times `b`."""
    a, b = arrays_of("kron", a, b)
    ndim = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (ndim - x.ndim)] for x in (a, b))
    blocks = multiply(a[(slice(None), None) * ndim], b[(None, slice(None)) * ndim])
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


def diagonal(x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A view of the diagonal of two axes, as the last axis. A positive `offset` is above it."""
    check_arrays("diagonal", x)
    first, second = (axis_index("diagonal", axis, x.ndim) for axis in (axis1, axis2))
    if first == second:
        raise ValueError(f"diagonal: axes {axis1} and {axis2} are the same")
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    starts = slice(max(-operator.index(offset), 0), None), slice(max(offset, 0), None)
    shape, strides, start = x._layout.permuted([*others, first, second]).indexed((..., *starts))
    return x._view(
        Layout((*shape[:-2], min(shape[-2:])), (*strides[:-2], sum(strides[-2:])), start)
    )


def trace(x: Array, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    """The sum of a `diagonal`."""
    return reduction.sum(diagonal(x, offset, axis1, axis2), -1, dtype)


def diag(x: Array, /, k: int = 0) -> Array:
    """The diagonal `k` of a matrix, or the matrix that has a row there and zeros elsewhere."""
    check_arrays("diag", x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag takes one or two dimensions, not shape {x.shape}")
    result = zeros((x.size + abs(k),) * 2, dtype=x.dtype, device=x.device)
    assign(diagonal(result, k), x)
    return result
