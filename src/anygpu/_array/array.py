"""How an array is pickled. Stored pickles name `_unpickled` in this module, so it cannot move."""

import copyreg
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._core.array import Array, saved_device, upload


def _unpickled(values: NDArray[Any], name: str) -> Array:
    return upload(values, saved_device(name))


copyreg.pickle(Array, lambda x: (_unpickled, (np.asarray(x), x.device.name)))
