"""What a device keeps of the launches that it will replay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from anygpu._runtime.backend import Launch, Span
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage


class Recording:
    """Launches that the driver has prepared, in parts that each fit one submission."""

    __slots__ = ("__del__", "__dict__", "__weakref__")  # a finalizer in C, as `Storage` has

    def __init__(
        self,
        commands: Sequence[Command],
        places: Mapping[Storage, Span],
        parts: list[Any],
        launches: list[Launch],
    ) -> None:
        self.device = device = commands[0].device
        self.commands = commands
        self.places = places
        self.parts = parts
        # Held so that no new allocation takes the id of one that this recording names.
        self._allocations = {id(s.allocation): s.allocation for x in launches for s in x.spans}
        self.launch_count = len(launches)
        self.barrier_count = sum(launch.barrier for launch in launches)
        self.reports_errors = any(command.program.reports_errors for command in commands)
        self.__del__ = partial(device._discarded.extend, parts)
