"""Images: scratch memory that kernels reach through a device's texture units."""

import operator

from anygpu._core.operator import new_storage
from anygpu._errors import DeviceError
from anygpu._runtime.devices import Device
from anygpu.lang._arguments import Binding
from anygpu.lang._images import CHANNELS, TEXEL


class DeviceImage:
    """Uninitialised texels, to pass as a kernel's `lang.Image`. Only kernels can reach them.

    One that is made while `jit` traces is scratch, and cannot be returned.
    """

    def __init__(self, width: int, height: int, device: Device) -> None:
        self.extent = (operator.index(width), operator.index(height))
        limit = device.target.images
        if not limit:
            raise DeviceError(f"{device} has no images")
        if not all(0 < side <= limit for side in self.extent):
            raise ValueError(f"an image on {device} has sides of 1 to {limit}, not {self.extent}")
        size = width * height * CHANNELS * TEXEL.stored.size
        self._storage = new_storage(device, size, self.extent)

    def _image_binding(self) -> Binding:
        return Binding(self._storage, 0, self._storage.size, TEXEL)
