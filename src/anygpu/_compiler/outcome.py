"""What a traced function returned or stored, as a recipe that each call follows anew."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from anygpu._compiler.arguments import StandIns, has_entries, moved
from anygpu._compiler.objects import PLAIN, attributes, entries, set_entries
from anygpu._compiler.symbols import Symbol
from anygpu._core.array import Array
from anygpu._core.pytree import container
from anygpu._runtime.storage import NO_VALUES, Storage


class Call(NamedTuple):
    """What a recipe is filled in from."""

    arrays: list[Array]
    nodes: dict[int, Any]
    storages: list[Storage]  # of the arguments, then of the results
    starts: list[int]
    values: list[Any]  # of the symbols
    built: dict[object, Any]


Recipe = Callable[[Call], Any]


class Untraceable:
    """A value that exists only while a function is traced, and cannot leave it."""

    def refuse(self) -> None:
        raise NotImplementedError


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, type | ModuleType):
        return ()
    if isinstance(value, FunctionType):
        return *(value.__closure__ or ()), *(value.__defaults__ or ())
    if isinstance(value, MethodType | CellType):
        try:
            return (value.__self__ if isinstance(value, MethodType) else value.cell_contents,)
        except ValueError:
            return ()
    items = value if isinstance(value, tuple | list | set | frozenset) else ()
    return *items, *(value.values() if isinstance(value, dict) else ()), *attributes(value).values()


class Recipes:
    """`existing` are the ids of the objects that were there before the function ran."""

    def __init__(
        self, stand_ins: StandIns, placeholders: Collection[Storage], existing: Collection[int]
    ) -> None:
        self.storages = {storage: number for number, storage in enumerate(stand_ins.storages)}
        self._inputs = len(self.storages)
        self._placeholders, self._existing = placeholders, existing
        self._arrays = {id(array): number for number, array in enumerate(stand_ins.arrays)}
        self._nodes = {id(node): number for number, node in enumerate(stand_ins.nodes.values())}
        self._fresh: dict[int, tuple[Any, Recipe]] = {}

    def of(self, value: Any) -> Recipe:
        if type(value) is Symbol:
            index = value.index
            return (lambda call: call.values[index]) if value.tape.thread else lambda _: value
        if isinstance(value, Array):
            return self._of_array(value)
        if isinstance(value, Untraceable):
            value.refuse()
        if id(value) in self._nodes:
            number = self._nodes[id(value)]
            return lambda call: list(call.nodes.values())[number]
        if type(value) in PLAIN or id(value) in self._existing:
            return lambda _: value
        if id(value) not in self._fresh:
            self._fresh[id(value)] = value, self._of_fresh(value)
        return self._fresh[id(value)][1]

    def of_entries(self, items: dict[Any, Any]) -> Callable[[Call], dict[Any, Any]]:
        parts = [(key, self.of(item)) for key, item in items.items()]
        return lambda call: {key: part(call) for key, part in parts}

    def _of_array(self, array: Array) -> Recipe:
        storage = array._storage
        if id(array) in self._arrays:
            position = self._arrays[id(array)]
            return lambda call: call.arrays[position]
        if not storage.placeholder:
            return lambda _: array
        if storage not in self._placeholders:
            raise RuntimeError(NO_VALUES)
        number = self.storages.setdefault(storage, len(self.storages))
        if number < self._inputs:
            return lambda call: moved(array, call.storages[number], call.starts[number])
        return lambda call: moved(array, call.storages[number])

    def _of_fresh(self, value: Any) -> Recipe:
        kind = type(value)
        found = container(kind)
        if found is not None and (isinstance(value, tuple) or not has_entries(value)):
            children, static = found.split(value)
            parts, build = [self.of(child) for child in children], found.build

            def built(call: Call) -> Any:
                return build(static, [part(call) for part in parts])

            return built if isinstance(value, tuple) else _once(built)
        if has_entries(value) or self._holds_traced(value, set()):
            return _once(self._of_object(value))
        if isinstance(value, np.ndarray | set | bytearray):
            return _once(lambda _: copy.copy(value))
        return lambda _: value

    def _of_object(self, value: Any) -> Recipe:
        kind: Any = type(value)
        is_builtin = isinstance(value, list | dict)
        if not has_entries(value) and (is_builtin or kind.__module__ == "builtins"):
            raise TypeError(
                f"a {kind.__name__} cannot carry arrays or changing numbers out of `jit`; "
                "use a tuple, a list, a dict or a dataclass"
            )
        items = self.of_entries(entries(value))
        if kind is dict:
            return items

        def built(call: Call) -> Any:
            node = copy.copy(value) if is_builtin else kind.__new__(kind)
            set_entries(node, items(call))
            return node

        return built

    def _holds_traced(self, value: Any, seen: set[int]) -> bool:
        if type(value) is Symbol or isinstance(value, Untraceable) or id(value) in self._nodes:
            return True
        if isinstance(value, Array):
            return value._storage.placeholder
        if type(value) in PLAIN or id(value) in seen or id(value) in self._existing:
            return False
        seen.add(id(value))
        is_ours = type(value).__module__.startswith("anygpu._runtime")
        return not is_ours and any(self._holds_traced(part, seen) for part in _parts(value))


def _once(recipe: Recipe) -> Recipe:
    """An object that is both stored and returned must be one object."""

    def built(call: Call) -> Any:
        if recipe not in call.built:
            call.built[recipe] = recipe(call)
        return call.built[recipe]

    return built
