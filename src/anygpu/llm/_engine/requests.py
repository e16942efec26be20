"""Requests from any number of threads.

There is no thread of the engine's own. A reader that lacks a token runs the next step, for all the
requests there are, unless another is doing so already.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from anygpu import Array, Device, DeviceError
from anygpu.llm._engine.choosing import Choice
from anygpu.llm._engine.engine import Engine
from anygpu.llm._engine.scheduler import Request, Scheduler
from anygpu.llm._engine.step import Feed

_LONGEST_WAIT = 0.25  # seconds, in case an interruption swallowed the call to wake


def _hold(device: Device) -> None:
    """Keep other threads out of the driver while the process ends."""
    with suppress(DeviceError):
        device._locked.__enter__()


class Requests:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.scheduler = Scheduler(engine)
        self._changed = threading.Condition(threading.Lock())
        self._driver: int | None = None  # the thread that is using the engine
        self._waiting_alone: set[int] = set()  # threads that want it to themselves, and go first

    def submit(self, request: Request) -> None:
        self.scheduler.arrivals.append(request)

    def next_choice(self, request: Request) -> Choice | None:
        """None once the request is over."""
        thread = self._entering_thread()
        while not (request.unread or request.done):
            try:
                with self._changed:
                    if self._driver is None and not self._waiting_alone:
                        self._driver = thread
                    elif not (request.unread or request.done):
                        self._changed.wait(_LONGEST_WAIT)
                if self._driver == thread and not request.unread:
                    self.scheduler.advance()
            finally:
                self._leave(thread)
        if request.unread:
            return request.unread.popleft()
        if request.error is not None:
            raise request.error
        return None

    def cancel(self, request: Request) -> None:
        """Never waits. If a step is running, the request's memory is freed when that ends."""
        request.done, thread = True, threading.get_ident()
        if self._driver == thread:
            return
        try:
            with self._changed:
                if self._driver is None:
                    self._driver = thread
                self._changed.notify_all()
            if self._driver == thread:
                self.scheduler.tidy()
        finally:
            self._leave(thread)

    @contextmanager
    def alone(self) -> Iterator[Engine]:
        """The engine, while replies wait."""
        thread = self._entering_thread()
        try:
            with self._changed:
                self._waiting_alone.add(thread)
                while self._driver is not None:
                    self._changed.wait(_LONGEST_WAIT)
                self._driver = thread
            self.scheduler.tidy()
            yield self.engine
        finally:
            self._waiting_alone.discard(thread)
            self._leave(thread)

    def warm_up(self, sequences: int, stop: threading.Event | None = None) -> None:
        """Prepare the steps for up to so many replies at once."""
        for bucket in self.engine.buckets(sequences):
            if stop is None or not stop.is_set():
                with self.alone() as engine:
                    engine.step(bucket)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Meanwhile, prepare the steps of a lone reply. Leaving waits for nothing."""
        stop = threading.Event()

        def prepare() -> None:
            with suppress(Exception):  # the reply that needs the step will meet it again
                self.warm_up(1, stop)

        atexit.unregister(_hold)
        atexit.register(_hold, self.engine.device)
        threading.Thread(target=prepare, name="anygpu-warm-up", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _entering_thread(self) -> int:
        thread = threading.get_ident()
        if self._driver == thread:
            raise RuntimeError("a constraint cannot use the model that it constrains")
        return thread

    def _leave(self, thread: int) -> None:
        if self._driver == thread:
            self._driver = None
            with self._changed:
                self._changed.notify_all()

    def tokens(
        self, prompt: list[int], count: int, settings: NDArray[np.int32]
    ) -> Generator[int, None, None]:
        """`count` tokens that continue the prompt, whatever they are."""
        self.submit(request := Request(prompt, count, settings))
        try:
            while (choice := self.next_choice(request)) is not None:
                yield choice.token
        finally:
            request.done = True  # no more than this, since the garbage collector may be the caller

    @contextmanager
    def logits(self, ids: list[int], sizes: Iterable[int] = ()) -> Iterator[Iterator[Array]]:
        """From an empty context, a step's worth at a time. `sizes` are those of the first ones."""
        with self.alone() as engine:
            sequence, given = engine.pages.open([]), iter(sizes)

            def steps() -> Iterator[Array]:
                while (start := len(sequence.tokens)) < len(ids):
                    usual = engine.chunk_length(len(ids) - start, all_logits=True)
                    tokens = ids[start : start + next(given, usual)]
                    for request in reversed(self.scheduler.live):
                        if not engine.pages.reserve(sequence, start + len(tokens)):
                            self.scheduler.evict(request)
                    yield engine.logits([Feed(sequence, tokens)])

            try:
                yield steps()
            finally:
                engine.pages.close(sequence, keep=False)
