"""Passages packed into rows of one length, so that a run traces its step once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._engine.network import Precision
from anygpu.llm._training.examples import UNSCORED, Passage

Row = NDArray[np.int32]  # (4, length): ids, labels, positions, and the passage that each is from


def packed(passages: Iterable[Passage], length: int) -> list[Row]:
    """The longest first, each into the first row with room."""
    rows: list[Row] = []
    filled: list[int] = []
    for number, (ids, labels) in enumerate(sorted(passages, key=lambda p: -len(p.ids))):
        at = next((i for i, used in enumerate(filled) if used + len(ids) <= length), len(rows))
        if at == len(rows):
            rows.append(np.tile(np.array([[0], [UNSCORED], [0], [-1]], np.int32), length))
            filled.append(0)
        columns = ids, labels, np.arange(len(ids)), np.full(len(ids), number)
        rows[at][:, filled[at] : filled[at] + len(ids)] = columns
        filled[at] += len(ids)
    return rows


@dataclass
class Keys:
    """Takes the place of a layer's KV cache, which later layers may share."""

    window: int | None
    k: Any = None
    v: Any = None


@dataclass(frozen=True)
class PackedBatch:
    """Takes the place of a `Batch`: each token attends within its own passage."""

    ids: Array
    positions: Array
    seen: Array  # (tokens, tokens)
    pictured: None = None

    def wanted_rows(self, x: Array) -> Array:
        return x

    def attend(
        self,
        q: Array,
        k: Array | None,
        v: Array | None,
        keys: Keys,
        precision: Precision,
        **options: Any,
    ) -> Array:
        if k is not None:
            keys.k, keys.v = k, v
        q, k, v = (ag.moveaxis(x, 0, 1) for x in (q, keys.k, keys.v))
        heads = nn.attention(
            q, k, v, self.seen, causal=True, window=keys.window, precision=precision, **options
        )
        return ag.moveaxis(heads, 0, 1)
