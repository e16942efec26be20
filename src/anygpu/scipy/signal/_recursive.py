"""Recursive filters.

A row is cut into blocks that run at once. A first pass finds the state that each block's own input
leaves, a scan carries those states along the row, and a second pass starts from them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._core.layout import axis_index
from anygpu._ops.operands import beside
from anygpu._ops.rows import row_reader, row_writer
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Const, Vector, global_id, i32, unroll
from anygpu.scipy._arguments import as_floats, one_of, reader_as, refuse, scipys
from anygpu.scipy.ndimage._stencil import table
from anygpu.scipy.signal._convolution import convolve

_BLOCK = 256
_LONGEST_RUN = 16_384  # samples in one launch, of a row that is not cut
_ROWS_ENOUGH = 4096  # to keep a device busy, uncut
_MOST_GROWTH = 300  # of a state within a block, beyond which the scan would lose digits
_LARGEST_ORDER = 64


def _step(b: Any, a: Any, state: list[Any], x: Any) -> tuple[list[Any], Any]:
    """One sample through each section, in the transposed direct form II."""
    following: list[Any] = []
    order = len(b[0]) - 1
    for section, (top, bottom) in enumerate(zip(b, a, strict=True)):
        z = state[section * order : (section + 1) * order]
        y = z[0] + top[0] * x
        terms = [top[k] * x - bottom[k] * y for k in range(1, order + 1)]
        following, x = [*following, *map(operator.add, terms, z[1:]), terms[-1]], y
    return following, x


@Kernel
def _run(
    out: Writer | None,
    final: Writer,
    x: Reader,
    initial: Reader,
    coefficients: Reader,
    sections: Const[int],
    order: Const[int],
    runs: i32,
    length: i32,
) -> None:
    run, count = global_id(), sections * order
    if run < runs:
        rows = [
            [coefficients.load(row, k)[0] for k in unroll(order + 1)]
            for row in unroll(2 * sections)
        ]
        state = [initial.load(run, k)[0] for k in unroll(count)]
        for place in range(length):
            state, y = _step(rows[::2], rows[1::2], state, x.load(run, place)[0])
            if out is not None:
                out.store(run, place, Vector([y]))
        for k in unroll(count):
            final.store(run, k, Vector([state[k]]))


@functools.lru_cache(32)
def _block_transition(sections: tuple[Any, ...]) -> NDArray[Any] | None:
    """What a block of silence does to a state; None if the filter must run in sequence."""
    b, a = np.moveaxis(np.array(sections), 1, 0)
    state, growth = list(np.eye(len(b) * (b.shape[1] - 1))), 0.0
    for _ in range(_BLOCK):
        state, _ = _step(b, a, state, 0.0)
        # Sections scale their states freely, so each is measured against itself.
        if not (growth := max(growth, np.abs(np.diagonal(state)).max())) < _MOST_GROWTH:
            return None
    return np.array(state).T if np.abs(np.linalg.eigvals(state)).max() <= 1 + 1e-9 else None


def _filtered(sections: NDArray[Any], x: Array, state: Array) -> tuple[Array, Array]:
    """`sections` has a numerator and a denominator for each. Gives the output and last state."""
    (rows, length), size, dtype, device = x.shape, state.shape[1], state.dtype, x.device
    count, _, width = sections.shape
    coefficients = table(sections, dtype, device).reshape(2 * count, width)

    def run(out: Array | None, part: Array, start: Array) -> Array:
        runs, final = part.size // part.shape[-1], allocate(start.shape, dtype, device)
        readers = reader_as(part, dtype), row_reader(start), row_reader(coefficients)
        job = row_writer(final), *readers, count, width - 1, runs, part.shape[-1]
        launch(
            _run(
                None if out is None else row_writer(out),
                *job,
                threads=runs,
                work=8 * part.size * size,
            )
        )
        return final

    result, done, blocks = allocate(x.shape, dtype, device), 0, length // _BLOCK
    key = tuple(tuple(map(tuple, section)) for section in sections.tolist())
    if blocks > 8 and 0 < rows < _ROWS_ENOUGH and (leap := _block_transition(key)) is not None:
        done = blocks * _BLOCK
        cut, out = (v[:, :done].reshape(rows, blocks, _BLOCK) for v in (x, result))
        left = run(None, cut, ag.zeros((rows, blocks, size), dtype, device=device))
        starts = ag.concat([state[:, None], left], 1)
        for distance in (1 << bit for bit in range(blocks.bit_length())):
            carried = starts[:, :-distance] @ table(leap, dtype, device).reshape(size, size)
            starts[:, distance:] += carried
            leap = leap @ leap
        run(out, cut, starts[:, :-1])
        state = starts[:, -1]
    for first in range(done, length if rows else 0, _LONGEST_RUN):
        span = slice(first, first + _LONGEST_RUN)
        state = run(result[:, span], x[:, span], state)
    return result, state


def _dtype_for(x: Array, *others: Any) -> DType:
    """Coefficients count as arrays, so float64 ones give float64, as in SciPy."""
    own = [
        v.dtype if isinstance(v, Array) else np.asarray(v).dtype for v in others if v is not None
    ]
    if not dtypes.follows_numpy():
        own = [dtypes.complex64 for dtype in own if dtype.kind == "c"]
    return dtypes.widened(dtypes.inexact(dtypes.promote_all([x.dtype, *own])))


def _normalized(name: str, b: Any, a: Any) -> NDArray[Any]:
    top, bottom = (np.atleast_1d(np.asarray(row)) * 1.0 for row in (b, a))
    if top.ndim != 1 or bottom.ndim != 1 or not (top.size and bottom.size and bottom[0]):
        raise ValueError(f"{name} takes two rows of coefficients, and a[0] must not be 0")
    width = max(top.size, bottom.size)
    return np.array([np.pad(row, (0, width - row.size)) / bottom[0] for row in (top, bottom)])


def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """The output of the filter `b / a`; given an initial state `zi`, the final one too."""
    rows, section = ag.moveaxis(ag.asarray(x), axis, -1), _normalized("lfilter", b, a)
    (*outer, length), order, dtype = rows.shape, section.shape[1] - 1, _dtype_for(rows, b, a, zi)
    state = ag.zeros((*outer, order), dtype, device=rows.device)
    if zi is not None:
        given = beside("lfilter", rows, zi)
        if given.ndim != rows.ndim or given.shape[axis] != order:
            raise ValueError(f"lfilter: zi of shape {given.shape} for a filter of order {order}")
        state[...] = ag.moveaxis(given, axis, -1)
    if not section[1, 1:].any() and rows.size:
        taps = table(section[0], dtype, rows.device).reshape(*[1] * len(outer), -1)
        full = convolve(rows.astype(dtype, copy=False), taps, method="direct")
        full[..., :order] += state
        result, state = full[..., :length], full[..., length:]
    elif order > _LARGEST_ORDER:
        raise NotImplementedError(f"lfilter takes an order up to {_LARGEST_ORDER}; see `sosfilt`")
    else:
        count = math.prod(outer)
        result, state = _filtered(
            section[None], rows.reshape(count, length), state.reshape(count, order)
        )
    result, state = (ag.moveaxis(v.reshape(*outer, v.shape[-1]), -1, axis) for v in (result, state))
    return result if zi is None else (result, state)


def _sections(sos: Any) -> NDArray[Any]:
    rows = np.atleast_2d(np.asarray(sos))
    if rows.shape[1:] != (6,) or not len(rows) or (rows[:, 3] != 1).any():
        raise ValueError("second-order sections are rows of 6 numbers, whose fourth is 1")
    return rows.reshape(-1, 2, 3)


def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """The output of a cascade of second-order sections; given `zi`, the final state too."""
    values, sections = ag.asarray(x), _sections(sos)
    axis = axis_index("sosfilt", axis, values.ndim)
    rows = ag.moveaxis(values, axis, -1)
    (*outer, length), dtype = rows.shape, _dtype_for(rows, sos, zi)
    state = ag.zeros((*outer, len(sections), 2), dtype, device=rows.device)
    as_given = ag.moveaxis(state, (-2, -1), (0, axis + 1))
    if zi is not None:
        if (given := beside("sosfilt", rows, zi)).shape != as_given.shape:
            raise ValueError(f"sosfilt: zi must have shape {as_given.shape}, not {given.shape}")
        as_given[...] = given
    count = math.prod(outer)
    result, final = _filtered(
        sections, rows.reshape(count, length), state.reshape(count, 2 * len(sections))
    )
    result = ag.moveaxis(result.reshape(rows.shape), -1, axis)
    return (
        result
        if zi is None
        else (result, ag.moveaxis(final.reshape(state.shape), (-2, -1), (0, axis + 1)))
    )


def _both_ways(
    name: str,
    run: Callable[[Array, Array], Array],
    x: Any,
    axis: int,
    padtype: str | None,
    padlen: int,
) -> Array:
    """`run` filters rows from the steady state for their first values."""
    one_of(name, "padtype", padtype, ("odd", "even", "constant", None))
    rows, edge = ag.moveaxis(as_floats(x), axis, -1), padlen if padtype else 0
    if rows.shape[-1] <= edge:
        raise ValueError(f"{name}: the signal must be longer than padlen, which is {edge}")
    if edge:
        options = (
            {"mode": "edge"}
            if padtype == "constant"
            else {"mode": "reflect", "reflect_type": padtype}
        )
        rows = ag.pad(rows, {-1: edge}, **cast(Any, options))
    for _ in range(2):
        rows = run(rows, rows[..., :1])[..., ::-1]
    return ag.moveaxis(rows[..., edge : rows.shape[-1] - edge], -1, axis)


def filtfilt(
    b: Any,
    a: Any,
    x: Any,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
    method: str = "pad",
    irlen: None = None,
) -> Array:
    """`lfilter` forwards and then backwards, which shifts no phase."""
    refuse("filtfilt", method=method != "pad", irlen=irlen)
    section = _normalized("filtfilt", b, a)
    steady = scipys("signal").lfilter_zi(*section)

    def run(rows: Array, first: Array) -> Any:
        return lfilter(b, a, rows, zi=first * table(steady, _dtype_for(rows, b, a), rows.device))[0]

    return _both_ways(
        "filtfilt", run, x, axis, padtype, 3 * section.shape[1] if padlen is None else padlen
    )


def sosfiltfilt(
    sos: Any, x: Any, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None
) -> Array:
    """`sosfilt` forwards and then backwards."""
    sections = _sections(sos)
    steady = scipys("signal").sosfilt_zi(sections.reshape(-1, 6))
    taps = 2 * len(sections) + 1 - int((sections[..., 2] == 0).sum(axis=0).min())

    def run(rows: Array, first: Array) -> Any:
        states = table(steady, _dtype_for(rows, sos), rows.device).reshape(
            -1, *[1] * (rows.ndim - 1), 2
        )
        return sosfilt(sos, rows, zi=states * first)[0]

    return _both_ways("sosfiltfilt", run, x, axis, padtype, 3 * taps if padlen is None else padlen)
