"""An operator call: run at once, or noted while `jit` traces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage

T = TypeVar("T")


class Operator:
    """One call with its arrays. Its shapes have been checked and its results allocated."""

    def reads(self) -> Iterable[Storage]:
        raise NotImplementedError

    def writes(self) -> Iterable[Storage]:
        raise NotImplementedError

    def commands(self) -> Iterable[Command]:
        """The kernel calls that do the work, in order."""
        raise NotImplementedError


class Trace:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.write_counts: Counter[Storage] = Counter()
        self.derived: dict[Hashable, Any] = {}


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def is_tracing() -> bool:
    return _trace.get() is not None


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    """Collect operators instead of running them. With None, run them even inside a trace."""
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


def new_storage(device: Device, size: int) -> Storage:
    return Storage(device, size, placeholder=_trace.get() is not None)


def apply(operator: Operator) -> None:
    trace = _trace.get()
    if trace is None:
        for command in operator.commands():
            command.device.run(command)
    else:
        trace.operators.append(operator)
        trace.write_counts.update(operator.writes())


def derive_once(key: Hashable, sources: Iterable[Storage], make: Callable[[], T]) -> T:
    """Share a private, read-only result within a trace, while its `sources` are unchanged."""
    trace = _trace.get()
    if trace is None:
        return make()
    key = (key, *((source, trace.write_counts[source]) for source in sources))
    if key not in trace.derived:
        trace.derived[key] = make()
    return trace.derived[key]  # type: ignore[no-any-return]
