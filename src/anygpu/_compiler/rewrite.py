"""Turns a trace into fewer, larger operators, by rules that operator families register."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from anygpu._core.operator import Operator
from anygpu._runtime.storage import Storage

Op = TypeVar("Op", bound=Operator)
Rule = Callable[["Graph", Op], bool]


class Stage(enum.IntEnum):
    """Each stage finishes before the next begins."""

    INLINE = 0  # elementwise operators merge with one another
    STORE = 1  # operators take over the elementwise work on their results
    LOAD = 2  # operators take over the work on their inputs
    LAST = 3  # fusions that would stand in the way of better ones


_rules: defaultdict[Stage, list[tuple[type, Rule[Any]]]] = defaultdict(list)


def rule(kind: type[Op], stage: Stage) -> Callable[[Rule[Op]], Rule[Op]]:
    """Offer each operator of a kind to a function, which says whether it changed the graph."""

    def register(function: Rule[Op]) -> Rule[Op]:
        _rules[stage].append((kind, function))
        return function

    return register


class Graph:
    """Operators in program order, indexed by the storage that they touch.

    `kept` holds the placeholders that are seen from outside: arguments and results.
    """

    def __init__(self, operators: Iterable[Operator], kept: Collection[Storage]) -> None:
        self._kept = kept
        self._slots: list[Operator | None] = []
        self._places: dict[Operator, int] = {}
        self._readers: defaultdict[Storage, list[Operator]] = defaultdict(list)
        self._writers: defaultdict[Storage, list[Operator]] = defaultdict(list)
        for operator in operators:
            self._slots.append(None)
            self._insert(operator, len(self._slots) - 1)

    def operators(self) -> list[Operator]:
        return [operator for operator in self._slots if operator is not None]

    def _insert(self, operator: Operator, place: int) -> None:
        self._slots[place], self._places[operator] = operator, place
        for storage in set(operator.reads()):
            self._readers[storage].append(operator)
        for storage in set(operator.writes()):
            self._writers[storage].append(operator)

    def remove(self, operator: Operator) -> int:
        place = self._places.pop(operator)
        self._slots[place] = None
        for storage in set(operator.reads()):
            self._readers[storage].remove(operator)
        for storage in set(operator.writes()):
            self._writers[storage].remove(operator)
        return place

    def replace(self, old: Operator, new: Operator) -> None:
        """Put `new` in the place of `old`, and drop whatever only `old` needed."""
        self._insert(new, self.remove(old))
        for storage in set(old.reads()):
            for writer in list(self._writers[storage]):
                if self._is_dead(writer):
                    self.remove(writer)

    def is_temporary(self, storage: Storage) -> bool:
        return storage.placeholder and storage not in self._kept

    def readers(self, storage: Storage) -> list[Operator]:
        return self._readers[storage]

    def producer(self, storage: Storage, reader: Operator) -> Operator | None:
        """The one operator that fills a temporary, if it could as well run where `reader` does."""
        writers = self._writers[storage]
        if len(writers) != 1 or not self.is_temporary(storage):
            return None
        start, end = self._places[writers[0]], self._places[reader]
        return writers[0] if start < end and self._unchanged(writers[0], start, end) else None

    def sole_producer(self, storage: Storage, reader: Operator) -> Operator | None:
        """As `producer`, where nothing else reads the temporary."""
        return self.producer(storage, reader) if self._readers[storage] == [reader] else None

    def deferrable(self, storage: Storage, reader: Operator) -> Operator | None:
        """As `producer`, for a result that is wanted elsewhere too, but not before `reader`."""
        writers = self._writers[storage]
        if (
            len(writers) != 1
            or min(self._readers[storage], key=self._places.__getitem__) is not reader
        ):
            return None
        start, end = self._places[writers[0]], self._places[reader]
        return writers[0] if start < end and self._unchanged(writers[0], start, end) else None

    def _unchanged(self, operator: Operator, start: int, end: int) -> bool:
        writers = (writer for storage in operator.reads() for writer in self._writers[storage])
        return not any(start <= self._places[writer] < end for writer in writers)

    def _is_dead(self, operator: Operator) -> bool:
        return all(self.is_temporary(s) and not self._readers[s] for s in operator.writes())

    def remove_dead(self) -> None:
        for operator in reversed(self.operators()):
            if self._is_dead(operator):
                self.remove(operator)

    def apply_rules(self, stage: Stage) -> None:
        for place in range(len(self._slots)):
            while (operator := self._slots[place]) is not None and any(
                isinstance(operator, kind) and function(self, operator)
                for kind, function in _rules[stage]
            ):
                pass


def rewrite(operators: list[Operator], kept: Collection[Storage]) -> list[Operator]:
    graph = Graph(operators, kept)
    graph.remove_dead()
    for stage in Stage:
        graph.apply_rules(stage)
    return graph.operators()
