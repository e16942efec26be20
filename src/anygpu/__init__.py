"""NumPy-style arrays, neural operators and language models on any GPU."""

from anygpu._array.array import Array
from anygpu._array.creation import asarray
from anygpu._array.kernel import kernel
from anygpu._errors import DeviceError, DeviceLostError, KernelError
from anygpu._runtime.device import Device
from anygpu._runtime.discovery import devices, synchronize

__all__ = [
    "Array",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "KernelError",
    "asarray",
    "devices",
    "kernel",
    "synchronize",
]
