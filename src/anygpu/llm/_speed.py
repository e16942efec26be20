"""Times the path that `generate` takes, reading each token back."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anygpu.llm._model import Model


def tokens_needed(prompt: int, generate: int, depth: int) -> int:
    return depth + max(prompt, generate, 1)


@dataclass(frozen=True)
class Speed:
    runs: list[float]  # tokens per second
    submits_per_token: float | None  # None where the driver has no queue to submit to

    @property
    def median(self) -> float:
        return statistics.median(self.runs)


class Stopwatch:
    """Each run starts with `depth` tokens in the cache. The first one only warms up."""

    def __init__(self, model: Model, settings: NDArray[np.int32], depth: int, repeats: int) -> None:
        self._model = model
        self._settings = settings
        self._repeats = repeats
        self._random = np.random.default_rng(0)
        self._history = self._random_ids(depth)

    def prefill(self, count: int) -> Speed:
        """From a prompt of `count` tokens until the token after them has been read."""
        return self._measure(fed=count, generated=1)

    def decode(self, count: int) -> Speed:
        """`count` steps of one token each."""
        return self._measure(fed=1, generated=count)

    def _random_ids(self, count: int) -> list[int]:
        ids: list[int] = self._random.integers(self._model.vocabulary_size, size=count).tolist()
        return ids

    def _submissions(self) -> int | None:
        with self._model.device as driver:
            return getattr(driver, "submissions", None)

    def _measure(self, fed: int, generated: int) -> Speed:
        requests, count = self._model._requests, max(fed, generated)
        runs = []
        for _ in range(1 + self._repeats):
            if self._history:
                list(requests.tokens(self._history, 1, self._settings))
            requests.engine.pages.forget_idle(but_for=self._history)
            prompt = self._history + self._random_ids(fed)
            self._model.device.synchronize()
            before, started = self._submissions(), time.perf_counter()
            list(requests.tokens(prompt, generated, self._settings))
            runs.append(count / (time.perf_counter() - started))
            after = self._submissions()
        submits = None if before is None or after is None else (after - before) / count
        return Speed(runs[1:], submits)
