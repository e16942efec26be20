"""Runs an encoder on many texts, in batches of a few shapes."""

from __future__ import annotations

import numpy as np

import anygpu as ag
from anygpu import Array, Device
from anygpu.llm._engine.engine import step_sizes
from anygpu.llm._engine.network import Encoder

_SHORTEST = 16


class Encoding:
    def __init__(self, network: Encoder, device: Device, context: int) -> None:
        self.network, self.device, self._context = network, device, context
        self._embed = ag.jit(network.embed)
        self._batch_tokens = 8 * step_sizes(8 * network.widest_row, device)[-1]

    def _padded(self, length: int) -> int:
        return min(max(_SHORTEST, 1 << (length - 1).bit_length()), self._context)

    def embed(self, texts: list[list[int]]) -> Array:
        result = ag.empty((len(texts), self.network.width), dtype=ag.float32, device=self.device)
        waiting = sorted(range(len(texts)), key=lambda row: -len(texts[row]))
        while waiting:
            tokens = self._padded(len(texts[waiting[0]]))
            most = max(1, min(len(waiting), self._batch_tokens // tokens))
            count = 1 << (most.bit_length() - 1) // 2 * 2  # a power of four, so few are traced
            rows, waiting = waiting[:count], waiting[count:]
            ids = np.zeros((count, tokens), np.int32)
            for place, row in enumerate(rows):
                ids[place, : len(texts[row])] = texts[row]
            lengths = np.array([len(texts[row]) for row in rows], np.int32)
            ids_there, lengths_there, rows_there = (
                ag.asarray(values, dtype=ag.int32, device=self.device)
                for values in (ids, lengths, rows)
            )
            result[rows_there] = self._embed(ids_there, lengths_there)
        return result
