"""Builds kernels, and turns a launch into a kernel object with its arguments set."""

import contextlib
import struct
from typing import Any

from anygpu._backends._source import entry_name
from anygpu._backends.opencl import _nvidia
from anygpu._backends.opencl._emitter import emit, parameter_bytes, spills
from anygpu._backends.opencl._expressions import Dialect
from anygpu._backends.opencl._kernel import KernelObject
from anygpu._backends.opencl._loader import cl, core
from anygpu._errors import DeviceError
from anygpu._runtime.backend import Launch
from anygpu.lang import _ir as ir


class Compiler:
    """No option relaxes the maths: that would drop NaN and infinity."""

    def __init__(self, context: Any, device: Any, dialect: Dialect) -> None:
        self._context = context
        self._device = device
        self._dialect = dialect
        self._options = b"-w -cl-std=CL3.0" if dialect.int8_dot else b"-w -cl-std=CL1.2"
        self._latest: tuple[bytes, Any] = (b"", None)

    def translate(self, kernel: ir.Kernel) -> bytes:
        built = self._from_source(kernel)
        (binary,) = built.get_info(cl.program_info.BINARIES)
        self._latest = (bytes(binary), built)
        return self._latest[0]

    def load(self, kernel: ir.Kernel, binary: bytes) -> "Program":
        program = Program(self._context, self._dialect, kernel, self._from_binary(kernel, binary))
        limit = program.eager.workgroup_limit(self._device)
        if _nvidia.is_nvidia(self._device):
            limit = _nvidia.MAX_WORKGROUP
        if kernel.workgroup > limit:
            raise DeviceError(
                f"kernel {kernel.name} needs so many registers that this device runs it with at "
                f"most {limit} invocations in a workgroup, not {kernel.workgroup}"
            )
        return program

    def _from_binary(self, kernel: ir.Kernel, binary: bytes) -> Any:
        if binary is self._latest[0]:
            return self._latest[1]
        with contextlib.suppress(cl.Error):  # a driver may change and keep its version number
            built = core._Program(self._context, [self._device], [binary])
            built._build(self._options)
            return built
        return self._from_source(kernel)

    def _from_source(self, kernel: ir.Kernel) -> Any:
        built = core._Program(self._context, emit(kernel, self._dialect))
        try:
            built._build(self._options)
        except cl.Error as error:
            log = built.get_build_info(self._device, cl.program_build_info.LOG).strip()
            raise DeviceError(f"kernel {kernel.name} failed to build: {log or error}") from None
        return built


class Program:
    def __init__(self, context: Any, dialect: Dialect, kernel: ir.Kernel, built: Any) -> None:
        self._context = context
        self._built = built
        self._entry = entry_name(kernel)
        self._spills = spills(kernel, dialect)
        offsets = f"{len(kernel.buffers)}{'Q' if dialect.int64 else 'I'}"
        rest = parameter_bytes(kernel, dialect) - struct.calcsize(f"<{offsets}")
        self._pack = struct.Struct(f"<{offsets}{rest}s").pack
        self.name = kernel.name
        self.workgroup = kernel.workgroup
        self.eager = self.new_kernel()  # its arguments are captured when it is queued

    def new_kernel(self) -> KernelObject:
        return KernelObject(self._built, self._entry)

    def set_arguments(self, kernel: KernelObject, launch: Launch) -> Any:
        """Returns what must stay alive for as long as the kernel may be queued."""
        spans = launch.spans
        for position, span in enumerate(spans):
            kernel.set_memory(position, span.allocation)
        parameters = self._pack(*[span.offset for span in spans], launch.scalars)
        if not self._spills:
            kernel.set_bytes(len(spans), parameters)
            return None
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        spilled = cl.Buffer(self._context, flags, hostbuf=parameters)
        kernel.set_memory(len(spans), spilled)
        return spilled
