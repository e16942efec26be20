"""How a packed array is pickled. Stored pickles name `_unpickled` here, so it cannot move."""

import copyreg

from anygpu._core.array import saved_device
from anygpu._core.layout import Shape
from anygpu.quant._loading import from_bytes
from anygpu.quant._packed_array import PackedArray


def _unpickled(raw: bytes, type: str, shape: Shape, device: str) -> PackedArray:
    return from_bytes(raw, type, shape, saved_device(device))


# As a file holds the weights, since their layout in memory depends on the device.
copyreg.pickle(PackedArray, lambda x: (_unpickled, (x.tobytes(), x.type, x.shape, x.device.name)))
