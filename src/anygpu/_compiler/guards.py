"""Guards: the Python state that a trace was made from, to be compared before each replay."""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import CellType
from typing import Any, Protocol

import numpy as np

from anygpu._compiler.objects import entries, exact, set_entries

MISSING: Any = object()


class Variable:
    """A global, a closure's cell, an attribute or an item, with the value that it had."""

    __slots__ = ("get", "key", "owner", "value")

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = owner, key
        # All are calls of C functions, since there may be thousands to make at every call.
        self.get: Callable[[], Any]
        if isinstance(owner, dict):
            self.get = partial(dict.get, owner, key, MISSING)
        elif isinstance(owner, list):
            self.get = partial(list.__getitem__, owner, key)
        elif isinstance(owner, type):
            self.get = partial(vars(owner).get, key, MISSING)
        else:
            self.get = partial(getattr, owner, key, MISSING)
        self.value = self.read()

    @property
    def identity(self) -> Hashable:
        return id(self.owner), self.key

    def read(self) -> Any:
        try:
            return self.get()
        except (IndexError, ValueError):  # a shorter list, or an empty cell
            return MISSING

    def write(self, value: Any) -> None:
        owner, key = self.owner, self.key
        if isinstance(owner, dict | list):
            if value is MISSING:
                del owner[key]
            else:
                owner[key] = value
            return
        base: Any = type(owner) if isinstance(owner, type | CellType) else object
        if value is MISSING:
            base.__delattr__(owner, key)
        else:
            base.__setattr__(owner, key, value)

    def has_changed(self) -> bool:
        now = self.read()
        if now is not self.value and isinstance(
            now, int | float | complex | str | tuple | np.generic
        ):
            return exact(now) != exact(self.value)
        return now is not self.value


class Snapshot(Protocol):
    """State that is compared as a whole. A replay cannot repeat a change to it."""

    owner: Any

    def holds(self) -> bool: ...

    def restore(self) -> None: ...


class Members:
    """The keys of a dict, or the items of a set, a deque or a long list."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._members = owner, list(owner)
        self._entries = entries(owner) if isinstance(owner, dict | list) else None

    def holds(self) -> bool:
        owner, members = self.owner, self._members
        return len(owner) == len(members) and all(map(operator.is_, owner, members))

    def restore(self) -> None:
        if self._entries is not None:
            set_entries(self.owner, self._entries)
        else:
            self.owner.clear()
            (self.owner.extend if isinstance(self.owner, deque) else self.owner.update)(
                self._members
            )


class Length(Members):
    """Of a list or an object's `__dict__`, whose entries are variables where they matter."""

    def holds(self) -> bool:
        return len(self.owner) == len(self._members)


class HostArray:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        values = np.asarray(owner)
        self._form, self._bytes = (values.shape, values.dtype), bytearray(values.tobytes())

    def holds(self) -> bool:
        values = np.asarray(self.owner)
        if (values.shape, values.dtype) != self._form:
            return False
        in_place = values.flags.c_contiguous and values.dtype.kind in "biufc"
        return bool(operator.eq(self._bytes, values.data if in_place else values.tobytes()))

    def restore(self) -> None:
        shape, dtype = self._form
        np.asarray(self.owner)[...] = np.frombuffer(self._bytes, dtype).reshape(shape)


class HostGenerator:
    """A random generator of Python's or of NumPy's."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._state = self._read()

    def _read(self) -> Any:
        owner = self.owner
        if isinstance(owner, random.Random):
            return owner.getstate()
        if isinstance(owner, np.random.RandomState):
            return owner.get_state(legacy=False)
        return owner.bit_generator.state

    def holds(self) -> bool:
        return bool(_flat(self._read()) == _flat(self._state))

    def restore(self) -> None:
        owner = self.owner
        if isinstance(owner, random.Random):
            owner.setstate(self._state)
        elif isinstance(owner, np.random.RandomState):
            owner.set_state(self._state)
        else:
            owner.bit_generator.state = self._state


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


class Guards:
    def __init__(self, variables: Iterable[Variable], snapshots: Iterable[Snapshot]) -> None:
        self._variables = list(variables)
        self._getters = [variable.get for variable in self._variables]
        self._values = [variable.value for variable in self._variables]
        self._checks = [snapshot.holds for snapshot in snapshots]

    def hold(self) -> bool:
        try:
            same = all(map(operator.is_, map(operator.call, self._getters), self._values))
        except (IndexError, ValueError):
            same = False
        if not same:
            if any(variable.has_changed() for variable in self._variables):
                return False
            self._values = [variable.read() for variable in self._variables]  # equal, but new
        return not self._checks or self.snapshots_hold()

    def snapshots_hold(self) -> bool:
        return all(map(operator.call, self._checks))

    def changed(self) -> list[Variable]:
        return [variable for variable in self._variables if variable.has_changed()]
