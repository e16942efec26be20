"""The stages of a plan: runs of launches on one device, transfers, and loops around stages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from anygpu._compiler.control import Loop, Transfer
from anygpu._compiler.rewrite import rewrite
from anygpu._core.operator import Operator, Trace, tracing
from anygpu._runtime.backend import Span
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.pool import ALIGNMENT
from anygpu._runtime.storage import Storage

Places: TypeAlias = Mapping[Storage, Span]
Action: TypeAlias = Callable[[], None]

_LAUNCHES_PER_SUBMISSION = 256  # a counted loop is recorded this far, so that submissions are few


@dataclass
class Launches:
    commands: list[Command]

    def bound(self, places: Places) -> Action:
        device = self.commands[0].device
        return partial(device._replay, device._record(self.commands, places))


class Transfers:
    """From one device. The sources lie side by side in `bundle`, so the host waits only once."""

    def __init__(self, transfers: list[Transfer]) -> None:
        self.transfers = transfers
        sizes = [each.source.size + -each.source.size % ALIGNMENT for each in transfers]
        *self.offsets, size = itertools.accumulate(sizes, initial=0)
        self.bundle = Storage(transfers[0].source.device, size, True)

    def bound(self, places: Places) -> Action:
        device, size = self.bundle.device, self.offsets[-1] + self.transfers[-1].source.size
        bundle = Storage.borrowed(device, places[self.bundle])
        parts = [
            (each.target.device, places[each.target], slice(offset, offset + each.target.size))
            for each, offset in zip(self.transfers, self.offsets, strict=True)
        ]

        def move() -> None:
            data = device._download(bundle, 0, size)()
            for target, span, part in parts:
                target._upload(span, data[part])

        return move


@dataclass
class Iterations:
    loop: Loop
    body: list[Stage]

    def bound(self, places: Places) -> Action:
        loop = self.loop
        swap = {a: b for pair in loop.pairs for a, b in (pair, pair[::-1])}
        if loop.condition is None and len(self.body) == 1 and isinstance(self.body[0], Launches):
            return _counted(self.body[0].commands, swap, loop.count, places)
        swapped = {**places, **{a: places[b] for a, b in swap.items()}}
        halves = [[stage.bound(where) for stage in self.body] for where in (places, swapped)]
        condition = loop.condition
        flag = condition and Storage.borrowed(condition.device, places[condition])

        def iterate() -> None:
            done = 0
            while flag.device._download(flag, 0, 1)()[0] if flag else done < loop.count:
                for action in halves[done % 2]:
                    action()
                done += 1
            for first, second in loop.pairs if flag and done % 2 else ():
                first.device._copy(places[first], places[second], first.size)

        return iterate


def _counted(
    body: list[Command], swap: Mapping[Storage, Storage], count: int, places: Places
) -> Action:
    other = [
        replace(
            c, bindings=[b._replace(storage=swap.get(b.storage, b.storage)) for b in c.bindings]
        )
        for c in body
    ]
    pairs = max(1, _LAUNCHES_PER_SUBMISSION // (2 * len(body)))
    repeats, rest = divmod(count, 2 * pairs)
    tail = (body + other) * (rest // 2) + body * (rest % 2)
    runs = [
        (Launches(commands).bound(places), times)
        for commands, times in (((body + other) * pairs, repeats), (tail, 1))
        if commands and times
    ]

    def iterate() -> None:
        for action, times in runs:
            for _ in range(times):
                action()

    return iterate


Stage: TypeAlias = Launches | Transfers | Iterations


class _Schedule:
    """Each device's launches gather until another device needs a result of theirs."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._open: dict[Device, list[Command]] = {}
        self._waiting: dict[Device, list[Transfer]] = {}  # by their source

    def transfer(self, transfer: Transfer) -> None:
        self._waiting.setdefault(transfer.source.device, []).append(transfer)

    def launch(self, command: Command) -> None:
        if self._waiting:
            bound = {binding.storage for binding in command.bindings}
            for device, transfers in list(self._waiting.items()):
                if any(each.target in bound for each in transfers):
                    self._close(device)
        self._open.setdefault(command.device, []).append(command)

    def _close(self, device: Device) -> None:
        if device in self._open:
            self.stages.append(Launches(self._open.pop(device)))
        group: list[Transfer] = []
        for transfer in self._waiting.pop(device, ()):
            size = sum(each.source.size + ALIGNMENT for each in (*group, transfer))
            if group and size > device._pool.largest:
                self.stages.append(Transfers(group))
                group = []
            group.append(transfer)
        if group:
            self.stages.append(Transfers(group))

    def close(self) -> None:
        for device in dict.fromkeys([*self._open, *self._waiting]):
            self._close(device)


def lowered(
    operators: list[Operator], kept: Collection[Storage], placeholders: Iterable[Storage]
) -> list[Stage]:
    """Fuse and compile. Of the placeholders, only those that are `kept` are seen from outside."""
    schedule = _Schedule()
    # Still tracing, so that scratch arrays are placeholders and operators can share them.
    with tracing(lowering := Trace(placeholders)):
        for operator in rewrite(operators, kept):
            for storage in operator.writes():
                storage.device._pool.check_size(storage.size)
            if isinstance(operator, Transfer):
                schedule.transfer(operator)
            elif isinstance(operator, Loop):
                schedule.close()
                outer = {*operator.read, *operator.written}
                inner = (s for each in operator.body for s in (*each.reads(), *each.writes()))
                body = lowered(operator.body, outer, [s for s in inner if s.placeholder])
                schedule.stages.append(Iterations(operator, body))
            else:
                for command in operator.prepare():
                    if 0 not in command.groups:
                        schedule.launch(command)
            lowering.write_counts.update(operator.writes())
    schedule.close()
    return schedule.stages


def flattened(stages: Iterable[Stage]) -> Iterator[Stage]:
    """With the stages of each loop's body after the loop."""
    for stage in stages:
        yield stage
        if isinstance(stage, Iterations):
            yield from flattened(stage.body)
