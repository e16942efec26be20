"""An operator call: run at once, or noted while `jit` traces."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage


class Operator:
    """One call with its arrays. Its shapes have been checked and its results allocated."""

    def reads(self) -> Iterable[Storage]:
        raise NotImplementedError

    def writes(self) -> Iterable[Storage]:
        raise NotImplementedError

    def commands(self) -> Iterable[Command]:
        """The kernel calls that do the work, in order."""
        raise NotImplementedError

    def identity(self) -> Hashable | None:
        """Equal for calls that fill their one result with the same bytes; None if unknown."""
        return None


_trace: ContextVar[list[Operator] | None] = ContextVar("trace", default=None)


def is_tracing() -> bool:
    return _trace.get() is not None


@contextmanager
def tracing(operators: list[Operator] | None) -> Iterator[None]:
    """Collect operators instead of running them. With None, run them even inside a trace."""
    token = _trace.set(operators)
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
        trace.append(operator)
