"""Making arrays, and copying between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu._array.array import Array, upload
from anygpu._runtime.discovery import get_device


def asarray(obj: Any, /, *, device: Any = None) -> Array:
    return upload(np.asarray(obj), get_device(device))
