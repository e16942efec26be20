"""Encodes launches, at once or from a recording."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from anygpu._backends.webgpu._device import UNIFORM, Buffer, Device
from anygpu._backends.webgpu._native import ffi, lib
from anygpu._interrupts import append_result
from anygpu._runtime.backend import Launch, Span

# The pipeline, the bind group, the immediates (empty for none) and the grid.
Step: TypeAlias = tuple[Any, Any, bytes, int, int, int]

UNIFORM_ALIGNMENT = 256  # the coarsest that a device may ask for


def as_uniforms(parameters: bytes) -> bytes:
    return parameters + bytes(-len(parameters) % UNIFORM_ALIGNMENT)


class Encoder:
    """A command buffer in the making. wgpu itself puts barriers between the commands."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # At most one of each. Were Ctrl-C to lose either, every command so far would go with it.
        self._passes: list[Any] = []
        self.finished: list[Any] = []
        handle = lib.wgpuDeviceCreateCommandEncoder(device.handle, ffi.NULL)
        self._handle = device.checked(handle, lib.wgpuCommandEncoderRelease)

    def launch(self, steps: Iterable[Step], descriptor: Any = ffi.NULL) -> None:
        if not self._passes:
            append_result(
                self._passes, lib.wgpuCommandEncoderBeginComputePass, self._handle, descriptor
            )
        handle, null = self._passes[0], ffi.NULL
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        set_immediates = lib.wgpuComputePassEncoderSetImmediates
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        for pipeline, group, immediates, x, y, z in steps:
            set_pipeline(handle, pipeline)
            set_bind_group(handle, 0, group, 0, null)
            if immediates:
                set_immediates(handle, 0, immediates, len(immediates))
            dispatch(handle, x, y, z)

    def outside_pass(self) -> Any:
        """The encoder's handle, for a command that is no launch."""
        if self._passes:
            (handle,), self._passes = self._passes, []
            lib.wgpuComputePassEncoderEnd(handle)
            lib.wgpuComputePassEncoderRelease(handle)
        return self._handle

    def copy(self, target: Buffer, offset: int, source: Span) -> None:
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            self.outside_pass(),
            source.allocation.handle,
            source.offset,
            target.handle,
            offset,
            source.size,
        )

    def finish(self) -> Any:
        """May be called again after Ctrl-C."""
        if not self.finished:
            append_result(
                self.finished, lib.wgpuCommandEncoderFinish, self.outside_pass(), ffi.NULL
            )
            lib.wgpuCommandEncoderRelease(self._handle)
        try:
            self._device.check()
        except Exception:
            lib.wgpuCommandBufferRelease(self.finished[0])
            raise
        return self.finished[0]


class Recording:
    """Launches with their bind groups and parameters made.

    A WebGPU command buffer runs only once. So each replay needs a new one, which is best encoded
    ahead, while the device is busy with the last.
    """

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._buffers = {span.allocation for launch in launches for span in launch.spans}
        self._uniforms: Buffer | None = None
        self._encoded: Any = None
        self.steps: list[Step] = []
        self.replays = 0
        try:
            self._prepare(launches)
        except BaseException:
            self.destroy()
            raise

    def _prepare(self, launches: Sequence[Launch]) -> None:
        bound = [launch.program.bind(launch) for launch in launches]
        blocks = [b"" if v.has_immediates else as_uniforms(words) for v, _, words in bound]
        if uniforms := b"".join(blocks):
            self._uniforms = self._device.buffer(len(uniforms), UNIFORM)
            self._device.write(self._uniforms, 0, uniforms)
        offset = 0
        for launch, (variant, spans, parameters), block in zip(
            launches, bound, blocks, strict=True
        ):
            if block:
                spans, parameters = (*spans, Span(self._uniforms, offset, len(block))), b""
                offset += len(block)
            group = self._device.bind_group(variant.layout, spans)
            self.steps.append((variant.pipeline, group, parameters, *launch.groups))

    def encode_ahead(self) -> None:
        if self._encoded is None and self.steps and self._is_intact():
            self._encoded = self._encode()

    def take(self) -> Any:
        """A command buffer, for the caller to submit and release."""
        for buffer in self._buffers:
            buffer.check()
        commands, self._encoded = self._encoded, None
        self.replays += 1
        return commands or self._encode()

    def _is_intact(self) -> bool:
        return not any(buffer.is_freed for buffer in self._buffers)

    def _encode(self) -> Any:
        encoder = Encoder(self._device)
        encoder.launch(self.steps)
        return encoder.finish()

    def destroy(self) -> None:
        commands, self._encoded = self._encoded, None
        if commands is not None:
            lib.wgpuCommandBufferRelease(commands)
        while self.steps:
            lib.wgpuBindGroupRelease(self.steps.pop()[1])
        uniforms, self._uniforms = self._uniforms, None
        if uniforms is not None:
            lib.wgpuBufferRelease(uniforms.handle)  # its write may not have been submitted yet
