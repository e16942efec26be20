"""A few commands, prepared so that they can be launched on any memory with little host work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygpu._runtime.backend import Launch, Span
from anygpu._runtime.devices import Device
from anygpu._runtime.hazards import Hazards
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage

_ERROR_WORD = -1
_new: Any = tuple.__new__  # a named tuple's own constructor takes three times as long


class _Step(NamedTuple):
    """A launch whose spans name their memory by its place among the storages."""

    launch: Launch
    work: float
    open_words: list[tuple[slice, slice]]  # in its scalars, and in the words of a run


class DirectLaunches:
    """`storages` are all that the commands bind. Each run supplies their first `words` anew."""

    __slots__ = ("_device", "_reports_errors", "_steps")

    def __init__(
        self,
        device: Device,
        commands: Sequence[Command],
        storages: Sequence[Storage],
        words: int = 0,
    ) -> None:
        self._device = device
        self._reports_errors = any(command.program.reports_errors for command in commands)
        self._steps: list[_Step] = []
        places = {storage: Span(index, 0, storage.size) for index, storage in enumerate(storages)}
        for command in commands:
            open_words = [
                (slice(4 * at, 4 * at + 4), slice(4 * word, 4 * word + 4))
                for at, (kind, word) in enumerate(command.program.scalars)
                if kind == "word" and word < words
            ]
            launches = command.launches(places, Hazards())
            for launch in launches:
                spans = tuple(
                    Span(_ERROR_WORD, 0, span.size) if index is None else span
                    for span, (index, _) in zip(launch.spans, command.program.buffers, strict=True)
                )
                work = command.work / len(launches)
                self._steps.append(_Step(launch._replace(spans=spans), work, open_words))

    def run(self, storages: list[Storage], words: bytes = b"", starts: Sequence[int] = ()) -> None:
        """The first storages are bound from `starts` on, multiples of the binding alignment."""
        device = self._device
        with device._locked as driver:
            bases: list[Any] = [storage._span or storage.place() for storage in storages]
            if starts:
                for index, start in enumerate(starts):
                    bases[index] = bases[index][0], bases[index][1] + start
            if self._reports_errors:
                bases.append(device._expect_errors())
            for (program, spans, scalars, groups, _), work, open_words in self._steps:
                if open_words:
                    filled = bytearray(scalars)
                    for place, source in open_words:
                        filled[place] = words[source]
                    scalars = bytes(filled)
                placed = [
                    _new(Span, (bases[index][0], bases[index][1] + offset, size))
                    for index, offset, size in spans
                ]
                launch = _new(Launch, (program, tuple(placed), scalars, groups, True))
                device._dispatch_alone(driver, launch, work)
