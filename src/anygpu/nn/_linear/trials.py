"""Times one tiling of a product, for the search."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._array.array import Array
from anygpu._array.compare import nmse
from anygpu._array.creation import zeros
from anygpu._graph.operator import tracing
from anygpu._runtime.launcher import Command

_CACHE_BYTES = 96 << 20  # written between runs, since a model's weights do not stay in cache
_REPEATS = 7
_AGREEMENT = 1e-8  # tilings differ only in the order of their sums


class Trial:
    """`prepare` gives a tiling's commands and their result, which must match the first one's."""

    def __init__(self, prepare: Callable[[Any], tuple[Iterable[Command], Array]]) -> None:
        self._prepare = prepare
        self._standard: NDArray[Any] | None = None

    def __call__(self, tiling: Any) -> float:
        with tracing(None):
            pending, result = self._prepare(tiling)
            commands, device = list(pending), result.device
            times = []
            for _ in range(_REPEATS):
                zeros(_CACHE_BYTES // 4, device=device)
                times.append(sum(duration for _, duration in device.measure(commands)))
            values = np.asarray(result)
        if self._standard is None:
            self._standard = values
        return statistics.median(times) if nmse(values, self._standard) < _AGREEMENT else math.inf
