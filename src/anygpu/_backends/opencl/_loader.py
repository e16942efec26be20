"""Loads pyopencl and the system's drivers, and reaches the few calls that pyopencl does not."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anygpu._errors import DeviceError, install_command

try:
    import pyopencl
    from pyopencl import _cl
except ModuleNotFoundError:
    raise DeviceError(f"pyopencl is not installed: {install_command('opencl')}") from None
except ImportError as error:  # on Windows, OpenCL.dll comes with a driver
    raise DeviceError(f"no OpenCL driver is installed, or pyopencl is broken ({error})") from None

cl: Any = pyopencl
core: Any = _cl  # the same calls without Python wrappers, build caches and warnings

_SYSTEM_VENDORS = Path("/etc/OpenCL/vendors")
_NVIDIA_MODULE = Path("/proc/driver/nvidia")
_NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_EXTRA_DRIVERS = "OCL_ICD_FILENAMES"


def _listed_in(vendors: Path) -> list[str]:
    libraries = []
    for entry in sorted(vendors.glob("*.icd")):
        with contextlib.suppress(OSError, UnicodeError):
            libraries.append(entry.read_text().strip())
    return libraries


def overlooked_drivers() -> list[str]:
    """The loader in pyopencl's wheel reads only the system's list of drivers.

    That lacks those of a conda environment, and NVIDIA's where a container has just the library.
    """
    if sys.platform != "linux" or {"OCL_ICD_VENDORS", _EXTRA_DRIVERS} & os.environ.keys():
        return []
    system = _listed_in(_SYSTEM_VENDORS)
    local = _listed_in(Path(sys.prefix, "etc/OpenCL/vendors"))
    if _NVIDIA_MODULE.exists() and not any("nvidia" in library for library in system + local):
        local.append(_NVIDIA_LIBRARY)
    return [library for library in local if library not in system]


@contextlib.contextmanager
def _also_loading(drivers: list[str]) -> Iterator[None]:
    if drivers:
        os.environ[_EXTRA_DRIVERS] = os.pathsep.join(drivers)
    try:
        yield
    finally:
        if drivers:
            del os.environ[_EXTRA_DRIVERS]


@functools.cache
def devices() -> list[Any]:
    try:
        with _also_loading(overlooked_drivers()):
            platforms = cl.get_platforms()
    except cl.Error:
        raise DeviceError("no OpenCL driver is installed") from None
    found = []
    for platform in dict.fromkeys(platforms):
        with contextlib.suppress(cl.Error):  # a driver without hardware
            found += platform.get_devices()
    return found


@functools.cache
def library() -> ctypes.CDLL:
    """The loader that pyopencl itself is linked with."""
    if sys.platform == "win32":
        return ctypes.WinDLL("OpenCL.dll")
    return ctypes.CDLL(core.__file__)


def sizes_of(device: Any, query: int) -> list[int]:
    """A list of sizes that pyopencl has no name for; empty if the device has none either."""
    sizes = (ctypes.c_size_t * 32)()
    room = ctypes.c_size_t(ctypes.sizeof(sizes))
    library().clGetDeviceInfo(ctypes.c_void_p(device.int_ptr), query, room, sizes, None)
    return [size for size in sizes if size]
