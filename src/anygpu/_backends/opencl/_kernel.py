"""A kernel object, which holds one launch's arguments.

For each of its own, pyopencl looks up a generated function in a database on disk, which takes
most of a millisecond. A recording makes hundreds, so these go to the C interface directly.
"""

import struct
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p, sizeof
from typing import Any

from anygpu._backends.opencl._loader import cl, library
from anygpu._errors import DeviceError

_pack_handle = struct.Struct("P").pack


def _check(call: str, code: int) -> None:
    if code:
        raise DeviceError(f"{call} failed with {cl.status_code.to_string(code, 'error %d')}")


class KernelObject:
    def __init__(self, program: Any, name: str) -> None:
        create, status = library().clCreateKernel, c_int()
        create.restype = c_void_p
        self.handle = c_void_p(create(c_void_p(program.int_ptr), name.encode(), byref(status)))
        _check("clCreateKernel", status.value)
        self._set = library().clSetKernelArg
        # The driver counts its own references, so a queued launch outlives this.
        weakref.finalize(self, library().clReleaseKernel, self.handle).atexit = False

    def set_bytes(self, position: int, value: bytes) -> None:
        _check("clSetKernelArg", self._set(self.handle, position, c_size_t(len(value)), value))

    def set_memory(self, position: int, memory: Any) -> None:
        self.set_bytes(position, _pack_handle(memory.int_ptr))

    def workgroup_limit(self, device: Any) -> int:
        limit, query = c_size_t(), int(cl.kernel_work_group_info.WORK_GROUP_SIZE)
        code = library().clGetKernelWorkGroupInfo(
            self.handle,
            c_void_p(device.int_ptr),
            query,
            c_size_t(sizeof(limit)),
            byref(limit),
            None,
        )
        _check("clGetKernelWorkGroupInfo", code)
        return limit.value
