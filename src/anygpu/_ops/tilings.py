"""Picks one of an operator's tilings: the search's winner, or the first that the device takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from anygpu._core.operator import current_trace
from anygpu._errors import DeviceError, DeviceLostError, KernelError
from anygpu._runtime.backend import statistics_of
from anygpu._runtime.launcher import Command, Program


class Tiling(Protocol):
    @property
    def pressure(self) -> float:
        """Ranks an operator's tilings by the registers that they need."""


T = TypeVar("T")
P = TypeVar("P", bound=Tiling)

_spills: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


def _spills_of(command: Command) -> int:
    program, device = command.program, command.device
    if not device.capabilities.profile.checks_spills or device.capabilities.simd_registers:
        return 0
    if program not in _spills:
        with device._locked as driver:
            _spills[program] = statistics_of(driver, program.handle).spills or 0
    return _spills[program]


def first_that_fits(
    tilings: Iterable[T], prepare: Callable[[T], Iterable[Command]], slower: Iterable[T] = ()
) -> list[Command]:
    """The commands of the first tiling that traces, compiles, and spills no registers.

    If all spill, it is the one that spills least. Only if all fail are the `slower` ones tried.
    """
    trace = current_trace()
    shared = {} if trace is None else trace.derived
    before, failure = dict(shared), None
    best: tuple[float, list[Command], dict[Any, Any]] = math.inf, [], before
    for tiling in tilings:
        try:
            commands = list(prepare(tiling))
            spills = sum(map(_spills_of, commands))
        except DeviceLostError:
            raise
        except (KernelError, DeviceError) as error:
            failure = failure or error
        else:
            if not spills:
                return commands
            best = min(best, (spills, commands, dict(shared)), key=lambda attempt: attempt[0])
        # What an attempt offered to share with later operators would never be computed.
        shared.clear()
        shared.update(before)
    if best[0] == math.inf:
        if slower := list(slower):
            return first_that_fits(slower, prepare)
        assert failure is not None
        raise failure
    shared.update(best[2])
    return best[1]


def retreat(chosen: P, tilings: Sequence[P]) -> list[P]:
    """`chosen`, and then one tiling of each lower pressure, from the highest down."""
    lighter = {t.pressure: t for t in reversed(tilings) if t.pressure < chosen.pressure}
    return [chosen, *(lighter[pressure] for pressure in sorted(lighter, reverse=True))]
