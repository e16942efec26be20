"""How an array is pickled. Stored pickles name `_unpickled` in this module, so it cannot move."""

import copyreg
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core import dtypes
from anygpu._core.array import Array, saved_device, upload
from anygpu._runtime.discovery import get_device


def _unpickled(values: NDArray[Any], name: str) -> Array:
    device = saved_device(name)
    return upload(values, device if values.dtype in dtypes.supported(device) else get_device("cpu"))


copyreg.pickle(Array, lambda x: (_unpickled, (np.asarray(x), x.device.name)))
