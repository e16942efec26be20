"""A traced function's commands, with memory for its temporaries, ready to replay."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from anygpu._compiler.direct import DirectLaunches
from anygpu._compiler.rewrite import rewrite
from anygpu._core.operator import Trace, tracing
from anygpu._runtime.backend import Span
from anygpu._runtime.devices import Device
from anygpu._runtime.hazards import Hazards
from anygpu._runtime.launcher import Command
from anygpu._runtime.recording import Recording
from anygpu._runtime.storage import Storage

_RECORDINGS_KEPT = 8
_MOST_LAUNCHED_DIRECTLY = 2


class Plan:
    """`kept` are the placeholders whose memory each call supplies."""

    def __init__(self, trace: Trace, kept: Collection[Storage]) -> None:
        commands: list[Command] = []
        # Still tracing, so that scratch arrays are placeholders and operators can share them.
        with tracing(lowering := Trace(trace.placeholders)):
            for operator in rewrite(trace.operators, kept):
                for storage in operator.writes():
                    storage.device._pool.check_size(storage.size)
                commands += operator.prepare()
                lowering.write_counts.update(operator.writes())
        self.commands = [command for command in commands if 0 not in command.groups]
        self.written = {c.bindings[i].storage for c in self.commands for i in c.program.writes}
        self.touched = self.written | {
            c.bindings[i].storage for c in self.commands for i in c.program.reads
        }
        self._by_device: defaultdict[Device, list[Command]] = defaultdict(list)
        for command in self.commands:
            self._by_device[command.device].append(command)
        self._scratch = {
            temporary: home
            for commands in self._by_device.values()
            for temporary, home in _share_memory(commands, kept).items()
        }
        self._recordings: dict[tuple[tuple[int, int], ...], list[Recording]] = {}

    def direct(self, supplied: Sequence[Storage]) -> tuple[DirectLaunches, list[Storage]] | None:
        """Launches too few for a replay to pay, and what they bind after `supplied`."""
        if len(self._by_device) != 1 or len(self.commands) > _MOST_LAUNCHED_DIRECTLY:
            return None
        device = self.commands[0].device
        bound = dict.fromkeys(b.storage for command in self.commands for b in command.bindings)
        others = [storage for storage in bound if storage not in supplied]
        if any(storage.device is not device for storage in supplied):
            return None
        homes = [self._scratch.get(storage, storage) for storage in others]
        return DirectLaunches(device, self.commands, [*supplied, *others]), homes

    def places(self, supplied: Mapping[Storage, Span]) -> dict[Storage, Span]:
        return {temporary: home.span for temporary, home in self._scratch.items()} | {**supplied}

    def recordings(self, supplied: Mapping[Storage, Span]) -> list[Recording]:
        """One for each device. The pool tends to repeat addresses, so they are mostly reused."""
        key = tuple((id(span.allocation), span.offset) for span in supplied.values())
        found = self._recordings.pop(key, None)
        if found is None:
            places = self.places(supplied)
            found = [device._record(part, places) for device, part in self._by_device.items()]
            if len(self._recordings) >= _RECORDINGS_KEPT:
                del self._recordings[next(iter(self._recordings))]
        self._recordings[key] = found
        return found


def _share_memory(commands: list[Command], kept: Collection[Storage]) -> dict[Storage, Storage]:
    """Give each temporary a home. Homes change hands only at barriers, so sharing adds none."""
    hazards, phase = Hazards(), 0
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for command in commands:
        phase += hazards.needs_barrier(command.accesses())
        for storage, *_ in command.bindings:
            if storage.placeholder and storage not in kept:
                first.setdefault(storage, phase)
                last[storage] = phase
    homes: dict[Storage, Storage] = {}
    busy_until: dict[Storage, int] = {}
    for temporary, start in first.items():
        fits = (
            home
            for home, end in busy_until.items()
            if end < start
            and temporary.size <= home.size <= 4 * temporary.size
            and temporary.extent == home.extent
        )
        home = min(fits, key=lambda home: home.size, default=None)
        home = home or Storage(temporary.device, temporary.size, extent=temporary.extent)
        homes[temporary] = home
        busy_until[home] = last[temporary]
    return homes
