"""Running sums.

A long axis is cut into parts: one launch totals each, the totals are scanned, and another launch
scans each part from its carry. So no workgroup ever waits for another.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from anygpu._array import dtypes, hooks, terms
from anygpu._array.array import Array, allocate
from anygpu._array.fast_paths import drawn, fast_path
from anygpu._array.hooks import Reader, Writer
from anygpu._array.kernel import launch
from anygpu._array.layout import axis_index
from anygpu._array.reduction import _total_dtype
from anygpu._array.rows import (
    batches,
    busy_groups,
    check_arrays,
    full_workgroup,
    load_run,
    prefix_sum,
    simd_lanes,
    store_run,
)
from anygpu._array.terms import Input, Output, Result, Term
from anygpu._array.views import moveaxis
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    global_id,
    group_id,
    i32,
    local_id,
    struct,
    unroll,
    workgroup_size,
    workgroup_sum,
)

_MOST_TURNS = 512  # for one invocation: keeps sums accurate, and loops within any driver's limit
_NARROWEST_COLUMNS = 16


@struct
class _Pass:
    """Over (outer, length, inner) values, `span` of the length to a part."""

    kind: Const[Any]
    source: Reader
    out: Writer | None  # None while the parts are only totalled
    totals: Buffer[Any] | None  # (outer, parts, inner): written then, and later read as scanned
    outer: i32
    length: i32
    inner: i32
    parts: i32
    span: i32


@Kernel
def _scan_rows(job: _Pass, team: Const[int], width: Const[int]) -> None:
    lane, zero = local_id() % team, job.kind(0)
    slot = group_id() * (workgroup_size() // team) + local_id() // team
    row, first = slot // job.parts, slot % job.parts * job.span
    end = first + min(job.span, job.length - first) if row < job.outer else 0
    # Kept apart, so that a large base does not round each small addition to the carry.
    base, carry = zero, zero
    if job.out is not None and job.totals is not None:
        base = job.totals[slot - 1] if 0 < first < end else zero
    for done in range(0, job.span, team * width):
        column = first + done + lane * width
        values = load_run(job.source, row, column, width, end, zero)
        if job.out is None:
            carry += sum(values)
        else:
            running = Vector(itertools.accumulate(values))
            before, total = prefix_sum(running[width - 1], job.kind, team)
            store_run(job.out, row, column, running + before + carry + base, end)
            carry += total
    if job.out is None and job.totals is not None:
        carry = workgroup_sum(carry, team)
        if lane == 0 and row < job.outer:
            job.totals[slot] = carry


@Kernel
def _scan_columns(job: _Pass, width: Const[int], at_once: Const[int]) -> None:
    column, slot = global_id(0) * width, global_id(1)
    if column < job.inner and slot < job.outer * job.parts:
        first = slot % job.parts * job.span
        top, count = slot // job.parts * job.length + first, min(job.span, job.length - first)
        base = carry = Vector([job.kind(0)] * width)
        if job.out is not None and job.totals is not None and first > 0:
            base = job.totals.load((slot - 1) * job.inner + column, width)
        for done in range(0, count, at_once):
            places = [top + min(done + i, count - 1) for i in range(at_once)]
            loaded = [job.source.load(place, column, width) for place in places]
            for i in unroll(at_once):
                if done + i < count:
                    carry += loaded[i]
                    if job.out is not None:
                        job.out.store(places[i], column, base + carry)
        if job.out is None and job.totals is not None:
            job.totals.store(slot * job.inner + column, carry)


def _scan(out: Array, term: Term, axis: int) -> None:
    """Along the last axis, or down the columns that the axes after `axis` make up."""
    device, shape, wide = out.device, out.shape, dtypes.widened(out.dtype)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    lanes, workgroup, by_rows = simd_lanes(device), full_workgroup(device), axis == out.ndim - 1
    if by_rows:
        width = 1 if lanes else hooks.WIDEST
        team = 1 if length <= 8 else lanes or (32 if length <= 512 else workgroup)
        step, invocations = team * width, outer * team
    else:
        width = 1 if lanes else math.gcd(inner, hooks.WIDEST)
        team, step, invocations = 1, 1, outer * inner // width
    turns = -(-length // step)
    # Parts cost a second read, so a few idle processors are the lesser evil.
    wanted = busy_groups(device) * workgroup // invocations
    if wanted > 4 and turns > (_MOST_TURNS if lanes else 16):
        turns = max(4, turns // (4 * wanted))
    turns = min(turns, _MOST_TURNS)
    parts = -(-length // (turns * step))
    split = axis if by_rows else axis + 1
    source = hooks.reader(terms.converted(term, wide), shape, split)

    def run(writer: Writer | None, totals: Array | None) -> None:
        sizes = outer, length, inner, parts, turns * step
        job = _Pass(dtypes.ELEMENT[wide], source, writer, hooks.as_buffer(totals), *sizes)
        work = 16 * out.size
        if by_rows:
            groups = -(-outer * parts * team // workgroup)
            launch(_scan_rows(job, team, width, groups=groups, workgroup=workgroup, work=work))
        else:
            launch(_scan_columns(job, width, 4, threads=(inner // width, outer * parts), work=work))

    carries = None
    if parts > 1:
        extents = (outer, parts) if by_rows else (outer, parts, inner)
        totals, carries = (allocate(extents, wide, device) for _ in range(2))
        run(None, totals)
        _scan(carries, Input(totals), 1)
    run(hooks.writer(Output(out, terms.converted(Result(0, wide), out.dtype)), split), carries)


@fast_path("cumsum")
def _probe(device: Device) -> Array:
    return cumsum(drawn(device, 3, 1000), 1)


def cumsum(x: Array, /, axis: int | None = None, dtype: Any = None) -> Array:
    """The running sum along an axis, or of the flattened array. Its dtype is that of `sum`."""
    check_arrays("cumsum", x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_index("cumsum", axis, x.ndim)
    result = out = allocate(x.shape, _total_dtype(x, dtype), x.device)
    if math.prod(x.shape[axis + 1 :]) < _NARROWEST_COLUMNS:
        x, out, axis = moveaxis(x, axis, -1), moveaxis(out, axis, -1), x.ndim - 1
    if x.size:
        with _probe.verified(x.device):
            for part, source in batches([out, x], [axis]):
                _scan(part, terms.converted(Input(source), out.dtype), axis)
    return result
