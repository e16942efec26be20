"""What a model family gives the engine, and what it gets at each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from anygpu import Array, Device, nn

Precision = Literal["fast", "exact"]
PAGE_SIZE = 64


@dataclass(frozen=True)
class PagedState:
    """The state of an attention layer: a key and a value for each token."""

    kv_heads: int
    head_size: int

    def page_bytes(self, dtype: np.dtype[Any]) -> int:
        return 2 * PAGE_SIZE * self.kv_heads * self.head_size * dtype.itemsize

    def allocate(self, pages: int, dtype: np.dtype[Any], device: Device) -> nn.KVCache:
        return nn.KVCache(
            pages, PAGE_SIZE, self.kv_heads, self.head_size, dtype=dtype, device=device
        )


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, from any number of sequences. All arrays are int32."""

    ids: Array
    positions: Array
    slots: Array  # where each token's key and value go
    sequences: Array  # each token's row of the page table
    page_table: Array
    wanted: Array | None  # the tokens whose logits are needed; None for all

    def wanted_rows(self, x: Array) -> Array:
        return x if self.wanted is None else x[self.wanted]

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        cache: nn.KVCache,
        precision: Precision,
        window: int | None = None,
    ) -> Array:
        """Add the keys and values to the cache, then attend causally within each sequence."""
        cache.write(self.slots, k, v)
        table, sequences, positions = self.page_table, self.sequences, self.positions
        return nn.paged_attention(
            q, cache, table, sequences, positions, window=window, precision=precision
        )


class Network(Protocol):
    """A family's model. Its step is plain array code, which the engine traces."""

    vocabulary: int
    trained_context: int
    widest_row: int  # the most numbers that one token's activations hold, logits aside
    states: list[PagedState]  # one for each layer

    def __call__(self, batch: Batch, states: list[nn.KVCache]) -> Array:
        """The float32 logits of the wanted tokens."""
