"""Sampled functions: differences, interpolation and sliding products."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal

from anygpu._autodiff.elementwise import (
    conjugate,
    linear,
    with_gradients,
)
from anygpu._autodiff.primitive import has_gradient
from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Input, Term
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.complexes import Complex, choose
from anygpu._core.dtypes import DType
from anygpu._core.layout import Layout, axis_index
from anygpu._integers import ceil_div
from anygpu._numpy.joining import concat
from anygpu._ops.components import check_ordered, components_of, is_complex
from anygpu._ops.index.indexing import take
from anygpu._ops.index.padding import pad
from anygpu._ops.index.views import broadcast_to
from anygpu._ops.map.arithmetic import conj, maximum, minimum, where
from anygpu._ops.map.creation import ones
from anygpu._ops.map.mapping import mapped
from anygpu._ops.operands import arrays_of, beside, comparable
from anygpu._ops.reduce.reducing import fold_of
from anygpu._ops.reduce.reduction import reduce_into
from anygpu._ops.sort.searching import places_in
from anygpu._ops.sort.sorting import argsort
from anygpu.lang import isnan, select

Mode = Literal["full", "same", "valid"]


def diff(x: Array, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    """The differences of neighbours along an axis, `n` times over; for bools, `!=`."""
    check_arrays("diff", x)
    if operator.index(n) < 0:
        raise ValueError(f"diff: n is {n}, which is negative")
    if not x.ndim:
        raise ValueError("diff takes one dimension or more")
    axis = axis_index("diff", axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [comparable("diff", x, piece) for piece in (prepend, x, append) if piece is not None]
    if len(pieces) > 1:
        x = concat([piece if piece.ndim else broadcast_to(piece, edge) for piece in pieces], axis)
    before = (slice(None),) * axis
    for _ in range(min(n, x.shape[axis])):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


def _on_line(x: Any, x0: Any, x1: Any, y0: Any, y1: Any) -> Any:
    """An infinite end spoils the line from there, but not the one from the other end."""
    if isinstance(y0, Complex):
        return Complex(*(_on_line(x, x0, x1, a, b) for a, b in zip(y0, y1, strict=True)))
    slope = (y1 - y0) / (x1 - x0)
    forward, backward = slope * (x - x0) + y0, slope * (x - x1) + y1
    value = select(isnan(forward), select(isnan(backward) & (y0 == y1), y0, backward), forward)
    return select(isnan(x), math.nan, select(x == x0, y0, value))


def _or_beyond(inside: Any, x: Any, first: Any, last: Any, left: Any, right: Any) -> Any:
    return choose(isnan(x), inside, choose(x < first, left, choose(x > last, right, inside)))


with_gradients(
    _or_beyond,
    lambda g, _, x, first, last, *ends: where((x < first) | (x > last), 0, g),
    *[None] * 3,
    lambda g, _, x, first, last, *ends: where(x < first, g, 0),
    lambda g, _, x, first, last, *ends: where(x > last, g, 0),
)


def _wrapped(xp: Array, fp: Array, period: float) -> tuple[Array, Array]:
    order = argsort(xp := xp % period)
    xp, fp = take(xp, order), take(fp, order)
    return concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])


def interp(
    x: Any, xp: Any, fp: Any, /, left: Any = None, right: Any = None, period: float | None = None
) -> Array:
    """The broken line through the points (`xp`, `fp`), at `x`. `xp` rises, unless it has a period.

    Beyond its ends the line is `left` and `right`, or else level.
    """
    x, xp, fp = arrays_of("interp", x, xp, fp)
    check_ordered("interp", x, xp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"interp: xp and fp are rows of one length, not {xp.shape} and {fp.shape}")
    if period == 0:
        raise ValueError("interp: the period is 0")
    dtype = dtypes.inexact(dtypes.in_double(dtypes.promote_all([x.dtype, xp.dtype, fp.dtype])))
    wide = dtypes.widened(dtype)
    x, xp = (array.astype(dtypes.real_of(wide), copy=False) for array in (x, xp))
    fp = fp.astype(wide, copy=False)
    if period is not None:
        x, (xp, fp) = x % abs(period), _wrapped(xp, fp, abs(period))
    places = places_in(xp, x, xp.size)
    low, high = maximum(places - 1, 0), minimum(places, xp.size - 1)
    corners = (take(table, index) for table in (xp, fp) for index in (low, high))
    if has_gradient(x, xp, fp):
        x0, x1, y0, y1 = corners
        inside = y0 + (y1 - y0) * ((x - x0) / where(x1 == x0, 1, x1 - x0))
    else:
        inside = mapped("interp", _on_line, wide, x, *corners)
    ends = [
        fp[i] if end is None else beside("interp", fp, end) for i, end in ((0, left), (-1, right))
    ]
    return mapped(
        "interp", _or_beyond, dtype, inside, x, xp[0], xp[-1], *(e.astype(wide) for e in ends)
    )


def _windows(x: Array, count: int, length: int) -> Term:
    _, (stride,), offset = x._layout
    return Input(x._view(Layout((count, length), (stride, stride), offset)))


def _product_if(inside: Any, a: Any, b: Any) -> Any:
    """The padding is left out, since zero times infinity is not zero."""
    product = a * b
    return choose(inside, product, a)


def _real(value: Complex) -> Any:
    return value.real


def _imaginary(value: Complex) -> Any:
    return value.imag


with_gradients(
    _product_if,
    None,
    lambda g, inside, a, b: where(inside, g * conjugate(b), 0),
    lambda g, inside, a, b: where(inside, g * conjugate(a), 0),
)
linear(_real, lambda g: g + 0j)
linear(_imaginary, lambda g: g * 1j)


def _slide(signal: Array, taps: Array, before: int, after: int, dtype: DType) -> Array:
    """`taps` times each window of the signal, which has that much padding at its two ends."""
    count, wide = signal.size + before + after - taps.size + 1, dtypes.widened(dtype)
    shape, signal, taps = (count, taps.size), *(x.astype(dtype, copy=False) for x in (signal, taps))
    weights = terms.converted(Input(broadcast_to(taps, shape)), wide)
    if before or after:
        inside = pad(ones(signal.shape, dtype=dtypes.bool_, device=taps.device), (before, after))
        values = terms.converted(_windows(pad(signal, (before, after)), *shape), wide)
        products = Call(_product_if, (_windows(inside, *shape), values, weights), wide)
    else:
        products = Call(
            operator.mul, (terms.converted(_windows(signal, *shape), wide), weights), wide
        )
    result = allocate((count, 1), dtype, taps.device)
    picks = (_real, _imaginary) if is_complex(result) else (terms.identity,)
    for part, pick in zip(components_of(result), picks, strict=True):
        term = Call(pick, (products,), dtypes.real_of(wide))
        reduce_into(part, fold_of("sum", term.dtype), term, shape, (1,))
    return result.reshape(count)


def _sliding(name: str, a: Any, v: Any, mode: Mode, *, correlates: bool = False) -> Array:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'{name}: mode is "full", "same" or "valid", not {mode!r}')
    a, v = (x if x.ndim else x[None] for x in arrays_of(name, a, v))
    if a.ndim > 1 or v.ndim > 1 or not a.size or not v.size:
        raise ValueError(f"{name} takes two rows that are not empty, not {a.shape} and {v.shape}")
    dtype, swaps = dtypes.promote(a.dtype, v.dtype), v.size > a.size
    if correlates:
        v = (conj(v) if is_complex(v) else v)[::-1]
    signal, taps = (v, a) if swaps else (a, v)
    spare = {"full": 2, "same": 1, "valid": 0}[mode] * (taps.size - 1)
    before = spare // 2 if swaps and correlates else ceil_div(spare, 2)
    return _slide(signal, taps[::-1].copy(), before, spare - before, dtype)


def convolve(a: Any, v: Any, /, mode: Mode = "full") -> Array:
    """The convolution of two rows, summed directly as in NumPy."""
    return _sliding("convolve", a, v, mode)


def correlate(a: Any, v: Any, /, mode: Mode = "valid") -> Array:
    """The cross-correlation of two rows: the sums of `a[n + k] * conj(v[n])`."""
    return _sliding("correlate", a, v, mode, correlates=True)
