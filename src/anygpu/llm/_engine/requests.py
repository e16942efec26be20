"""Whole requests of one sequence each, from any number of threads."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu import Array
from anygpu.llm._engine.engine import Engine, Pending
from anygpu.llm._engine.pages import Sequence
from anygpu.llm._engine.step import Feed

_PATIENCE_SECONDS = 1.0


class _Turns:
    """A lock that a thread keeps between its steps, unless it stays away for long.

    Requests that alternated might push one another out of the cache at every token, yet a reply
    that nobody reads to its end must not block the others for ever.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thread: int | None = None
        self._left_at = 0.0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        while True:
            self._lock.acquire()
            away = time.monotonic() - self._left_at
            if self._thread in (None, thread) or away > _PATIENCE_SECONDS:
                self._thread = thread
                return
            self._lock.release()
            time.sleep(0.005)

    def __exit__(self, *error: object) -> None:
        self._left_at = time.monotonic()
        self._lock.release()

    def give_up(self) -> None:
        """Takes no lock, since the garbage collector may call it at any moment."""
        if self._thread == threading.get_ident():
            self._thread = None


class Requests:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._turns = _Turns()

    def logits(self, ids: list[int]) -> Array:
        engine = self.engine
        result = ag.empty((len(ids), engine.network.vocabulary), device=engine.device)
        with self._turns:
            sequence = engine.pages.open([])
            try:
                while (start := len(sequence.tokens)) < len(ids):
                    stop = start + engine.chunk_length(len(ids) - start, all_logits=True)
                    result[start:stop] = engine.logits([Feed(sequence, ids[start:stop])])
            finally:
                engine.pages.truncate(sequence, 0)
                sequence.in_use = False
                self._turns.give_up()
        return result

    def tokens(
        self, prompt: list[int], count: int, settings: NDArray[np.int32]
    ) -> Generator[int, None, None]:
        """`count` tokens that continue the prompt, whatever they are."""
        engine, known = self.engine, list(prompt)
        with self._turns:
            sequence = engine.pages.open(known)
        queued: Pending | None = None
        try:
            for remaining in reversed(range(count)):
                with self._turns:
                    pending = queued or self._catch_up(sequence, known, settings)
                    queued = engine.follow(pending) if remaining else None
                    (token,) = pending.tokens()
                known.append(token)
                yield token
        finally:
            sequence.in_use = False
            self._turns.give_up()

    def _catch_up(
        self, sequence: Sequence, known: list[int], settings: NDArray[np.int32]
    ) -> Pending:
        """Feed whatever the cache lacks: a prompt, one new token, or what others pushed out."""
        earlier: Pending | None = None
        while True:
            start = len(sequence.tokens)
            left = len(known) - start
            stop = start + (1 if left == 1 else self.engine.chunk_length(left))
            pending = self.engine.sample([Feed(sequence, known[start:stop], settings)])
            if earlier:
                earlier.tokens()  # so that Ctrl-C leaves little of a long prompt in the queue
            if stop == len(known):
                return pending
            earlier = pending
