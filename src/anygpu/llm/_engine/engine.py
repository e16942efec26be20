"""Steps of any mix of sequences, fitted into a few sizes so that few are ever traced."""

from __future__ import annotations

import bisect
from typing import Any, cast

import numpy as np

from anygpu import Array, Device
from anygpu._runtime.launcher import binding_limit
from anygpu.llm._engine.network import Network, PagedState, RecurrentState
from anygpu.llm._engine.pages import Pages, pages_for
from anygpu.llm._engine.step import Bucket, Feed, Step
from anygpu.nn._sampling import NO_TOKEN

SIZES = (1, 4, 8, 16, 32, 64, 128, 256, 512)
# A further step reads every weight again, which takes as long as about so many more tokens do.
_MOST_PADDING_ON_CPUS, _MOST_PADDING_ON_GPUS = 31, 127


def _size_for(count: int) -> int:
    return SIZES[bisect.bisect_left(SIZES, count)]


class Pending:
    """A step's sampled tokens, one for each feed, on their way to the host."""

    __slots__ = ("_read", "_tokens", "feeds", "step")

    def __init__(self, step: Step, feeds: list[Feed]) -> None:
        self.step = step
        self.feeds = feeds
        self._read = step.sampled._read_later()
        self._tokens: list[int] | None = None

    def tokens(self) -> list[int]:
        if self._tokens is None:
            self._tokens = self._read().tolist()[: len(self.feeds)]
        if NO_TOKEN in self._tokens:
            raise FloatingPointError(
                "the model's logits are NaN or infinite: its file is damaged, or it needs "
                'precision "exact"'
            )
        return self._tokens


class Engine:
    """Owns a model's cache, which holds `context` tokens in all. One thread calls it at a time."""

    def __init__(
        self, network: Network, device: Device, context: int, cache_dtype: np.dtype[Any]
    ) -> None:
        self.network = network
        self.device = device
        recurrent = any(isinstance(state, RecurrentState) for state in network.states)
        self.pages = Pages(pages_for(context), reuses=not recurrent)
        self.states: list[Any] = []
        for state in network.states:
            if isinstance(state, PagedState):
                self.states.append(state.allocate(self.pages.count + 1, cache_dtype, device))
            elif isinstance(state, RecurrentState):
                self.states.append(state.allocate(3, device))
            else:
                self.states.append(state and self.states[state.layer])
        self.steps: dict[Bucket, Step] = {}
        self._queues_work = not device.capabilities.simd_registers
        self._latest: Pending | None = None

    def chunk_length(self, remaining: int, all_logits: bool = False) -> int:
        """How many of a prompt's remaining tokens its next step should take."""
        widest = max(self.network.widest_row, self.network.vocabulary * all_logits)
        sizes = [size for size in SIZES if 4 * widest * size <= binding_limit(self.device)] or [1]
        if remaining >= sizes[-1]:
            return sizes[-1]
        place = bisect.bisect_left(sizes, remaining)
        allowed = _MOST_PADDING_ON_GPUS if self._queues_work else _MOST_PADDING_ON_CPUS
        return remaining if sizes[place] - remaining <= allowed else sizes[place - 1]

    def logits(self, feeds: list[Feed]) -> Array:
        """Run a step, for the logits of all its tokens in order."""
        count = sum(len(feed.tokens) for feed in feeds)
        step = self._step(Bucket(_size_for(count), _size_for(len(feeds)), samples=False))
        logits = cast(Array, self._run(step, feeds))
        for sequence, tokens, _ in feeds:
            sequence.extend(tokens)
        return logits[:count]

    def sample(self, feeds: list[Feed]) -> Pending:
        """Queue a step that samples the next token of each sequence."""
        count = sum(len(feed.tokens) for feed in feeds)
        step = self._step(
            Bucket(_size_for(count), _size_for(len(feeds)), True, count == len(feeds))
        )
        self._run(step, feeds)
        for sequence, tokens, _ in feeds:
            sequence.extend(tokens)
        self._latest = Pending(step, feeds)
        return self._latest

    def follow(self, pending: Pending) -> Pending | None:
        """Queue the step that feeds `pending`'s tokens back, and only then wait for them.

        So the device never waits for the host. None where that is impossible, or gains nothing.
        """
        step = pending.step
        if not (self._queues_work and pending is self._latest and step.bucket.one_token_each):
            return None
        self._run(step, pending.feeds, keep_ids=True)
        following = Pending(step, pending.feeds)
        for feed, token in zip(pending.feeds, pending.tokens(), strict=True):
            feed.sequence.extend([token])
        self._latest = following
        return following

    def _step(self, bucket: Bucket) -> Step:
        if bucket not in self.steps:
            pages = self.pages.count
            self.steps[bucket] = Step(self.network, self.states, bucket, pages, self.device)
        return self.steps[bucket]

    def _run(self, step: Step, feeds: list[Feed], keep_ids: bool = False) -> Array | None:
        self._latest = None
        sequences = [feed.sequence for feed in feeds]
        for sequence, tokens, _ in feeds:
            self.pages.reserve(sequence, len(sequence.tokens) + len(tokens), sequences)
        step.upload(feeds, keep_ids)
        return step.run()
