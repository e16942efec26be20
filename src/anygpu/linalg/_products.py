"""Products and diagonals, as views, elementwise work and matmul."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from anygpu._autodiff.elementwise import with_gradients
from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays
from anygpu._core.complexes import by_kind
from anygpu._core.layout import Layout, axis_index
from anygpu._numpy.joining import stack
from anygpu._ops.gemm.matmul import matmul
from anygpu._ops.index.views import moveaxis, permute_dims
from anygpu._ops.map.applying import compute
from anygpu._ops.map.arithmetic import conj
from anygpu._ops.operands import arrays_of
from anygpu._ops.reduce import reduction
from anygpu.linalg._calling import check_matrices

_square = by_kind(lambda x: x * x, lambda z: z.real * z.real + z.imag * z.imag)
with_gradients(_square, lambda gradient, x: 2 * gradient * x)


def conjugated(x: Array) -> Array:
    return conj(x) if dtypes.is_complex(x.dtype) else x


def squared(x: Array) -> Array:
    """The squares of the absolute values."""
    return compute("square", _square, x, takes="Fc", gives=dtypes.real_of)


def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes exchanged."""
    check_matrices("matrix_transpose", x)
    return x.mT


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    """A view of each matrix's diagonal, or of the one `offset` places above it."""
    check_matrices("diagonal", x)
    offset = operator.index(offset)
    (*batch, m, n), (*steps, down, across), start = x[
        ..., max(-offset, 0) :, max(offset, 0) :
    ]._layout
    return x._view(Layout((*batch, min(m, n)), (*steps, down + across), start))


def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of each `diagonal`."""
    check_matrices("trace", x)
    return reduction.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def _vectors(name: str, x1: Array, x2: Array, axis: int) -> tuple[Array, Array]:
    """Both with their axis of vectors last."""
    check_arrays(name, x1, x2)
    a, b = (moveaxis(x, axis_index(name, axis, x.ndim), -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"{name}: shapes {x1.shape} and {x2.shape} differ along axis {axis}")
    return a, b


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along an axis. The other axes broadcast."""
    a, b = _vectors("vecdot", x1, x2, axis)
    return matmul(conjugated(a)[..., None, :], b[..., None])[..., 0, 0]


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three elements along an axis. The other axes broadcast."""
    a, b = _vectors("cross", x1, x2, axis)
    if a.shape[-1] != 3:
        raise ValueError(f"cross takes vectors of 3 elements, not {a.shape[-1]}")
    parts = [
        compute("cross", _minor, a[..., i], b[..., j], a[..., j], b[..., i], takes="ifc")
        for i, j in ((1, 2), (2, 0), (0, 1))
    ]
    return stack(parts, axis=axis)


def _minor(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a * b - c * d


def outer(x1: Array, x2: Array, /) -> Array:
    """The products of each element of one vector with each of another."""
    check_arrays("outer", x1, x2)
    if (x1.ndim, x2.ndim) != (1, 1):
        raise ValueError(f"outer takes vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def _contracted(x1: Array, x2: Array, axes: Any) -> list[list[int]]:
    if not isinstance(axes, Sequence):
        count = operator.index(axes)
        if not 0 <= count <= min(x1.ndim, x2.ndim):
            raise ValueError(f"tensordot: shapes {x1.shape} and {x2.shape} lack {count} axes")
        return [list(range(x1.ndim - count, x1.ndim)), list(range(count))]
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes is a number or a pair, not {axes!r}")
    found = [
        [axis_index("tensordot", a, x.ndim) for a in (own if isinstance(own, Sequence) else [own])]
        for x, own in zip((x1, x2), axes, strict=True)
    ]
    if any(len(set(own)) != len(own) for own in found):
        raise ValueError(f"tensordot: axes {axes!r} name one axis twice")
    return found


def tensordot(
    x1: Array, x2: Array, /, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Array:
    """Sum products over the last `axes` axes of `x1` and the first of `x2`, or over listed ones."""
    check_arrays("tensordot", x1, x2)
    first, second = _contracted(x1, x2, axes)
    depths = [x1.shape[axis] for axis in first]
    if depths != [x2.shape[axis] for axis in second]:
        raise ValueError(f"tensordot: shapes {x1.shape} and {x2.shape} differ along axes {axes!r}")
    a = permute_dims(x1, [axis for axis in range(x1.ndim) if axis not in first] + first)
    b = permute_dims(x2, second + [axis for axis in range(x2.ndim) if axis not in second])
    rows, columns, depth = a.shape[: a.ndim - len(first)], b.shape[len(first) :], math.prod(depths)
    product = matmul(a.reshape(math.prod(rows), depth), b.reshape(depth, math.prod(columns)))
    return product.reshape(rows + columns)


def multi_dot(arrays: Sequence[Array], /) -> Array:
    """The product of matrices, in the cheapest order. The first and last may be vectors."""
    arrays = arrays_of("multi_dot", *arrays)
    shapes = [x.shape for x in arrays]
    if len(arrays) < 2 or any(len(s) != 2 for s in shapes[1:-1]) or {*map(len, shapes)} - {1, 2}:
        raise ValueError(f"multi_dot takes two matrices or more, not shapes {shapes}")
    extents = [math.prod(shapes[0][:-1]), *(s[0] for s in shapes[1:]), math.prod(shapes[-1][1:])]

    @functools.cache
    def best(start: int, end: int) -> tuple[int, int]:
        """The least multiplications for these factors, and where to cut them."""
        cuts = (
            (
                best(start, cut)[0]
                + best(cut, end)[0]
                + extents[start] * extents[cut] * extents[end],
                cut,
            )
            for cut in range(start + 1, end)
        )
        return min(cuts, default=(0, start))

    def product(start: int, end: int) -> Array:
        cut = best(start, end)[1]
        return arrays[start] if cut == start else product(start, cut) @ product(cut, end)

    return product(0, len(arrays))
