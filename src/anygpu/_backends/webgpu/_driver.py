"""The backend protocol on WebGPU."""

import atexit
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu._backends.webgpu._commands import Recording
from anygpu._backends.webgpu._device import STORAGE, Buffer, Layout, open_device
from anygpu._backends.webgpu._emitter import emit, unshared
from anygpu._backends.webgpu._native import ffi, lib
from anygpu._backends.webgpu._program import Program
from anygpu._backends.webgpu._queue import PIECE, Queue
from anygpu._backends.webgpu._subgroups import measure_width
from anygpu._backends.webgpu._survey import Survey
from anygpu._errors import DeviceError
from anygpu._runtime.backend import Bytes, Launch, Span
from anygpu.lang import _ir as ir

_BIND_GROUPS_KEPT = 1024
_TIMED_AT_ONCE = 1024  # a query set holds at most 4096 timestamps


def _pieces(span: Span) -> list[tuple[int, Span]]:
    allocation, offset, size = span
    if offset % 4 or size % 4 or not 0 <= offset <= allocation.size - size:
        raise DeviceError(f"cannot move {size} bytes at {offset} in a buffer of {allocation.size}")
    return [
        (done, Span(allocation, offset + done, min(PIECE, size - done)))
        for done in range(0, size, PIECE)
    ]


class WebGpuDriver:
    def __init__(self, survey: Survey, options: frozenset[str]) -> None:
        self._name = survey.name
        self._features = survey.features(options)
        self._dialect = survey.dialect(options)
        self.identity = f"webgpu {self._dialect}"
        self.capabilities = survey.capabilities(options)
        self._device = open_device(survey, options)
        self._queue = Queue(self._device)
        self._bind_groups: dict[tuple[int, tuple[Span, ...]], Any] = {}
        self._bounce = self.allocate(PIECE)
        atexit.register(self._at_exit, os.getpid())
        if "subgroups" in self._features and survey.has_one_subgroup_width:
            target = replace(self.capabilities.target, subgroup_size=measure_width(self))
            self.capabilities = replace(self.capabilities, target=target)

    @property
    def submissions(self) -> int:
        return self._queue.submissions

    def translate(self, kernel: ir.Kernel) -> bytes:
        return emit(kernel, self._dialect, unshared(kernel)).encode()

    def load(self, kernel: ir.Kernel, code: bytes) -> Program:
        return Program(self._device, self._dialect, self.capabilities.max_binding, kernel, code)

    def allocate(self, size: int) -> Buffer:
        if size > self.capabilities.max_allocation:
            raise MemoryError(f"{self._name} has no buffers of {size} bytes")
        return self._device.buffer(size, STORAGE)

    def free(self, allocation: Buffer) -> None:
        self.flush()  # submitting a command that names a destroyed buffer would end the process
        self._drop_bind_groups()
        allocation.destroy()

    def upload(self, span: Span, data: Bytes) -> None:
        for done, (allocation, offset, size) in _pieces(span):
            self._queue.write(allocation, offset, data[done : done + size])

    def copy(self, destination: Span, source: Span) -> None:
        for (_, target), (_, piece) in zip(_pieces(destination), _pieces(source), strict=True):
            encoder = self._queue.encoder()
            if piece.allocation is target.allocation:  # which WebGPU refuses
                encoder.copy(self._bounce, 0, piece)
                piece = Span(self._bounce, 0, piece.size)
            encoder.copy(target.allocation, target.offset, piece)

    def download(self, spans: Sequence[Span]) -> Callable[[], list[Bytes]]:
        results = [np.empty(span.size, np.uint8) for span in spans]
        for span, result in zip(spans, results, strict=True):
            for done, piece in _pieces(span):
                self._queue.read(piece, result[done : done + piece.size])
        self._queue.flush()
        submission = self._queue.latest

        def wait() -> list[Bytes]:
            self._queue.wait(submission)
            return results

        return wait

    def dispatch(self, launch: Launch) -> None:
        variant, spans, parameters = launch.program.bind(launch)
        if not variant.has_immediates:
            spans, parameters = (*spans, self._queue.uniforms(parameters)), b""
        group = self._bind_group(variant.layout, spans)
        self._queue.encoder().launch([(variant.pipeline, group, parameters, *launch.groups)])

    def _bind_group(self, layout: Layout, spans: tuple[Span, ...]) -> Any:
        """The pool repeats its addresses, so a loop of eager calls soon makes no new ones."""
        key = (id(layout), spans)
        if (group := self._bind_groups.get(key)) is None:
            if len(self._bind_groups) >= _BIND_GROUPS_KEPT:
                self._drop_bind_groups()
            group = self._bind_groups[key] = self._device.bind_group(layout, spans)
        return group

    def _drop_bind_groups(self) -> None:
        while self._bind_groups:
            lib.wgpuBindGroupRelease(self._bind_groups.popitem()[1])

    def record(self, launches: Sequence[Launch]) -> Recording:
        return Recording(self._device, launches)

    def replay(self, recording: Recording) -> None:
        self._queue.replay(recording)

    def discard(self, recording: Recording) -> None:
        self._queue.forget(recording)
        recording.destroy()

    def measure(self, launches: Sequence[Launch]) -> list[tuple[float, float]]:
        if "timestamps" not in self._features:
            raise DeviceError(f"{self._name} has no timestamps, so it cannot time launches")
        ticks: list[int] = []
        for first in range(0, len(launches), _TIMED_AT_ONCE):
            ticks += self._timestamps(launches[first : first + _TIMED_AT_ONCE])
        tick_seconds = lib.wgpuQueueGetTimestampPeriod(self._device.queue) * 1e-9
        return [
            ((start - ticks[0]) * tick_seconds, max(0, end - start) * tick_seconds)
            for start, end in zip(ticks[::2], ticks[1::2], strict=True)
        ]

    def _timestamps(self, launches: Sequence[Launch]) -> list[int]:
        """Two for each launch. Only passes can be timed everywhere, so each gets its own."""
        device, count = self._device, 2 * len(launches)
        with contextlib.ExitStack() as cleanup:
            recording = self.record(launches)
            cleanup.callback(recording.destroy)
            resolved = device.buffer(8 * count, STORAGE | lib.WGPUBufferUsage_QueryResolve)
            cleanup.callback(lib.wgpuBufferRelease, resolved.handle)
            fields = {"type": lib.WGPUQueryType_Timestamp, "count": count}
            queries = lib.wgpuDeviceCreateQuerySet(
                device.handle, ffi.new("WGPUQuerySetDescriptor *", fields)
            )
            device.checked(queries, lib.wgpuQuerySetRelease)
            cleanup.callback(lib.wgpuQuerySetRelease, queries)
            encoder = self._queue.encoder()
            for i, step in enumerate(recording.steps):
                writes = ffi.new("WGPUPassTimestampWrites *", (ffi.NULL, queries, 2 * i, 2 * i + 1))
                encoder.outside_pass()
                encoder.launch(
                    [step], ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
                )
            lib.wgpuCommandEncoderResolveQuerySet(
                encoder.outside_pass(), queries, 0, count, resolved.handle, 0
            )
            (data,) = self.download([Span(resolved, 0, 8 * count)])()
        return [int(tick) for tick in data.view(np.uint64)]

    def flush(self) -> None:
        self._queue.flush()

    def synchronize(self) -> None:
        self._queue.flush()
        self._queue.wait(self._queue.latest)

    def _at_exit(self, owner: int) -> None:
        """A driver that is unloaded in the middle of a kernel may crash."""
        if os.getpid() == owner:  # a forked child has no driver threads to answer it
            with contextlib.suppress(DeviceError, MemoryError):
                self._device.check()
                lib.wgpuDevicePoll(self._device.handle, True, ffi.NULL)
