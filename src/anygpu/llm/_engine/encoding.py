"""Runs an encoder on many texts, in batches of a few shapes."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

import anygpu as ag
from anygpu import Array, Device
from anygpu.llm._engine.engine import step_sizes

_SHORTEST = 16


class Passage(NamedTuple):
    ids: list[int]
    split: int  # where the second text of a pair starts; the length, if none is to be marked


class Encoder(Protocol):
    """A family whose models turn a whole text into one vector. The engine knows it by `embed`."""

    vocabulary: int
    trained_context: int
    widest_row: int
    width: int  # of a vector
    scores: bool  # it is a reranker, and its vectors hold only a score

    def embed(self, ids: Array, lengths: Array, splits: Array) -> Array:
        """Float32 (texts, width), pooled and normalised as the model prescribes.

        `ids` is int32 (texts, tokens), padded with zeros after each text's length, which is 1 or
        more. Both sizes come from a few buckets, and `tokens` never exceeds `trained_context`.
        """


class Encoding:
    def __init__(self, network: Encoder, device: Device, context: int) -> None:
        self.network, self.device, self._context = network, device, context
        self._embed = ag.jit(network.embed)
        self._batch_tokens = 8 * step_sizes(8 * network.widest_row, device)[-1]

    def _padded(self, length: int) -> int:
        return min(max(_SHORTEST, 1 << (length - 1).bit_length()), self._context)

    def embed(self, passages: list[Passage]) -> Array:
        texts = [passage.ids for passage in passages]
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
            lengths, splits = [len(texts[r]) for r in rows], [passages[r].split for r in rows]
            rows_there, *inputs = (
                ag.asarray(values, dtype=ag.int32, device=self.device)
                for values in (rows, ids, lengths, splits)
            )
            result[rows_there] = self._embed(*inputs)
        return result
