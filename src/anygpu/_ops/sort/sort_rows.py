"""Sorts rows: short ones by a bitonic network, and long ones by radix sort."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from anygpu._compiler import fused_io, terms
from anygpu._compiler.fused_io import Writer
from anygpu._compiler.terms import Call, Input, Output, Result
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.ordering import BINS, Order, order_of
from anygpu._ops.rows import row_reader, row_writer
from anygpu._ops.scan.scan import cumsum
from anygpu._ops.sizing import busy_groups, full_workgroup, power_of_two, run_width, simd_lanes
from anygpu._ops.sort import serial_kernels
from anygpu._ops.sort import sort_kernels as kernels
from anygpu._ops.sort.sort_kernels import Sorting
from anygpu._runtime.devices import Device

_MOST_TILES = 64  # for one workgroup, to keep its loops within any driver's limit
_SPARE_SHARED = 1024  # bytes, for prefix sums


def _longest_for_network(device: Device, order: Order) -> int:
    if simd_lanes(device):
        return 128
    fitting = device.target.shared_bytes // (order.key_dtype.itemsize + 4)
    return min(2048, power_of_two(fitting + 1) // 2)


def _keys_per_invocation(device: Device, job: Sorting, threads: int) -> int:
    item = job.order.key_dtype.itemsize + 4 * (job.sorted_labels is not None)
    room = device.target.shared_bytes - 4 * (kernels.COUNTER_WORDS * threads + BINS) - _SPARE_SHARED
    return next(n for n in (8, 4, 2, 1) if kernels.padded(n * threads) * item <= room)


def _by_network(job: Sorting, device: Device) -> None:
    size, threads = power_of_two(job.length), full_workgroup(device)
    tile, bits = max(size, 2 * threads), size.bit_length() - 1
    groups = ceil_div(job.rows * size, tile)
    work = groups * tile * 8 * (1 + bits**2)
    launch(kernels.sort_in_workgroup(job, bits, tile, groups=groups, workgroup=threads, work=work))


class _Passes(NamedTuple):
    """The two kernels of a radix sort, and how they are launched on a device."""

    count: Callable[..., Any]
    scatter: Callable[..., Any]
    threads: int
    tile: int  # a part of a row is a multiple of so many keys


def _passes(job: Sorting, device: Device) -> _Passes:
    if simd_lanes(device):
        return _Passes(serial_kernels.count_digits, serial_kernels.scatter_by_digit, 1, 16 * BINS)
    threads = full_workgroup(device)
    each = _keys_per_invocation(device, job, threads)
    count = partial(kernels.count_digits, width=run_width(device))
    return _Passes(count, partial(kernels.scatter_by_digit, each=each), threads, each * threads)


def _by_digits(job: Sorting, device: Device) -> None:
    order, rows, length = job.order, job.rows, job.length
    count, scatter, threads, tile = _passes(job, device)
    tiles = ceil_div(length, tile)
    span = tile * min(_MOST_TILES, ceil_div(tiles * rows, 2 * busy_groups(device)), tiles)
    parts = ceil_div(length, span)
    grid = {"groups": (parts, rows), "workgroup": threads, "work": 64 * rows * length}
    keys, labels = job.keys, job.labels
    counts = allocate((rows, BINS * parts), dtypes.int32, device)

    @cache
    def spare(what: str, dtype: DType, turn: int) -> Array:
        """The passes take turns between two of each."""
        return allocate((rows, length), dtype, device)

    for shift in range(0, 8 * order.digits, 8):
        launch(count(counts, order, keys, length, parts, span, shift, **grid))
        step = Sorting(order, keys, labels, job.sorted_keys, job.sorted_labels, rows, length)
        if shift < 8 * (order.digits - 1):
            moved = spare("keys", order.key_dtype, shift // 8 % 2)
            step.sorted_keys, keys = row_writer(moved), row_reader(moved)
            if job.sorted_labels is not None:
                moved = spare("labels", dtypes.int32, shift // 8 % 2)
                step.sorted_labels, labels = row_writer(moved), row_reader(moved)
        launch(scatter(step, cumsum(counts, 1, dtypes.int32), parts, span, shift, **grid))


def index_writer(indices: Array) -> Writer:
    """Takes int32, whatever the array's dtype."""
    term = terms.converted(Result(0, dtypes.int32), indices.dtype)
    return fused_io.writer(Output(indices, term), indices.ndim - 1)


def sort_rows(
    order: Order, x: Array, values: Array | None, indices: Array | None, labels: Array | None = None
) -> None:
    """Along the last axis, which is not empty. `indices` gets the `labels`, or else positions."""
    device, split, length = x.device, x.ndim - 1, x.shape[-1]
    decoded = Call(order.decode, (Result(0, order.key_dtype),), x.dtype)
    job = Sorting(
        order,
        fused_io.reader(Call(order.encode, (Input(x),), order.key_dtype), x.shape, split),
        None if labels is None else row_reader(labels),
        None if values is None else fused_io.writer(Output(values, decoded), split),
        None if indices is None else index_writer(indices),
        x.size // length,
        length,
    )
    if length <= _longest_for_network(device, order):
        _by_network(job, device)
    else:
        with _probe.verified(device):
            _by_digits(job, device)


@fast_path("radix sort")
def _probe(device: Device) -> Array:
    order = allocate((5000,), dtypes.int32, device)
    sort_rows(order_of(dtypes.float32, False), drawn(device, 5000), None, order)
    return order
