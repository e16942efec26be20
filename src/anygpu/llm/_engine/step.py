"""The model's step for one size of batch: one upload, then one recording."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu import Array, Device
from anygpu.llm._engine.network import (
    FRESH_SLOT,
    PAGE_SIZE,
    SPARE_SLOT,
    Batch,
    Network,
    Paging,
    Segments,
)
from anygpu.llm._engine.pages import SPARE_PAGE, Sequence
from anygpu.nn._sampling import COUNTER, SETTINGS_WORDS, sample

_ALIGNMENT = 4  # words, for kernels that load vectors


class Feed(NamedTuple):
    """Tokens to add to a sequence, and how to sample the one after them."""

    sequence: Sequence
    tokens: list[int]
    settings: NDArray[np.int32] | None = None  # from `sampling_settings`


class Bucket(NamedTuple):
    tokens: int
    sequences: int
    samples: bool  # a token for each sequence; or else, gives the logits of every token
    one_token_each: bool = False


class Step:
    """All inputs share one array, with the ids first.

    Sampled tokens overwrite the ids, so that the next step can start before the host has them.
    """

    def __init__(
        self, network: Network, states: list[Any], bucket: Bucket, pages: int, device: Device
    ) -> None:
        self.bucket = bucket
        tokens, sequences = bucket.tokens, bucket.sequences
        sizes = [tokens] * 4 + [sequences, sequences * SETTINGS_WORDS, sequences * pages]
        sizes += [sequences + 1, sequences, sequences]
        ends = np.cumsum([size + -size % _ALIGNMENT for size in sizes]).tolist()
        fields = [
            slice(start, start + size) for start, size in zip([0, *ends], sizes, strict=False)
        ]
        self._host = host = np.zeros(ends[-1], np.int32)
        self._inputs = inputs = ag.asarray(host, device=device)
        self._all_but_ids = inputs[ends[0] :], host[ends[0] :]

        *rows, settings, table, self._starts, self._sources, self._targets = (
            host[field] for field in fields
        )
        self._ids, self._positions, self._slots, self._sequences, self._wanted = rows
        self._settings = settings.reshape(sequences, SETTINGS_WORDS)
        self._table = table.reshape(sequences, pages)

        ids, positions, slots, owners, wanted, sampling, page_table, *walk = (
            inputs[f] for f in fields
        )
        chosen = wanted if bucket.samples and not bucket.one_token_each else None
        paging = Paging(slots, page_table.reshape(sequences, pages))
        segments = Segments(*walk, bucket.one_token_each)
        batch = Batch(ids, positions, owners, chosen, defaultdict(lambda: paging), segments)
        self.sampled = sampled = ids[:sequences]

        def step() -> Array | None:
            logits = network(batch, states)
            if not bucket.samples:
                return logits
            sample(logits, sampling.reshape(sequences, SETTINGS_WORDS), out=sampled)
            return None

        self.run = ag.jit(step)

    def upload(self, feeds: list[Feed], keep_ids: bool = False) -> None:
        start = 0
        for row, (sequence, tokens, settings) in enumerate(feeds):
            first, stop = len(sequence.tokens), start + len(tokens)
            # Indexing by a number takes a tenth of the time of the array operations.
            where = start if len(tokens) == 1 else slice(start, stop)
            positions = first if len(tokens) == 1 else np.arange(first, first + len(tokens))
            self._ids[start:stop] = tokens
            self._positions[where] = positions
            pages = sequence.pages[positions // PAGE_SIZE]
            self._slots[where] = pages * PAGE_SIZE + positions % PAGE_SIZE
            self._sequences[where] = row
            self._wanted[row] = stop - 1
            self._table[row] = sequence.pages
            if settings is not None:
                self._settings[row] = settings
                self._settings[row, COUNTER] = first + len(tokens)
            self._starts[row + 1] = stop
            self._sources[row] = sequence.slot if first else FRESH_SLOT
            self._targets[row] = sequence.slot
            start = stop
        for row in range(len(feeds), self.bucket.sequences):
            self._starts[row + 1] = row + 1 if self.bucket.one_token_each else start
            self._sources[row], self._targets[row] = FRESH_SLOT, SPARE_SLOT
        if start < self.bucket.tokens:
            self._ids[start:] = self._positions[start:] = 0
            self._slots[start:] = SPARE_PAGE * PAGE_SIZE
            self._sequences[start:] = len(feeds) - 1
        target, values = self._all_but_ids if keep_ids else (self._inputs, self._host)
        target[...] = values
