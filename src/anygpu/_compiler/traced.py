"""One trace of a function: when it applies, and how a call runs it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from anygpu._compiler.arguments import Leaves, StandIns, has_entries
from anygpu._compiler.captures import Captures
from anygpu._compiler.guards import Guards, Variable
from anygpu._compiler.objects import entries, exact, set_entries
from anygpu._compiler.outcome import Call, Recipes
from anygpu._compiler.plan import Plan
from anygpu._compiler.symbols import Tape, ValueNeeded
from anygpu._core.operator import Trace, tracing
from anygpu._core.pytree import container
from anygpu._runtime import profiler
from anygpu._runtime.backend import Span
from anygpu._runtime.storage import Storage

# Arrays up to this size are copied in and out, so that one recording serves any address.
_COPIED_BYTES = 64 << 10
_doubts = operator.attrgetter("doubts")
_new: Any = tuple.__new__  # a named tuple's own constructor takes three times as long


class NotReplayable(Exception):
    """The function does something that only its Python can repeat. The message says what."""


class Overlap(Exception):
    """Arguments are also captured, and are written: the numbers of their storages."""


class Unreached(Exception):
    """Dynamic variables that the function can no longer reach."""


class Request(NamedTuple):
    """A call to trace. `leaves` are those of its arguments, then of its dynamic variables."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    dynamic: Sequence[Variable]  # captured variables that change, and so count as arguments
    leaves: Leaves


def _same(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return list(before) == list(after) and all(map(operator.is_, before.values(), after.values()))


def _children(node: Any) -> dict[Any, Any]:
    found = None if has_entries(node) else container(type(node))
    return {} if found is None else dict(enumerate(found.split(node)[0]))


@contextmanager
def _holding(variables: Sequence[Variable], values: Sequence[Any]) -> Iterator[None]:
    originals = [variable.read() for variable in variables]
    try:
        _write_changes(variables, values)
        yield
    finally:
        _write_changes(variables, originals)


def _write_changes(variables: Sequence[Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        if variable.read() is not value:
            variable.write(value)


class Traced:
    """Tracing leaves Python's state as it was. Each run then makes the function's changes to it."""

    def __init__(
        self, request: Request, tape: Tape, symbolic: Collection[int], pinned: Collection[int]
    ) -> None:
        function, arguments, keywords, dynamic, leaves = request
        self.last_used = 0
        self._tape = tape if symbolic else None
        self._objects = leaves.objects  # whose ids are in the key
        self._pinned = [(n, leaves.storages[n], leaves.placement.starts[n]) for n in pinned]
        stand_ins = StandIns(leaves, tape, symbolic, pinned)
        arguments, keywords = stand_ins.copy(arguments), stand_ins.copy(keywords or None) or {}
        trace = Trace(stand_ins.storages)
        with _holding(dynamic, stand_ins.copy(tuple(variable.read() for variable in dynamic))):
            captures = Captures([function, *leaves.objects], dynamic)
            if lost := [v for v in dynamic if v.identity not in captures.variables]:
                raise Unreached(*lost)
            if captures.iterator is not None:
                raise NotReplayable(f"it uses an iterator, a {type(captures.iterator).__name__}")
            recipes = Recipes(stand_ins, trace.placeholders, captures.objects)
            kept: list[Variable] = []
            try:
                self._observe(request, arguments, keywords, trace, stand_ins, captures, recipes)
                if tape.needed:  # something caught the exception
                    raise ValueNeeded
                self._lower(trace, leaves, stand_ins.storages, list(recipes.storages))
                kept = self._counters
            finally:
                _undo(captures, kept)
        unguarded = {variable.identity for variable in (*dynamic, *kept)}
        guarded = [v for key, v in captures.variables.items() if key not in unguarded]
        self.guards = Guards(guarded, captures.snapshots)
        has_effects = self._stores or self._updates
        # The function saw copies of its arguments, so it cannot have seen them change by this way.
        self._captured_nodes = set(captures.objects) if has_effects else set()

    def _observe(
        self,
        request: Request,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        trace: Trace,
        stand_ins: StandIns,
        captures: Captures,
        recipes: Recipes,
    ) -> None:
        """Run the function, and note its result and what it changes."""
        nodes = list(stand_ins.nodes.values())
        before = [(entries(node), _children(node)) for node in nodes]
        keys = list(map(exact, request.leaves.objects))
        with tracing(trace):
            self._result = recipes.of(request.function(*arguments, **keywords))
        for snapshot in (*captures.snapshots, *captures.generators):
            if not snapshot.holds():
                raise NotReplayable(f"it changes a {type(snapshot.owner).__name__} on the host")
        if keys != list(map(exact, request.leaves.objects)):
            raise NotReplayable("it changes an argument that is compared by value")
        changed = [v for v in captures.variables.values() if v.read() is not v.value]
        self._counters = [
            v for v in changed if type(v.value) is type(v.read()) is int and captures.is_counter(v)
        ]
        self._stores = [(v, recipes.of(v.read())) for v in changed if v not in self._counters]
        self._updates: list[tuple[int, bool, Callable[[Call], dict[Any, Any]]]] = []
        for number, (node, (items, children)) in enumerate(zip(nodes, before, strict=True)):
            now = entries(node)
            if has_entries(node):
                if not _same(items, now):
                    self._updates.append((number, True, recipes.of_entries(now)))
                continue
            # A registered class may build lists and dicts of its own around its children.
            stored = {k: item for k, item in now.items() if k not in items or items[k] is not item}
            known = {*map(id, children.values()), *map(id, stored.values())}
            old = {id(items[key]) for key in stored if key in items}
            after = _children(node)
            lost = any(id(c) not in old and after.get(k) is not c for k, c in children.items())
            if lost or items.keys() - now.keys() or not known >= set(map(id, after.values())):
                raise NotReplayable(f"it changes the inside of a {type(node).__name__}")
            if stored:
                self._updates.append((number, False, recipes.of_entries(stored)))

    def _lower(
        self, trace: Trace, leaves: Leaves, inputs: list[Storage], supplied: list[Storage]
    ) -> None:
        written = {storage for each in trace.operators for storage in each.writes()}
        touched = written | {storage for each in trace.operators for storage in each.reads()}
        pinned = {number for number, _, _ in self._pinned}
        captured = {storage for storage in touched if not storage.placeholder}
        # For each argument, the captured memory that it must not be.
        self._apart = [
            (number, captured if stand_in in written else captured & written)
            for number, stand_in in enumerate(inputs)
            if number not in pinned and (captured if stand_in in written else captured & written)
        ]
        if overlapping := [n for n, others in self._apart if leaves.storages[n] in others]:
            raise Overlap(*overlapping)
        self.plan = plan = Plan(trace, set(supplied))
        self._outputs = [(storage.device, storage.size) for storage in supplied[len(inputs) :]]
        self._reports_errors = any(command.program.reports_errors for command in plan.commands)
        self._written = [number for number, s in enumerate(supplied) if s in plan.written]
        self._captured_written = [storage for storage in plan.written if not storage.placeholder]
        self._direct = plan.direct(supplied)
        self._bound: list[tuple[int, Storage]] = []
        self._copied_in: list[tuple[int, Storage]] = []
        self._copied_out: list[tuple[int, Storage]] = []
        self._buffers: dict[Storage, Storage] = {}
        for number, storage in enumerate(supplied):
            is_input = number < len(inputs)
            if storage not in plan.touched:
                continue
            if storage.size > _COPIED_BYTES or (is_input and storage in plan.written):
                self._bound.append((number, storage))
            else:
                buffer = self._buffers[storage] = Storage(storage.device, storage.size)
                (self._copied_in if is_input else self._copied_out).append((number, buffer))

    def aliases_captures(self, leaves: Leaves) -> bool:
        return not self._captured_nodes.isdisjoint(leaves.nodes)

    def accept(self, leaves: Leaves) -> list[Any] | None:
        """The values of its symbols, if it applies to this call."""
        storages = leaves.storages
        for number, others in self._apart:
            if storages[number] in others:
                return None
        for number, storage, start in self._pinned:
            if storages[number] is not storage or leaves.placement.starts[number] != start:
                return None
        if not self.guards.hold():
            return None
        return leaves.numbers if self._tape is None else self._tape.load(leaves.numbers)

    def prepare(self) -> None:
        """Record it now, if that does not have to wait for the arguments' addresses."""
        if self._direct is None and not self._bound:
            self.plan.prepared({s: buffer.span for s, buffer in self._buffers.items()})

    def run(self, leaves: Leaves, values: list[Any]) -> Any:
        starts, _, aligned, _ = leaves.placement
        storages = leaves.storages + [Storage(device, size) for device, size in self._outputs]
        if self._direct is not None and aligned and not profiler.active:
            self._direct(storages, starts)
        else:
            self._replay(storages, starts + [0] * len(self._outputs))
        if self._reports_errors or any(map(_doubts, storages)):
            self._spread_doubts(storages)
        call = _new(Call, (leaves.arrays, leaves.nodes, storages, starts, values, {}))
        if self._stores or self._updates:
            nodes = list(leaves.nodes.values())
            for variable, recipe in self._stores:
                variable.write(recipe(call))
            for number, is_whole, items in self._updates:
                node = nodes[number]
                set_entries(node, items(call) if is_whole else entries(node) | items(call))
        return self._result(call)

    def _spread_doubts(self, storages: list[Storage]) -> None:
        written = [storages[number] for number in self._written] + self._captured_written
        for device in self.plan.devices:
            read = [storage for storage in storages if storage.device is device]
            here = [storage for storage in written if storage.device is device]
            device._errors.spread(read, here, self._reports_errors)

    def _replay(self, storages: list[Storage], starts: list[int]) -> None:
        def span(number: int, size: int) -> Span:
            allocation, offset, _ = storages[number].span
            return Span(allocation, offset + starts[number], size)

        spans = {storage: span(number, storage.size) for number, storage in self._bound}
        for storage, buffer in self._buffers.items():
            spans[storage] = buffer.span
        for number, buffer in self._copied_in:
            buffer.device._copy(buffer.span, span(number, buffer.size), buffer.size)
        self.plan.run(spans)
        for number, buffer in self._copied_out:
            buffer.device._copy(span(number, buffer.size), buffer.span, buffer.size)


def _undo(captures: Captures, kept: Collection[Variable]) -> None:
    for snapshot in (*captures.snapshots, *captures.generators):
        if not snapshot.holds():
            snapshot.restore()
    variables = [variable for variable in captures.variables.values() if variable not in kept]
    _write_changes(variables, [variable.value for variable in variables])
