"""Whether a model fits a device, and how long a context fits beside it."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu import Device
from anygpu._runtime.launcher import binding_limit
from anygpu._runtime.pool import size_text
from anygpu.llm._engine.engine import SIZES
from anygpu.llm._engine.network import PAGE_SIZE, Network, PagedState
from anygpu.llm._engine.pages import pages_for
from anygpu.llm._errors import ModelError

LONGEST_DEFAULT_CONTEXT = 16384
_LEAST_DEFAULT_CONTEXT = 512
_LIVE_ROWS = 4  # of the widest activations, in one step


def fit_context(
    name: str,
    network: Network,
    weight_bytes: int,
    cache_dtype: np.dtype[Any],
    device: Device,
    context: int | None,
) -> int:
    """`context` if it fits. By default, one that leaves half of the spare memory to others."""
    if context is not None and context > network.trained_context:
        raise ModelError(
            f"{name} was trained for a context of {network.trained_context:,} tokens,"
            f" not {context:,}"
        )
    free = device.capabilities.memory_bytes - device.pool.used
    # The step of each size keeps its own scratch memory.
    scratch = 4 * (_LIVE_ROWS * network.widest_row * sum(SIZES) + network.vocabulary * len(SIZES))
    layer_pages = [
        s.page_bytes(cache_dtype) for s in network.states if isinstance(s, PagedState)
    ] or [1]

    def tokens_in(room: int) -> int:
        pages = min(room // sum(layer_pages), binding_limit(device) // max(layer_pages))
        return (pages - 1) * PAGE_SIZE  # one is the spare page

    spare = free - weight_bytes - scratch
    if context is None:
        modest = max(tokens_in(spare // 2), _LEAST_DEFAULT_CONTEXT)
        context = min(network.trained_context, LONGEST_DEFAULT_CONTEXT, modest)
    if context <= tokens_in(spare):
        return context
    cache = (pages_for(context) + 1) * sum(layer_pages)
    advice = "use a smaller model, a smaller quantization or another device"
    if tokens_in(spare) > 0:
        advice = f"a context of {tokens_in(spare):,} would fit"
    if cache <= spare:
        raise MemoryError(
            f"a context of {context:,} makes a layer's cache larger than the"
            f" {size_text(binding_limit(device))} that {device} takes at once; {advice}"
        )
    raise MemoryError(
        f"{name} needs {size_text(weight_bytes + cache + scratch)} ({size_text(weight_bytes)} of"
        f" weights, {size_text(cache)} for a context of {context:,}), but {device} has"
        f" {size_text(free)} free; {advice}"
    )
