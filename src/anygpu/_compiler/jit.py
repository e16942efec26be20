"""`jit`: trace a function once, then replay its launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from types import MethodType
from typing import Any, TypeVar, cast

import numpy as np

from anygpu._compiler.plan import Plan
from anygpu._core.array import Array
from anygpu._core.default_float import default_float
from anygpu._core.dtypes import DType
from anygpu._core.layout import Layout
from anygpu._core.operator import Trace, is_tracing, tracing
from anygpu._interrupts import fork_safe_lock
from anygpu._runtime import profiler
from anygpu._runtime.backend import Span
from anygpu._runtime.devices import Device
from anygpu._runtime.storage import Storage

__all__ = ["jit"]

F = TypeVar("F", bound=Callable[..., Any])

# Arrays up to this size are copied in and out, so that one recording serves any address.
_COPIED_BYTES = 64 << 10
_TRACES_KEPT = 64
_VECTOR_BYTES = 16
_SEQUENCES = (tuple, list)


def _describe(tree: Any, arrays: list[Array]) -> Hashable:
    """All that is not an array in nested tuples, lists and dicts. The arrays go to `arrays`."""
    if isinstance(tree, Array):
        arrays.append(tree)
        return Array
    if isinstance(tree, _SEQUENCES):
        return type(tree), tuple([_describe(item, arrays) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple([(key, _describe(item, arrays)) for key, item in tree.items()])
    if isinstance(tree, np.ndarray):
        raise TypeError("jit got a NumPy array; move it to a device with `anygpu.asarray`")
    if not isinstance(tree, Hashable):
        raise TypeError(f"jit takes arrays and hashable values, not {type(tree).__name__}")
    return type(tree), repr(tree) if isinstance(tree, float) else tree


def _with_arrays(tree: Any, change: Callable[[Array], Any]) -> Any:
    if isinstance(tree, Array):
        return change(tree)
    if isinstance(tree, _SEQUENCES):
        items = [_with_arrays(item, change) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, dict):
        return {key: _with_arrays(item, change) for key, item in tree.items()}
    return tree


@functools.lru_cache(1024)
def _signature(
    places: tuple[tuple[Device, DType, Layout, int], ...],
) -> tuple[list[tuple[int, int]], Hashable]:
    """From arrays, each with the number of its storage: the bytes that they reach of each storage,
    and how they lie within those."""
    windows: dict[int, tuple[int, int]] = {}
    for _, dtype, layout, number in places:
        low, high = (bound * dtype.itemsize for bound in layout.bounds)
        start, end = windows.get(number, (low, low))
        windows[number] = min(start, low - low % _VECTOR_BYTES), max(end, high)
    views = tuple(
        (device, dtype, number, *layout[:2], layout.offset - windows[number][0] // dtype.itemsize)
        for device, dtype, layout, number in places
    )
    return list(windows.values()), views


def _moved(array: Array, storage: Storage, shift: int) -> Array:
    layout = array._layout
    if not shift:
        return Array(storage, array.dtype, layout)
    offset = layout.offset + shift // array.dtype.itemsize
    return Array(storage, array.dtype, layout._replace(offset=offset))


class _Traced:
    """The function as it runs for one set of shapes, dtypes and other arguments."""

    def __init__(
        self, function: Callable[..., Any], call: Any, windows: dict[Storage, tuple[int, int]]
    ) -> None:
        stand_ins = {s: Storage(s.device, end - start, True) for s, (start, end) in windows.items()}
        self.inputs = list(stand_ins.values())
        arguments, keywords = _with_arrays(
            call,
            lambda array: _moved(array, stand_ins[array._storage], -windows[array._storage][0]),
        )
        trace = Trace(self.inputs)
        with tracing(trace):
            self.result = function(*arguments, **keywords)
        returned: list[Array] = []
        _with_arrays(self.result, returned.append)
        made = dict.fromkeys(array._storage for array in returned)
        self.outputs = [s for s in made if s in trace.placeholders and s not in self.inputs]
        self.plan = Plan(trace, {*self.inputs, *self.outputs})
        small = [s for s in self.inputs if s not in self.plan.written] + self.outputs
        self.slots = {s: Storage(s.device, s.size) for s in small if s.size <= _COPIED_BYTES}
        self.reports_errors = any(c.program.reports_errors for c in self.plan.commands)
        self.direct = self.plan.direct([*self.inputs, *self.outputs])

    def overlaps(self, windows: dict[Storage, tuple[int, int]]) -> bool:
        """Whether an argument is also a captured array, and one of the two is written."""
        plan = self.plan
        return any(
            storage in plan.touched and (storage in plan.written or stand_in in plan.written)
            for storage, stand_in in zip(windows, self.inputs, strict=True)
        )

    def run(self, windows: dict[Storage, tuple[int, int]]) -> Any:
        actual = {
            stand_in: (storage, start)
            for stand_in, (storage, (start, _)) in zip(self.inputs, windows.items(), strict=True)
        }
        for stand_in in self.outputs:
            actual[stand_in] = Storage(stand_in.device, stand_in.size), 0
        starts = [start for start, _ in windows.values()]
        aligned = all(
            not start or not start % s.device.target.binding_alignment
            for s, start in actual.values()
        )
        if self.direct is not None and aligned and not profiler.active:
            launches, others = self.direct
            launches.run([*(storage for storage, _ in actual.values()), *others], starts=starts)
        else:
            self._replay(actual)
        if self.reports_errors or any(storage.doubts for storage in windows):
            written = [actual.get(s, (s,))[0] for s in self.plan.written]
            for device in {storage.device for storage in written}:
                here = [storage for storage in written if storage.device is device]
                read = [storage for storage in windows if storage.device is device]
                device._errors.spread(read, here, self.reports_errors)
        return _with_arrays(
            self.result, lambda a: _moved(a, *actual[a._storage]) if a._storage in actual else a
        )

    def _replay(self, actual: dict[Storage, tuple[Storage, int]]) -> None:
        spans: dict[Storage, Span] = {}
        for stand_in, (storage, start) in actual.items():
            allocation, offset, _ = storage.span
            spans[stand_in] = Span(allocation, offset + start, stand_in.size)
        recordings = self.plan.recordings(spans | {s: slot.span for s, slot in self.slots.items()})
        for stand_in, slot in self._slots_of(self.inputs):
            slot.device._copy(slot.span, spans[stand_in], slot.size)
        for recording in recordings:
            recording.device._replay(recording)
        for stand_in, slot in self._slots_of(self.outputs):
            slot.device._copy(spans[stand_in], slot.span, slot.size)

    def _slots_of(self, stand_ins: list[Storage]) -> Iterator[tuple[Storage, Storage]]:
        return ((s, self.slots[s]) for s in stand_ins if s in self.slots)


class Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[Hashable, _Traced] = {}
        self._lock = fork_safe_lock()  # calls share the scratch memory of a trace
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_tracing():
            return self._function(*arguments, **keywords)
        arrays: list[Array] = []
        others = _describe((arguments, keywords), arrays), default_float()
        numbers: dict[Storage, int] = {}
        places = [
            (a.device, a.dtype, a._layout, numbers.setdefault(a._storage, len(numbers)))
            for a in arrays
        ]
        reaches, views = _signature(tuple(places))
        windows = dict(zip(numbers, reaches, strict=True))
        with self._lock:
            traced = self._traces.pop((others, views), None)
            if traced is None:
                traced = _Traced(self._function, (arguments, keywords), windows)
                if len(self._traces) >= _TRACES_KEPT:
                    del self._traces[next(iter(self._traces))]
            self._traces[others, views] = traced
            if not traced.overlaps(windows):
                return traced.run(windows)
        return self._function(*arguments, **keywords)

    @property
    def _last_plan(self) -> Plan:
        """The plan of the latest call, for tests and profiles."""
        return next(reversed(self._traces.values())).plan


def jit(function: F) -> F:
    """Trace `function` once for each set of shapes, fuse its operators, and replay the launches.

    Arguments that are not arrays are compiled in, and must be hashable. Captured arrays are held
    by reference, so later changes to their values are seen.
    """
    return cast(F, Jitted(function))
