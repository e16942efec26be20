"""The backend protocol on OpenCL. One in-order queue gives every command its barrier."""

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any, NamedTuple, ParamSpec, TypeVar

from anygpu._backends.opencl._kernel import KernelObject
from anygpu._backends.opencl._loader import cl, core, library
from anygpu._backends.opencl._program import Compiler, Program
from anygpu._backends.opencl._survey import Survey
from anygpu._backends.opencl._transfers import Transfers
from anygpu._errors import DeviceError, DeviceLostError
from anygpu._runtime.backend import Bytes, Launch, Span
from anygpu.lang import _ir as ir

P = ParamSpec("P")
T = TypeVar("T")

_LAUNCHES_PER_FLUSH = 32  # so that the device starts while the host is still queueing
_Sizes = c_size_t * 3
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_WAITS = ("clFinish", "clWaitForEvents")


class _Step(NamedTuple):
    arguments: tuple[Any, ...]  # of clEnqueueNDRangeKernel
    name: str
    keep_alive: Any


def _reporting(method: Callable[P, T]) -> Callable[P, T]:
    """Turns pyopencl's errors into the protocol's, in a method of the driver."""

    @functools.wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(*arguments, **keywords)
        except cl.Error as error:
            driver: Any = arguments[0]
            raise driver._failure(error.routine, error.code) from None

    return call


class OpenClDriver:
    def __init__(self, survey: Survey, options: frozenset[str]) -> None:
        device, dialect = survey.device, survey.dialect(options)
        try:
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
            self._transfers = Transfers(self._context, self._queue)
            self.capabilities = survey.capabilities(dialect, self._context)
        except cl.Error as error:
            raise DeviceError(f"OpenCL could not open {survey.name}: {error}") from None
        self.identity = f"opencl {survey.name} {survey.driver} {device.platform.version} {dialect}"
        self._compiler = Compiler(self._context, device, dialect)
        # pyopencl asks for an event with every launch, which costs the host and the device time.
        self._enqueue = library().clEnqueueNDRangeKernel
        self._queue_handle = c_void_p(self._queue.int_ptr)
        self._unflushed = 0
        atexit.register(self._at_exit, os.getpid())

    def _failure(self, call: str, code: int) -> Exception:
        """A fault in a kernel can come back as any code, but then the queue fails as well."""
        message = f"{call} failed with {cl.status_code.to_string(code, 'error %d')}"
        try:
            self._queue.finish()
            is_lost = call in _WAITS
        except cl.Error:
            is_lost = True
        if is_lost:
            return DeviceLostError(
                f"the OpenCL device was lost ({message}): a kernel ran too long or left its "
                "buffers, or the driver was reset; restart the program to use it again"
            )
        return MemoryError(message) if code in _OUT_OF_MEMORY else DeviceError(message)

    @_reporting
    def translate(self, kernel: ir.Kernel) -> bytes:
        return self._compiler.translate(kernel)

    @_reporting
    def load(self, kernel: ir.Kernel, code: bytes) -> Program:
        return self._compiler.load(kernel, code)

    @_reporting
    def allocate(self, size: int) -> Any:
        return self._resident(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size))

    @_reporting
    def allocate_image(self, width: int, height: int) -> Any:
        texel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.HALF_FLOAT)
        flags = cl.mem_flags.READ_WRITE
        return self._resident(cl.create_image(self._context, flags, texel, shape=(width, height)))

    def _resident(self, memory: Any) -> Any:
        """Drivers take memory on first use. Using it now makes a shortage show here."""
        word = bytes(8)
        if isinstance(memory, cl.Image):
            core._enqueue_write_image(self._queue, memory, (0, 0), (1, 1), word)
        else:
            cl.enqueue_fill_buffer(self._queue, memory, word, 0, len(word))
        return memory

    @_reporting
    def free(self, allocation: Any) -> None:
        allocation.release()

    @_reporting
    def upload(self, span: Span, data: Bytes) -> None:
        self._transfers.write(span, data)

    @_reporting
    def copy(self, destination: Span, source: Span) -> None:
        buffers = (source.allocation, destination.allocation)
        offsets = (source.offset, destination.offset)
        core._enqueue_copy_buffer(self._queue, *buffers, source.size, *offsets)

    @_reporting
    def download(self, spans: Sequence[Span]) -> Callable[[], list[Bytes]]:
        results = [self._transfers.read(span) for span in spans]
        self.flush()
        return functools.partial(self._deliver, self._transfers.count, results)

    @_reporting
    def _deliver(self, count: int, results: list[Bytes]) -> list[Bytes]:
        self._transfers.wait(count)
        return results

    def _step(self, launch: Launch, kernel: KernelObject) -> _Step:
        program, (x, y, z) = launch.program, launch.groups
        spilled = program.set_arguments(kernel, launch)
        sizes = _Sizes(x * program.workgroup, y, z), _Sizes(program.workgroup, 1, 1)
        arguments = (self._queue_handle, kernel.handle, 3, None, *sizes, 0, None, None)
        return _Step(arguments, program.name, (kernel, spilled, launch.spans))

    def _run(self, steps: Sequence[_Step]) -> None:
        enqueue = self._enqueue
        for step in steps:
            if code := enqueue(*step.arguments):
                raise self._failure(f"launching kernel {step.name}", code)
            self._unflushed += 1
            if self._unflushed >= _LAUNCHES_PER_FLUSH:
                self.flush()

    @_reporting
    def dispatch(self, launch: Launch) -> None:
        self._run([self._step(launch, launch.program.eager)])

    @_reporting
    def record(self, launches: Sequence[Launch]) -> list[_Step]:
        return [self._step(launch, launch.program.new_kernel()) for launch in launches]

    def replay(self, recording: list[_Step]) -> None:
        self._run(recording)

    def discard(self, recording: list[_Step]) -> None:
        recording.clear()

    @_reporting
    def measure(self, launches: Sequence[Launch]) -> list[tuple[float, float]]:
        """On a queue of its own, since profiling slows every command."""
        steps = self.record(launches)
        self.synchronize()
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._context, properties=profiling)
        handle, event, events = c_void_p(queue.int_ptr), c_void_p(), []
        try:
            for step in steps:
                if code := self._enqueue(handle, *step.arguments[1:-1], byref(event)):
                    raise self._failure(f"launching kernel {step.name}", code)
                events.append(cl.Event.from_int_ptr(event.value, retain=False))
        finally:
            queue.finish()
        times = [(each.profile.start, each.profile.end) for each in events]
        return [((start - times[0][0]) * 1e-9, (end - start) * 1e-9) for start, end in times]

    @_reporting
    def flush(self) -> None:
        self._unflushed = 0
        self._queue.flush()

    @_reporting
    def synchronize(self) -> None:
        self._unflushed = 0
        self._queue.finish()
        self._transfers.wait(self._transfers.count)

    def _at_exit(self, owner: int) -> None:
        """A driver that is unloaded in the middle of a kernel may crash."""
        if os.getpid() == owner:  # a forked child has no driver threads to answer it
            with contextlib.suppress(cl.Error):
                self._queue.finish()
