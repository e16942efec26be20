"""Gathers commands into submissions, waits for them, and delivers what they read."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from anygpu._backends.webgpu._commands import Encoder, Recording, as_uniforms
from anygpu._backends.webgpu._device import READBACK, UNIFORM, Buffer, Device
from anygpu._backends.webgpu._native import ffi, lib
from anygpu._runtime.backend import Bytes, Span

PIECE = 16 << 20  # transfers go in pieces, which bounds the memory that stages them
_MAX_STAGED = 4 * PIECE
_SMALLEST_READBACK = 4096
_MAX_COMMANDS = 64  # in one submission, so that the device starts while the host is queueing
_MAX_RUNNING = 32
_UNIFORM_BYTES = 1 << 16


class _Read(NamedTuple):
    submission: int
    staging: Buffer
    result: Bytes


class Queue:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._encoder: Encoder | None = None
        self._finished: list[Any] = []  # command buffers, ahead of the encoder's
        self._commands = 0
        self._has_writes = False
        self._written_bytes = 0  # since the device was last idle
        self._uniform_buffer = device.buffer(_UNIFORM_BYTES, UNIFORM)
        self._uniforms = bytearray()
        self._running: deque[int] = deque()
        self._copied_out: list[tuple[Buffer, Bytes]] = []
        self._reads: deque[_Read] = deque()
        self._readbacks: defaultdict[int, list[Buffer]] = defaultdict(list)  # idle, by size
        self._replayed: list[Recording] = []
        self.latest = 0  # the last submission's index
        self.submissions = 0

    def encoder(self) -> Encoder:
        """Where one more command goes."""
        if self._commands >= _MAX_COMMANDS:
            self.flush()
        self._commands += 1
        if self._encoder is not None and self._encoder.finished:
            self._close()  # which Ctrl-C cut short
        if self._encoder is None:
            self._encoder = Encoder(self._device)
        return self._encoder

    def uniforms(self, parameters: bytes) -> Span:
        """A place for the next command's parameters. Each submission fills the buffer anew."""
        block = as_uniforms(parameters)
        if self._commands >= _MAX_COMMANDS or len(self._uniforms) + len(block) > _UNIFORM_BYTES:
            self.flush()
        self._uniforms += block
        return Span(self._uniform_buffer, len(self._uniforms) - len(block), len(block))

    def replay(self, recording: Recording) -> None:
        self._close()
        self._commands += len(recording.steps)
        self._finished.append(recording.take())
        if recording.replays > 1 and recording not in self._replayed:
            self._replayed.append(recording)
        if self._commands >= _MAX_COMMANDS:
            self.flush()

    def forget(self, recording: Recording) -> None:
        if recording in self._replayed:
            self._replayed.remove(recording)

    def write(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        if self._commands:
            self.flush()  # or the write would overtake them
        self._has_writes = True
        self._device.write(buffer, offset, data)
        self._written_bytes += data.size
        if self._written_bytes >= _MAX_STAGED:
            earlier, self._written_bytes = self.latest, 0
            self.flush()
            self.wait(earlier)

    @property
    def _reading_bytes(self) -> int:
        unsent = sum(staging.size for staging, _ in self._copied_out)
        return unsent + sum(read.staging.size for read in self._reads)

    def read(self, source: Span, result: Bytes) -> None:
        """`result` is filled by a wait for the next submission."""
        if self._reading_bytes >= _MAX_STAGED:
            self.flush()
            while self._reads and self._reading_bytes >= _MAX_STAGED:
                self.wait(self._reads[0].submission)
        size = max(_SMALLEST_READBACK, 1 << (source.size - 1).bit_length())
        idle = self._readbacks[size]
        staging = idle.pop() if idle else self._device.buffer(size, READBACK)
        self.encoder().copy(staging, 0, source)
        self._copied_out.append((staging, result))

    def _close(self) -> None:
        if self._encoder is not None:
            try:
                commands = self._encoder.finish()
            except Exception:
                self._encoder = None
                raise
            self._encoder = None
            self._finished.append(commands)

    def flush(self) -> None:
        device = self._device
        if not self._commands and not self._has_writes:
            return
        self._close()
        if self._uniforms:
            device.write(self._uniform_buffer, 0, bytes(self._uniforms))
        elif not self._finished:
            self._finished.append(Encoder(device).finish())  # this would report a lost device
        device.check()
        # Ctrl-C can strike after any call, and a command buffer must be submitted exactly once.
        finished = self._finished
        submission = map(lib.wgpuQueueSubmitForIndex, [device.queue], [len(finished)], [finished])
        self._finished, self._uniforms, self._commands, self._has_writes = [], bytearray(), 0, False
        try:
            self._running.extend(submission)
        finally:
            self.latest = self._running[-1]
        self.submissions += 1
        for commands in finished:
            lib.wgpuCommandBufferRelease(commands)
        while self._copied_out:
            staging, result = self._copied_out.pop()
            mode, info = lib.WGPUMapMode_Read, device.when_mapped[0]
            lib.wgpuBufferMapAsync(staging.handle, mode, 0, result.size, info)
            self._reads.append(_Read(self.latest, staging, result))
        device.check()
        if len(self._running) > _MAX_RUNNING:
            self.wait(self._running[_MAX_RUNNING // 2])

    def wait(self, submission: int) -> None:
        """Wait for a submission, and deliver the reads up to it."""
        device = self._device
        device.check()
        if self._running and self._running[0] <= submission:
            while self._replayed and not lib.wgpuDevicePoll(device.handle, False, ffi.NULL):
                self._replayed.pop().encode_ahead()
            lib.wgpuDevicePoll(device.handle, True, ffi.new("WGPUSubmissionIndex *", submission))
            device.check()
            while self._running and self._running[0] <= submission:
                self._running.popleft()
        while self._reads and self._reads[0].submission <= submission:
            _, staging, result = self._reads[0]
            address = lib.wgpuBufferGetConstMappedRange(staging.handle, 0, result.size)
            result[:] = np.frombuffer(ffi.buffer(address, result.size), np.uint8)
            del self._reads[0]
            lib.wgpuBufferUnmap(staging.handle)
            self._readbacks[staging.size].append(staging)
