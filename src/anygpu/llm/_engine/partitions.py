"""Runs the parts of a model that live on another device than the rest.

A step is traced as a whole. Its commands are then cut wherever the device changes, and all that
the next run of them needs from the other device crosses in one copy.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from anygpu import Array, Device
from anygpu._compiler.plan import Plan
from anygpu._core.array import allocate
from anygpu._core.operator import Trace, derive_once, tracing
from anygpu._runtime.backend import Span
from anygpu._runtime.launcher import Command
from anygpu._runtime.pool import ALIGNMENT
from anygpu._runtime.recording import Recording
from anygpu._runtime.storage import Storage
from anygpu.quant import PackedArray


class _Move(NamedTuple):
    original: Array
    leaving: Storage  # a contiguous copy of it
    arrived: Array


_moves: ContextVar[dict[Storage, _Move]] = ContextVar("moves")  # by where they arrive


def _moved_array(array: Array, device: Device) -> Array:
    moves = _moves.get(None)
    if array.device is device or moves is None:
        return array.to_device(device)
    earlier = moves.get(array._storage)
    if earlier and earlier.arrived is array and earlier.original.device is device:
        return earlier.original

    def move() -> Array:
        leaving = allocate(array.shape, array.dtype, array.device)
        leaving[...] = array
        arrived = allocate(array.shape, array.dtype, device)
        moves[arrived._storage] = _Move(array, leaving._storage, arrived)
        return arrived

    return derive_once(("moved", array._identity(), device), [array._storage], move)


def _moved(tree: Any, device: Device) -> Any:
    """With every array on `device`, in nested containers and dataclasses. None is written to."""
    if isinstance(tree, Array):
        return tree if tree.device is device else _moved_array(tree, device)
    if isinstance(tree, tuple | list):
        items = [_moved(item, device) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, Mapping):
        return {key: _moved(item, device) for key, item in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        changed = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(changed, field.name, _moved(getattr(tree, field.name), device))
        return changed
    return tree


def beside(weight: Array | PackedArray, function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, computed on the device of `weight` and given on that of `arrays[0]`."""
    result: Array = _moved(function(*_moved(arrays, weight.device)), arrays[0].device)
    return result


class Elsewhere:
    """A layer on another device, whose methods take and give arrays on the `home` device."""

    def __init__(self, layer: Any, device: Device, home: Device) -> None:
        self._layer, self._device, self._home = layer, device, home

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._layer, name)
        return functools.partial(self._call, found) if callable(found) else found

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(self._layer, *arguments, **keywords)

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = _moved((arguments, keywords), self._device)
        return _moved(method(*arguments, **keywords), self._home)


class _Partition(NamedTuple):
    """A copy from the other device, if `size` is not 0, and then commands on this one."""

    leaving: Storage
    arrived: Storage
    size: int
    recording: Recording


class _TransferBuffers:
    """Memory on both sides of the transfers. Those that are over leave theirs to later ones."""

    def __init__(self) -> None:
        self._busy_until: dict[Storage, int] = {}

    def take(self, device: Device, size: int, first: int, last: int) -> Storage:
        free = (buffer for buffer, end in self._busy_until.items() if end < first)
        buffer = next(
            (buffer for buffer in free if buffer.device is device and buffer.size == size), None
        )
        buffer = buffer or Storage(device, size)
        self._busy_until[buffer] = last
        return buffer


def _needed(moves: dict[Storage, _Move], trace: Trace) -> dict[Storage, _Move]:
    """Those whose arrays have an effect after they arrive."""
    arrivals = {move.leaving: arrived for arrived, move in moves.items()}
    read: set[Storage] = set()
    for operator in reversed(trace.operators):
        if any(not s.placeholder or arrivals.get(s, s) in read for s in operator.writes()):
            read.update(operator.reads())
    return {arrived: move for arrived, move in moves.items() if arrived in read}


def _partitions_touching(runs: Iterable[list[Command]]) -> dict[Storage, list[int]]:
    partitions: dict[Storage, list[int]] = {}
    for number, commands in enumerate(runs):
        for command in commands:
            for binding in command.bindings:
                partitions.setdefault(binding.storage, []).append(number)
    return partitions


class Recorded:
    """A function of no arguments or results, on one device or two, traced once and replayed."""

    def __init__(self, function: Callable[[], None]) -> None:
        moves: dict[Storage, _Move] = {}
        token = _moves.set(moves)
        try:
            with tracing(trace := Trace()):
                function()
        finally:
            _moves.reset(token)
        moves = _needed(moves, trace)
        self._plan = plan = Plan(trace, {*moves, *(move.leaving for move in moves.values())})
        runs = [list(run) for _, run in itertools.groupby(plan.commands, lambda c: c.device)]
        touching, buffers = _partitions_touching(runs), _TransferBuffers()
        supplied: dict[Storage, Span] = {}
        transfers = []
        for number, run in enumerate(runs):
            due = [move for at, move in moves.items() if touching.get(at, [-1])[0] == number]
            sizes = [move.leaving.size + -move.leaving.size % ALIGNMENT for move in due]
            first = min((touching[move.leaving][0] for move in due), default=number)
            last = max((touching[move.arrived._storage][-1] for move in due), default=number)
            leaving = buffers.take(runs[number - 1][0].device, sum(sizes), first, number)
            arrived = buffers.take(run[0].device, sum(sizes), number, last)
            for move, offset in zip(due, itertools.accumulate([0, *sizes]), strict=False):
                for storage, buffer in ((move.leaving, leaving), (move.arrived._storage, arrived)):
                    span = buffer.span
                    supplied[storage] = Span(span.allocation, span.offset + offset, storage.size)
            transfers.append((leaving, arrived, sum(sizes)))
        places = plan.places(supplied)
        self.partitions = [
            _Partition(*transfer, run[0].device._record(run, places))
            for transfer, run in zip(transfers, runs, strict=True)
        ]

    def __call__(self) -> None:
        for leaving, arrived, size, recording in self.partitions:
            if size:
                arrived.device._upload(arrived.span, leaving.device._download(leaving, 0, size)())
            recording.device._replay(recording)
