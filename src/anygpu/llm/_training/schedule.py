"""Which examples each step sees. That follows from the seed alone, so a run can resume."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from anygpu.lang import ceil_div
from anygpu.llm._training.examples import Example, Passage

_MOST_HELD_OUT = 200
_USUAL_ROW, _ROW_MULTIPLE = 1024, 64  # tokens


class Schedule:
    def __init__(self, examples: Sequence[Example], holdout: float, batch: int, seed: int) -> None:
        self._examples, self._batch, self._seed = examples, batch, seed
        order = np.random.default_rng(seed).permutation(len(examples))
        held = min(int(holdout * len(examples)), _MOST_HELD_OUT)
        self.held_out, self._trained = self._passages(order[:held]), order[held:]
        self.steps_in_an_epoch = ceil_div(len(self._trained), batch)

    def _passages(self, indices: Iterable[int]) -> list[Passage]:
        return [passage for index in indices for passage in self._examples[index]]

    def batch(self, step: int) -> list[Passage]:
        epoch, place = divmod(step, self.steps_in_an_epoch)
        order = np.random.default_rng([self._seed, epoch + 1]).permutation(self._trained)
        return self._passages(order[place * self._batch :][: self._batch])

    @property
    def row_length(self) -> int:
        """Enough for the longest passage. Short ones share a row, as far as a batch fills it."""
        lengths = [len(passage.ids) for example in self._examples for passage in example]
        usual = sum(lengths) * min(self._batch, len(self._trained)) // len(self._examples)
        wanted = max(*lengths, min(usual + usual // 8, _USUAL_ROW))
        return ceil_div(wanted, _ROW_MULTIPLE) * _ROW_MULTIPLE

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for passage in self._passages(range(len(self._examples))):
            digest.update(passage.ids.tobytes() + passage.labels.tobytes())
        return digest.hexdigest()[:16]
