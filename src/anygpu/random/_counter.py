"""A generator's place in its stream. It lives on the device, so that replays move it too."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.operator import Operator, apply, derive_once
from anygpu._ops.map.creation import asarray
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Command, Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import Buffer, global_id, u32


def advanced(counter: Buffer[u32], draws: u32) -> list[u32]:
    """The two words of a 64-bit counter, plus `draws`."""
    low, high = counter.load(0, 2)
    return [low + draws, high + u32(low + draws < low)]


@Kernel
def _advance(counter: Buffer[u32], before: Buffer[u32], draws: u32) -> None:
    if global_id() == 0:
        before.store(0, counter.load(0, 2))
        counter.store(0, advanced(counter, draws))


@dataclass(eq=False)
class Advance(Operator):
    """Draws read the copy in `before`, which never changes, so `jit` is free to move them."""

    counter: Array
    before: Array
    draws: int = 0

    def reads(self) -> Iterable[Storage]:
        return [self.counter._storage]

    def writes(self) -> Iterable[Storage]:
        return [self.counter._storage, self.before._storage]

    def commands(self) -> Iterable[Command]:
        return [_advance(self.counter, self.before, self.draws, threads=1)]


class Ticket(NamedTuple):
    """Names the stream of one draw: number `offset` after the count in `before`."""

    key: tuple[int, ...]
    before: Array
    offset: int


class Counter:
    def __init__(self, state: Iterable[int], device: Device) -> None:
        words = [int(word) for word in state]
        self.key, self.device = tuple(words[:2]), device
        self.count = asarray(np.array(words[2:], np.uint32), device=device)

    def state(self) -> list[int]:
        return [*self.key, *self.count.tolist()]

    def ticket(self) -> Ticket:
        # All the draws of a trace share one launch, whose count is final once it is planned.
        advance = derive_once(
            self, (), lambda: Advance(self.count, allocate((2,), dtypes.uint32, self.device))
        )
        advance.draws += 1
        if advance.draws == 1:
            apply(advance)
        return Ticket(self.key, advance.before, advance.draws - 1)
