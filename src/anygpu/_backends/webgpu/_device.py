"""A wgpu device: makes its objects, and turns the errors that it reports into exceptions.

wgpu reports an error through a callback and returns an invalid object. Submitting such an object
ends the process, so everything is checked as soon as it is made.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anygpu._backends.webgpu._native import ffi, lib, string_view, text_of
from anygpu._backends.webgpu._survey import Survey
from anygpu._errors import DeviceError, DeviceLostError
from anygpu._runtime.backend import Span

STORAGE = lib.WGPUBufferUsage_Storage | lib.WGPUBufferUsage_CopySrc | lib.WGPUBufferUsage_CopyDst
UNIFORM = lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst
READBACK = lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst


class Buffer:
    __slots__ = ("_handle", "size")

    def __init__(self, handle: Any, size: int) -> None:
        self._handle = handle
        self.size = size

    @property
    def is_freed(self) -> bool:
        return self._handle is None

    def check(self) -> None:
        if self._handle is None:
            raise DeviceError("a command names WebGPU memory that has been freed")

    @property
    def handle(self) -> Any:
        self.check()
        return self._handle

    def destroy(self) -> None:
        handle, self._handle = self.handle, None
        lib.wgpuBufferDestroy(handle)
        lib.wgpuBufferRelease(handle)


class Layout(NamedTuple):
    bind_group: Any
    pipeline: Any


class _Reported(threading.local):
    """Callbacks run on the thread whose call failed."""

    error: BaseException | None = None


class Device:
    def __init__(self, survey: Survey, options: frozenset[str]) -> None:
        self._reported = _Reported()
        self._lost: str | None = None
        self._callbacks: list[Any] = []
        self._layouts: dict[tuple[int, int], Layout] = {}
        self.handle = self._request(survey, list(survey.features(options).values()))
        self.queue = lib.wgpuDeviceGetQueue(self.handle)
        self.when_mapped = ffi.new("WGPUBufferMapCallbackInfo *")
        self.when_mapped.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self.when_mapped.callback = self._callback("WGPUBufferMapCallback", self._on_mapped)

    def _callback(self, kind: str, function: Callable[..., None]) -> Any:
        def keep(_kind: object, error: BaseException, _traceback: object) -> None:
            self._reported.error = error  # Ctrl-C during a wait surfaces in a callback

        self._callbacks.append(ffi.callback(kind, function, onerror=keep))
        return self._callbacks[-1]

    def _request(self, survey: Survey, wanted: list[int]) -> Any:
        features = ffi.new("WGPUFeatureName[]", wanted)
        descriptor = ffi.new("WGPUDeviceDescriptor *")
        descriptor.requiredFeatureCount, descriptor.requiredFeatures = len(wanted), features
        descriptor.requiredLimits = survey.limits
        on_lost, on_error = (
            descriptor.deviceLostCallbackInfo,
            descriptor.uncapturedErrorCallbackInfo,
        )
        on_lost.mode = lib.WGPUCallbackMode_AllowSpontaneous
        on_lost.callback = self._callback("WGPUDeviceLostCallback", self._on_lost)
        on_error.callback = self._callback("WGPUUncapturedErrorCallback", self._on_error)
        answers = []
        on_answer = self._callback(
            "WGPURequestDeviceCallback",
            lambda _status, device, message, *_: answers.append((device, text_of(message))),
        )
        info = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": on_answer}
        lib.wgpuAdapterRequestDevice(
            survey.handle, descriptor, ffi.new("WGPURequestDeviceCallbackInfo *", info)[0]
        )
        self.check()
        ((device, message),) = answers  # wgpu-native answers before it returns
        if not device:
            raise DeviceError(f"wgpu could not open {survey.name}: {' '.join(message.split())}")
        return device

    def _on_lost(self, _device: object, _reason: int, message: Any, *_: object) -> None:
        self._lost = text_of(message)

    def _on_error(self, _device: object, kind: int, message: Any, *_: object) -> None:
        text = " ".join(text_of(message).split())
        # wgpu-native labels most losses and shortages as validation errors.
        if "device is lost" in text:
            self._lost = text
        is_shortage = kind == lib.WGPUErrorType_OutOfMemory or "Not enough memory" in text
        error = MemoryError if is_shortage else DeviceError
        self._reported.error = self._reported.error or error(f"wgpu: {text}")

    def _on_mapped(self, status: int, message: Any, *_: object) -> None:
        if status != lib.WGPUMapAsyncStatus_Success:
            self._lost = text_of(message)  # nothing else fails a valid request

    def check(self) -> None:
        """Raise what wgpu has reported since the last check."""
        error = self._reported.error
        if error is None and self._lost is None:
            return
        self._reported.error = None
        if error is None or (self._lost is not None and isinstance(error, Exception)):
            raise DeviceLostError(
                "the WebGPU device was lost: a kernel ran too long, or the driver was reset; "
                "restart the program to use it again"
            )
        raise error

    def checked(self, handle: Any, release: Callable[[Any], None]) -> Any:
        try:
            self.check()
        except BaseException:
            release(handle)
            raise
        return handle

    def buffer(self, size: int, usage: int) -> Buffer:
        descriptor = ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": size})
        handle = lib.wgpuDeviceCreateBuffer(self.handle, descriptor)
        return Buffer(self.checked(handle, lib.wgpuBufferRelease), size)

    def write(self, buffer: Buffer, offset: int, data: Any) -> None:
        """Takes effect ahead of all commands that have not been submitted."""
        source = ffi.from_buffer(data)
        lib.wgpuQueueWriteBuffer(self.queue, buffer.handle, offset, source, len(source))
        self.check()

    def layout(self, bindings: int, immediate_bytes: int) -> Layout:
        """Without immediates, a uniform buffer follows the storage bindings."""
        if found := self._layouts.get((bindings, immediate_bytes)):
            return found
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", bindings + (not immediate_bytes))
        for number, entry in enumerate(entries):
            entry.binding, entry.visibility = number, lib.WGPUShaderStage_Compute
            if number == bindings:
                entry.buffer.type = lib.WGPUBufferBindingType_Uniform
            else:  # a stated size spares a test at each dispatch
                entry.buffer.type = lib.WGPUBufferBindingType_Storage
                entry.buffer.minBindingSize = 16
        fields = {"entryCount": len(entries), "entries": entries}
        group = lib.wgpuDeviceCreateBindGroupLayout(
            self.handle, ffi.new("WGPUBindGroupLayoutDescriptor *", fields)
        )
        groups = ffi.new("WGPUBindGroupLayout[]", [group])
        descriptor = ffi.new("WGPUPipelineLayoutDescriptor *")
        descriptor.bindGroupLayoutCount, descriptor.bindGroupLayouts = 1, groups
        descriptor.immediateSize = immediate_bytes
        layout = Layout(group, lib.wgpuDeviceCreatePipelineLayout(self.handle, descriptor))
        self.check()
        self._layouts[bindings, immediate_bytes] = layout
        return layout

    def pipeline(self, wgsl: bytes, layout: Layout) -> Any:
        """Compiled without wgpu's bounds checks and loop counters; checked kernels have ours."""
        code = string_view(wgsl)
        source = ffi.new("WGPUShaderSourceWGSL *", {"code": code})
        source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        chain = {"nextInChain": ffi.cast("WGPUChainedStruct *", source)}
        module = lib.wgpuDeviceCreateShaderModuleTrusted(
            self.handle,
            ffi.new("WGPUShaderModuleDescriptor *", chain),
            lib.WGPUShaderRuntimeChecks_None,
        )
        try:
            self.check()
            descriptor = ffi.new("WGPUComputePipelineDescriptor *")
            descriptor.layout, descriptor.compute.module = layout.pipeline, module
            descriptor.compute.entryPoint.length = ffi.cast("size_t", -1)  # the only one
            pipeline = lib.wgpuDeviceCreateComputePipeline(self.handle, descriptor)
            return self.checked(pipeline, lib.wgpuComputePipelineRelease)
        finally:
            lib.wgpuShaderModuleRelease(module)

    def bind_group(self, layout: Layout, spans: Sequence[Span]) -> Any:
        entries = ffi.new(
            "WGPUBindGroupEntry[]",
            [
                (ffi.NULL, number, buffer.handle, offset, size)
                for number, (buffer, offset, size) in enumerate(spans)
            ],
        )
        fields = {"layout": layout.bind_group, "entryCount": len(spans), "entries": entries}
        group = lib.wgpuDeviceCreateBindGroup(
            self.handle, ffi.new("WGPUBindGroupDescriptor *", fields)
        )
        return self.checked(group, lib.wgpuBindGroupRelease)


@functools.cache
def open_device(survey: Survey, options: frozenset[str]) -> Device:
    """Devices that differ only in the runtime's options share one, which is thread-safe."""
    return Device(survey, options)
