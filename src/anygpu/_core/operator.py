"""An operator call: run at once, or noted while `jit` traces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

from anygpu._interrupts import setting
from anygpu._runtime import profiler
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.masking import turned_off
from anygpu._runtime.storage import NO_VALUES, Storage

T = TypeVar("T")

_SURELY_FITS = 1 << 28


class Operator:
    """One call with its arrays. Its shapes have been checked and its results allocated."""

    options: tuple[str, ...] = ()  # the features that were turned off when it was called
    is_random = False

    def reads(self) -> Iterable[Storage]:
        raise NotImplementedError

    def writes(self) -> Iterable[Storage]:
        raise NotImplementedError

    def commands(self) -> Iterable[Command]:
        """The kernel calls that do the work, in order."""
        raise NotImplementedError

    def expanded(self) -> Iterable[Operator]:
        """The simpler operators that it stands for, which are what the compiler works on."""
        return [self]

    def prepare(self) -> list[Command]:
        """Its commands, for the device as it seemed when the operator was called."""
        with turned_off(*self.options):
            commands = list(self.commands())
        for command in commands:
            self.label(command)
        return commands

    def label(self, command: Command) -> None:
        """Say, for profiles, whose work a command is."""
        command.operator, command.arguments = type(self).__name__, tuple(vars(self).values())


class Trace:
    def __init__(self, inputs: Iterable[Storage] = ()) -> None:
        self.placeholders = set(inputs)
        self.operators: list[Operator] = []
        self.write_counts: Counter[Storage] = Counter()
        self.derived: dict[Hashable, Any] = {}


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
current_trace = _trace.get


def is_tracing() -> bool:
    return _trace.get() is not None


def tracing(trace: Trace | None) -> AbstractContextManager[Any]:
    """Collect operators instead of running them. With None, run them even inside a trace."""
    return setting(_trace, trace)


# While gradients are taken, the tapes that note each operator; the innermost comes last.
_tapes: ContextVar[tuple[Any, ...]] = ContextVar("tapes", default=())
current_tapes = _tapes.get


def recording(tapes: tuple[Any, ...]) -> AbstractContextManager[Any]:
    return setting(_tapes, tapes)


def new_storage(device: Device, size: int, extent: tuple[int, int] | None = None) -> Storage:
    trace = _trace.get()
    storage = Storage(device, size, trace is not None, extent)
    if trace is not None:
        trace.placeholders.add(storage)  # it may be fused away, so any size will do
    elif size > _SURELY_FITS:
        device._pool.check_size(size)  # before any work is planned for it
    return storage


def apply(operator: Operator) -> None:
    trace = _trace.get()
    if tapes := _tapes.get():
        tapes[-1].apply(operator)
    elif trace is None:
        for command in (
            operator.prepare() if operator.options or profiler.active else operator.commands()
        ):
            command.device._run(command)
    else:
        for storage in (*operator.reads(), *operator.writes()):
            if storage.placeholder and storage not in trace.placeholders:
                raise RuntimeError(NO_VALUES)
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
    shared: T = trace.derived[key]
    return shared
