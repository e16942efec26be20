"""The names of a call that is being traced.

A name is withdrawn where it would not hold what it does in Python. Reading it is then the error.
"""

from __future__ import annotations

import ast
import operator
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from anygpu._errors import KernelError
from anygpu.lang._source import names_in

Contents = dict[str, list[Any]]


def _attributes(item: Any) -> list[Any]:
    """Names and values, of an object of the user's. A cached property's value is no change."""
    kind = type(item)
    package = str(kind.__module__).partition(".")[0]
    if kind is not SimpleNamespace and (package == "anygpu" or package in sys.stdlib_module_names):
        return []
    state = object.__getstate__(item)
    parts: Any = state if isinstance(state, tuple) else [state]  # a dictionary, and the slots
    pairs = (pair for part in parts if part for pair in part.items())
    kept = (pair for pair in pairs if not isinstance(getattr(kind, pair[0], 0), cached_property))
    return [each for pair in kept for each in pair]


def _within(value: Any) -> Iterator[Any]:
    """The value, and all that it holds at any depth."""
    seen, pending = set(), [value]
    while pending:
        yield (item := pending.pop())
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, list | tuple | set | deque | dict):
                pending += [*item, *item.values()] if isinstance(item, dict) else item
            pending += _attributes(item)


def uses(item: Any, holder: Any) -> int:
    """How often this very object occurs in the holder, at any depth."""
    return sum(found is item for found in _within(holder))


class Scope(dict[str, Any]):
    """A call's local names, over those of its surroundings."""

    def __init__(self, *outer: Mapping[str, Any]) -> None:
        self.outer = outer
        self.reasons: dict[str, str] = {}  # why each name was last withdrawn

    def __missing__(self, name: str) -> Any:
        if name in self.reasons:
            raise KernelError(f"`{name}` {self.reasons[name]}")
        for names in self.outer:
            if name in names or isinstance(names, Scope):
                return names[name]
        raise KernelError(f"name `{name}` is not defined")

    def withdraw(self, name: str, reason: str) -> None:
        self.pop(name, None)
        self.reasons[name] = reason

    def restore(self, names: Mapping[str, Any]) -> None:
        self.clear()
        self.update(names)

    def withdraw_aliases(self, name: str, changed: Any, line: int) -> None:
        """Setting an item gives `name` a new list. In Python, others would see the change too."""
        if not isinstance(changed, list):
            return
        for other, value in list(self.items()):
            count = uses(changed, value)
            if other == name and count > 1:
                raise KernelError(f"`{name}` holds one list twice; build it with a comprehension")
            if other != name and count:
                advice = "copy it first with `list(...)`"
                self.withdraw(
                    other, f"shares a list that `{name}` changes at line {line}; {advice}"
                )

    def contents(self, block: list[ast.stmt]) -> Contents:
        """To find out later which names were changed in place, as by `append`.

        Of the names around the call, only those in the block count.
        """
        used = sorted(names_in(block) - self.reasons.keys())
        around = {n: names[n] for names in reversed(self.outer) for n in used if n in names}
        return {name: list(_within(value)) for name, value in (around | self).items()}


def changed_in_place(contents: Contents, block: list[ast.stmt]) -> list[str]:
    """An iterator does not show its state, so it counts as changed if the block names it."""
    iterators = {name for name, then in contents.items() if isinstance(then[0], Iterator)}
    advanced = iterators and iterators & names_in(block)

    def differs(then: list[Any]) -> bool:
        now = list(_within(then[0]))
        return len(now) != len(then) or not all(map(operator.is_, now, then))

    return [name for name, then in contents.items() if name in advanced or differs(then)]
