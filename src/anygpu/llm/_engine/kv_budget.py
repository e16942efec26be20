"""The budget of the KV cache and of recurrent state, and the arrays that hold them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu import Device
from anygpu.lang import ceil_div
from anygpu.llm._engine.network import (
    PAGE_SIZE,
    SPARE_SLOT,
    Cache,
    PagedState,
    RecurrentState,
    SharedState,
    State,
)

SIZES = (1, 4, 8, 16, 32, 64, 128, 256, 512)  # of steps, in tokens
MOST_SEQUENCES = 64

Window = int | None


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


@dataclass(frozen=True)
class KVBudget:
    """Layers with the same window form a group, and use the same page numbers."""

    context: int  # the most tokens of one sequence
    sequences: int  # the most that run at once
    pages: Mapping[Window, int]  # of each group, besides the spare one
    slots: int  # of each recurrent pool; 0 if there is none

    @classmethod
    def of(
        cls, states: Sequence[State], context: int, sequences: int, tokens: int | None = None
    ) -> KVBudget:
        """All sequences together may have `tokens` tokens; by default, one context's worth."""
        total = pages_for(tokens or context)
        pages: dict[Window, int] = {}
        for state in states:
            if isinstance(state, PagedState) and state.window and state.window < context:
                # One more window is a checkpoint's.
                windows = (sequences + 1) * (pages_for(state.window) + 1)
                pages[state.window] = min(total, windows + pages_for(SIZES[-1]))
            elif isinstance(state, PagedState):
                pages[None] = total
        recurrent = any(isinstance(state, RecurrentState) for state in states)
        # A sequence that leaves a checkpoint behind has two slots for a step.
        return cls(context, sequences, pages, (SPARE_SLOT + 2 + 2 * sequences) * recurrent)

    @property
    def forgets(self) -> bool:
        """Whether a sequence loses what it would need to go back to an earlier token."""
        return bool(self.slots or any(self.pages))

    def group(self, window: Window) -> Window:
        return window if window in self.pages else None

    def array_bytes(self, state: State, cache_dtype: Any) -> list[int]:
        """The size of each array that a layer takes."""
        if isinstance(state, PagedState):
            size = (self.pages[self.group(state.window)] + 1) * state.page_bytes(cache_dtype)
            return [size] if state.value_size else [size, size]
        if isinstance(state, RecurrentState):
            return [4 * self.slots * math.prod(shape) for shape in state.shapes]
        return []


class States:
    """What each layer gets, on that layer's device."""

    def __init__(
        self,
        declared: Sequence[State],
        kv_budget: KVBudget,
        cache_dtype: Any,
        devices: Sequence[Device],
    ) -> None:
        self.of_layers: list[Any] = []
        self._caches: dict[Window, list[Cache]] = {group: [] for group in kv_budget.pages}
        self.nbytes = sum(sum(kv_budget.array_bytes(state, cache_dtype)) for state in declared)
        for state, device in zip(declared, devices, strict=True):
            held: Any = None
            if isinstance(state, PagedState):
                group = kv_budget.group(state.window)
                held = state.allocate(kv_budget.pages[group] + 1, cache_dtype, device)
                self._caches[group].append(held)
            elif isinstance(state, RecurrentState):
                held = state.allocate(kv_budget.slots, device)
            elif isinstance(state, SharedState):
                held = self.of_layers[state.layer]
            self.of_layers.append(held)

    def copy_page(self, group: Window, source: int, target: int) -> None:
        for cache in self._caches[group]:
            cache.copy_page(source, target)
