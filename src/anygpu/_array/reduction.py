"""Sums, products, extremes and their positions, over any axes."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

from anygpu._array import dtypes, terms
from anygpu._array.array import Array, allocate
from anygpu._array.creation import assign
from anygpu._array.dtypes import DType
from anygpu._array.elementwise import halves, widest_axis
from anygpu._array.layout import Shape, axis_index
from anygpu._array.reducing import Reduction, fold_of
from anygpu._array.reduction_kernels import Fold, FoldKind
from anygpu._array.terms import Call, Input, Number, Output, Term
from anygpu._graph.operator import apply
from anygpu._runtime.launcher import MAX_ELEMENTS

Axes = int | Sequence[int] | None


def _axes(name: str, x: Array, axis: Axes) -> tuple[int, ...]:
    if not isinstance(x, Array):
        raise TypeError(f"{name} takes an anygpu array, not {type(x).__name__}")
    if axis is None:
        return tuple(range(x.ndim))
    axes = [axis_index(name, a, x.ndim) for a in (axis if isinstance(axis, Sequence) else [axis])]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: axis {axis} names an axis twice")
    return tuple(sorted(axes))


def reduce_into(
    out: Array, fold: Fold, term: Term, shape: Shape, axes: tuple[int, ...], mean: bool = False
) -> None:
    """`out` has `shape`, with 1 for each of `axes`. Work too large for one launch is halved."""
    length = math.prod(shape[axis] for axis in axes)
    axis = widest_axis([out, *(leaf.array for leaf in terms.inputs(term))])
    if axis is None and math.prod(shape) > MAX_ELEMENTS:
        axis = shape.index(builtins.max(shape))
    if axis is None:
        apply(Reduction(Output.plain(out), fold, term, shape, axes, length if mean else None))
        return
    pieces = [(key, terms.indexed(term, key)) for key in halves(shape, axis)]
    shapes = [
        (*shape[:axis], len(range(shape[axis])[k[axis]]), *shape[axis + 1 :]) for k, _ in pieces
    ]
    if axis not in axes:
        for (key, piece), part in zip(pieces, shapes, strict=True):
            reduce_into(out[key], fold, piece, part, axes, mean)
    elif fold.locates:
        raise ValueError(f"arg{fold.kind}: {length:,} values are more than {out.device} can search")
    else:
        both = allocate((2, *out.shape), dtypes.check(fold.element.dtype, out.device), out.device)
        for half, ((_, piece), part) in enumerate(zip(pieces, shapes, strict=True)):
            reduce_into(both[half], fold, piece, part, axes)
        rest: Term = Input(both)
        if mean:
            rest = Call(operator.truediv, (rest, Number(float(length), both.dtype)), both.dtype)
        reduce_into(out[None], fold, rest, both.shape, (0,))


def _reduce(
    name: str,
    x: Array,
    axes: tuple[int, ...],
    keepdims: bool,
    kind: FoldKind,
    dtype: DType,
    empty: float | None = None,
) -> Array:
    """Fold `x` as `dtype`. `empty` is the result for no values, if there is one."""
    locates = name.startswith("arg")
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    if empty is None and builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{name}: there is no value along axes {axes} of shape {x.shape}")
    out = allocate(shape, dtypes.index_dtype(x.device) if locates else dtype, x.device)
    if x.size:
        term = terms.converted(Input(x), dtype)
        reduce_into(out, fold_of(kind, dtype, locates), term, x.shape, axes, name == "mean")
    elif out.size:
        assign(out, empty)
    return out if keepdims else out.reshape([n for axis, n in enumerate(shape) if axis not in axes])


def _total_dtype(x: Array, dtype: Any) -> DType:
    if dtype is not None or dtypes.is_float(x.dtype):
        return dtypes.check(x.dtype if dtype is None else dtype, x.device)
    if x.dtype.kind == "u":
        return dtypes.uint64 if x.device.target.int64 else dtypes.uint32
    return dtypes.index_dtype(x.device)


def sum(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The sum. Integers are summed in the device's widest kind, and narrow floats in float32."""
    return _reduce("sum", x, _axes("sum", x, axis), keepdims, "sum", _total_dtype(x, dtype), 0)


def prod(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The product, in the same dtype as `sum`."""
    return _reduce("prod", x, _axes("prod", x, axis), keepdims, "prod", _total_dtype(x, dtype), 1)


def mean(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean; float32 for integers, and NaN for no values."""
    axes = _axes("mean", x, axis)
    dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.float32
    return _reduce("mean", x, axes, keepdims, "sum", dtype, math.nan)


def max(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The greatest value, or NaN if there is one."""
    return _reduce("max", x, _axes("max", x, axis), keepdims, "max", x.dtype)


def min(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The least value, or NaN if there is one."""
    return _reduce("min", x, _axes("min", x, axis), keepdims, "min", x.dtype)


def any(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether some value is not zero."""
    return _reduce("any", x, _axes("any", x, axis), keepdims, "max", dtypes.bool_, False)


def all(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether no value is zero."""
    return _reduce("all", x, _axes("all", x, axis), keepdims, "min", dtypes.bool_, True)


def argmax(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The index of the first greatest value, or of the first NaN. Several axes count as one."""
    return _reduce("argmax", x, _axes("argmax", x, axis), keepdims, "max", x.dtype)


def argmin(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The index of the first least value, or of the first NaN. Several axes count as one."""
    return _reduce("argmin", x, _axes("argmin", x, axis), keepdims, "min", x.dtype)
