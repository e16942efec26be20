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

from anygpu._compiler import fused_io, terms
from anygpu._compiler.direct import DirectLaunches
from anygpu._compiler.terms import Number
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.default_float import default_float
from anygpu._core.dtypes import DType
from anygpu._core.operator import Trace, current_tapes, current_trace, tracing
from anygpu._ops.map.elementwise import Elementwise
from anygpu._runtime import profiler
from anygpu._runtime.masking import currently_off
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


class _CachedLaunches(NamedTuple):
    launches: DirectLaunches
    sizes: list[int]  # of the storages that a call makes
    packers: list[Callable[[Any], bytes]]  # for its numbers
    result: Any  # None; an argument's position; or a storage's, with a dtype and a layout
    written: list[int]  # positions of storages
    reports_errors: bool


def _packer(dtype: DType) -> Callable[[Any], bytes]:
    return _PACKERS.get(dtype) or (lambda value: fused_io.number_bytes(terms.number(value, dtype)))


def _traced(
    call: Callable[[], Any], values: Sequence[Any], given: list[Storage], number_count: int
) -> _CachedLaunches | None:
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
        > max(_MOST_SCRATCH_BYTES, 2 * sum(s.size for s in given))
    ):
        return None
    storages, outcome = [*given, *made], None
    if returned:
        new = storages.index(result._storage), result.dtype, result._layout
        outcome = next((i for i, value in enumerate(values) if value is result), new)
    words = sum(len(fused_io.number_bytes(number)) for number in numbers) // 4
    launches = DirectLaunches(given[0].device, commands, storages, words)
    written = {storages.index(c.bindings[i].storage) for c in commands for i in c.program.writes}
    return _CachedLaunches(
        launches,
        [s.size for s in made],
        [_packer(n.dtype) for n in numbers],
        outcome,
        list(written),
        any(command.program.reports_errors for command in commands),
    )


_SEEN_ONCE = object()
_known: dict[Hashable, Any] = {}


def cached_call(
    what: Hashable, values: Sequence[Any], function: Callable[..., T], *arguments: Any
) -> T:
    """`function(*arguments)`, whose launches `what` and `values` must wholly decide.

    `values` are arrays, None, and numbers that go in this order into one elementwise term.
    """
    if current_trace() is not None or current_tapes() or profiler.active:
        return function(*arguments)
    parts: list[Any] = [what, currently_off.get(), default_float()]
    storages: list[Storage] = []
    numbers = []
    in_doubt = False
    for value in values:
        kind = type(value)
        if kind is Array:
            storage = value._storage
            if storage in storages:
                parts += (storages.index(storage), value.dtype, value._layout)
            else:
                storages.append(storage)
                if storage.doubts:
                    in_doubt = True
                parts += (storage.device, value.dtype, value._layout)
        elif kind in _NUMBERS:
            numbers.append(value)
            parts.append(kind)
        elif value is None:
            parts.append(None)
        elif isinstance(value, np.generic) and type(number := value.item()) in _NUMBERS:
            numbers.append(number)
            parts.append(kind)
        else:
            return function(*arguments)
    key = tuple(parts)
    cached = _known.get(key, key)
    if type(cached) is not _CachedLaunches:
        if cached is key and storages:
            result = function(*arguments)  # first, so that a call that fails is not noted
            if len(_known) >= _CALLS_KEPT:
                _known.clear()
            _known[key] = _SEEN_ONCE
            return result
        if cached is _SEEN_ONCE:
            call = functools.partial(function, *arguments)
            cached = _known[key] = _traced(call, values, storages, len(numbers))
        if type(cached) is not _CachedLaunches:
            return function(*arguments)
    launches, sizes, packers, outcome, written, reports_errors = cached
    packed = b""
    if numbers:
        try:
            for pack, number in zip(packers, numbers, strict=False):
                packed += pack(number)
        except (OverflowError, struct.error):
            return function(*arguments)
    for size in sizes:
        storages.append(Storage(storages[0].device, size))
    launches.run(storages, packed)
    if in_doubt or reports_errors:
        storages[0].device._errors.spread(storages, [storages[i] for i in written], reports_errors)
    if type(outcome) is tuple:
        return Array(storages[outcome[0]], outcome[1], outcome[2])  # type: ignore[return-value]
    return None if outcome is None else values[outcome]  # type: ignore[return-value]


def _described(value: Any, arrays: list[Array]) -> Any:
    kind = type(value)
    if kind is Array:
        arrays.append(value)
        return Array
    if kind in _PLAIN or isinstance(value, np.dtype | type):
        return kind, value
    if kind is float:
        return repr(value)
    if kind is tuple or kind is list:
        return kind, *[_described(item, arrays) for item in value]
    raise LookupError


def launch_cached(function: F) -> F:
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
        return cached_call(what, arrays, lambda: function(*arguments, **keywords))

    return cast(F, call)
