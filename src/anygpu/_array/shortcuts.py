"""Eager calls that come again skip their checks and planning, and go straight to their launches.

A call is known by its function and by its arrays' dtypes and layouts. The second time that it
comes it is traced, and its launches are kept with the arrays' memory left open.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from anygpu._array import dtypes, hooks, terms
from anygpu._array.array import Array
from anygpu._array.dtypes import DType
from anygpu._array.elementwise import Elementwise
from anygpu._array.terms import Number
from anygpu._graph.operator import Trace, current_trace, tracing
from anygpu._runtime import profiler
from anygpu._runtime.backend import Launch, Span
from anygpu._runtime.device import Device
from anygpu._runtime.hazards import Hazards
from anygpu._runtime.launcher import Command
from anygpu._runtime.lowering import currently_off
from anygpu._runtime.storage import Storage

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_CALLS_KEPT = 4096
_MOST_SCRATCH_BYTES = 1 << 20  # a shortcut holds all its temporaries at once
_NUMBERS = frozenset({bool, int, float, complex})
_PLAIN = frozenset({bool, int, str, type(None), type})
_PACKERS: dict[DType, Callable[[Any], bytes]] = {
    dtype: struct.Struct(f"<{code}").pack
    for dtype, code in zip(
        (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64, dtypes.float32, dtypes.float64),
        "iIqQfd",
        strict=True,
    )
}
_new: Any = tuple.__new__  # a named tuple's own constructor takes three times as long


class _Step(NamedTuple):
    """A launch whose spans name their memory by its place among the call's storages."""

    launch: Launch
    work: float
    number_places: list[tuple[slice, slice]]  # in its scalars, and in the packed numbers


class _Shortcut:
    __slots__ = ("device", "packers", "reports_errors", "result", "sizes", "steps")

    def __init__(
        self,
        commands: list[Command],
        given: list[Storage],
        made: list[Storage],
        numbers: list[Number],
    ) -> None:
        self.device: Device = given[0].device
        self.sizes = [storage.size for storage in made]
        self.packers = [_packer(number.dtype) for number in numbers]
        self.reports_errors = any(command.program.reports_errors for command in commands)
        self.result: Any = None  # an argument's position, or a storage's, a dtype and a layout
        places = {s: Span(index, 0, s.size) for index, s in enumerate([*given, *made])}
        words = sum(len(hooks.number_bytes(number)) for number in numbers) // 4
        self.steps: list[_Step] = []
        for command in commands:
            number_places = [
                (slice(4 * at, 4 * at + 4), slice(4 * word, 4 * word + 4))
                for at, (kind, word) in enumerate(command.program.scalars)
                if kind == "word" and word < words
            ]
            launches = command.launches(places, Hazards())
            for launch in launches:
                spans = [
                    s if type(s.allocation) is int else Span(-1, 0, s.size) for s in launch.spans
                ]
                step = launch._replace(spans=tuple(spans))
                self.steps.append(_Step(step, command.work / len(launches), number_places))

    def run(self, values: Sequence[Any], storages: list[Storage], packed: bytes) -> Any:
        device = self.device
        for size in self.sizes:
            storages.append(Storage(device, size))
        with device as driver:
            bases = [storage._span or storage.place() for storage in storages]
            if self.reports_errors:
                bases.append(device.expect_errors())
            for (program, spans, scalars, groups, _), work, number_places in self.steps:
                if number_places:
                    filled = bytearray(scalars)
                    for place, source in number_places:
                        filled[place] = packed[source]
                    scalars = bytes(filled)
                placed = [
                    _new(Span, (bases[index][0], bases[index][1] + offset, size))
                    for index, offset, size in spans
                ]
                launch = _new(Launch, (program, tuple(placed), scalars, groups, True))
                device.dispatch_alone(driver, launch, work)
        result = self.result
        if type(result) is tuple:
            return Array(storages[result[0]], result[1], result[2])
        return None if result is None else values[result]


def _packer(dtype: DType) -> Callable[[Any], bytes]:
    return _PACKERS.get(dtype) or (lambda value: hooks.number_bytes(terms.number(value, dtype)))


def _traced(
    call: Callable[[], Any], values: Sequence[Any], given: list[Storage], number_count: int
) -> _Shortcut | None:
    """None if the call does more than launch kernels on its own arrays and on new ones."""
    trace = Trace()
    try:
        with tracing(trace):
            result = call()
            commands = [command for operator in trace.operators for command in operator.prepare()]
    except Exception:  # it reads values, say; a true fault comes again in the eager call
        return None
    numbers: list[Number] = []
    if number_count:
        # The numbers are the first parameters of an elementwise kernel, unless it transposes.
        only = trace.operators[0] if len(trace.operators) == len(commands) == 1 else None
        if not isinstance(only, Elementwise) or not only.starts_with_numbers(commands[0]):
            return None
        numbers = [node for node in terms.nodes(only.output.term) if isinstance(node, Number)]
    commands = [command for command in commands if 0 not in command.groups]
    used = [binding.storage for command in commands for binding in command.bindings]
    returned = [result._storage] if type(result) is Array else []
    made = [storage for storage in dict.fromkeys(used + returned) if storage not in given]
    if (
        len(numbers) != number_count
        or not (returned or result is None)
        or any(not s.placeholder or s.extent or s.device is not given[0].device for s in made)
        or sum(s.size for s in made if s not in returned)
        > max(_MOST_SCRATCH_BYTES, sum(s.size for s in given) // 8)
    ):
        return None
    shortcut = _Shortcut(commands, given, made, numbers)
    if returned:
        new = [*given, *made].index(result._storage), result.dtype, result._layout
        shortcut.result = next((i for i, value in enumerate(values) if value is result), new)
    return shortcut


_SEEN_ONCE = object()
_known: dict[Hashable, Any] = {}


def shortened(
    what: Hashable, values: Sequence[Any], function: Callable[..., T], *arguments: Any
) -> T:
    """`function(*arguments)`, whose launches `what` and `values` must wholly decide.

    `values` are arrays, None, and numbers that go in this order into one elementwise term.
    """
    if current_trace() is not None or profiler.active:
        return function(*arguments)
    parts: list[Any] = [what, currently_off.get()]
    storages: list[Storage] = []
    numbers = []
    for value in values:
        kind = type(value)
        if kind is Array:
            storage = value._storage
            if storage in storages:
                parts += (storages.index(storage), value.dtype, value._layout)
            else:
                storages.append(storage)
                parts += (storage.device, value.dtype, value._layout)
        elif kind in _NUMBERS:
            numbers.append(value)
            parts.append(kind)
        elif value is None:
            parts.append(None)
        else:
            return function(*arguments)
    key = tuple(parts)
    shortcut = _known.get(key, key)
    if type(shortcut) is not _Shortcut:
        if shortcut is key and storages:
            result = function(*arguments)  # first, so that a call that fails is not noted
            if len(_known) >= _CALLS_KEPT:
                _known.clear()
            _known[key] = _SEEN_ONCE
            return result
        if shortcut is _SEEN_ONCE:
            call = functools.partial(function, *arguments)
            shortcut = _known[key] = _traced(call, values, storages, len(numbers))
        if type(shortcut) is not _Shortcut:
            return function(*arguments)
    packed = b""
    if numbers:
        try:
            for pack, number in zip(shortcut.packers, numbers, strict=False):
                packed += pack(number)
        except (OverflowError, struct.error):
            return function(*arguments)
    return shortcut.run(values, storages, packed)  # type: ignore[no-any-return]


def _described(value: Any, arrays: list[Array]) -> Any:
    kind = type(value)
    if kind is Array:
        arrays.append(value)
        return Array
    if kind in _PLAIN or isinstance(value, np.dtype):
        return kind, value
    if kind is float:
        return repr(value)
    if kind is tuple:
        return tuple([_described(item, arrays) for item in value])
    raise LookupError


def with_shortcuts(function: F) -> F:
    """For a function of arrays and plain options that gives one array.

    It must keep no state, and do the same under `jit` as eagerly.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        arrays: list[Array] = []
        try:
            what = function, _described((*arguments, *keywords.values()), arrays), *keywords
        except LookupError:
            return function(*arguments, **keywords)
        return shortened(what, arrays, lambda: function(*arguments, **keywords))

    return cast(F, call)
