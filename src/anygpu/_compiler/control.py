"""Operators that the host carries out between launches: transfers between devices, and loops."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from anygpu._core.array import Array, allocate
from anygpu._core.operator import Operator, apply
from anygpu._runtime.devices import Device
from anygpu._runtime.storage import Storage


@dataclass(eq=False)
class Transfer(Operator):
    """All of one storage goes to another device. Nothing else reads `source`."""

    source: Storage
    target: Storage

    def reads(self) -> Iterable[Storage]:
        return [self.source]

    def writes(self) -> Iterable[Storage]:
        return [self.target]


def transferred(x: Array, device: Device) -> Array:
    """Within a trace, a copy of `x` on another device."""
    source, result = x.copy(), allocate(x.shape, x.dtype, device)
    if x.size:
        apply(Transfer(source._storage, result._storage))
    return result


@dataclass(eq=False)
class Loop(Operator):
    """Runs `body` `count` times, or while the bool in `condition` is true.

    The body reads the first storage of each of the `pairs` and writes the second, and they change
    places after every iteration. The last values of a `while` loop end up in the first.
    """

    body: list[Operator]
    read: list[Storage]  # of the storages that exist outside the body
    written: list[Storage]
    pairs: list[tuple[Storage, Storage]]
    count: int = 0
    condition: Storage | None = None

    def reads(self) -> Iterable[Storage]:
        return self.read

    def writes(self) -> Iterable[Storage]:
        return self.written
