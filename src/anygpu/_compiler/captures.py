"""Finds the Python state that a function can read or write, from its code and what that names."""

from __future__ import annotations

import array
import functools
import gc
import io
import mmap
import random
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from anygpu._compiler.bytecode import Use, names_in
from anygpu._compiler.guards import (
    MISSING,
    HostArray,
    HostGenerator,
    Length,
    Members,
    Snapshot,
    Variable,
)
from anygpu._compiler.objects import PLAIN, own_dict, slot_names
from anygpu._core.array import Array
from anygpu._core.pytree import container
from anygpu._runtime.devices import Device

# Their code is trusted to depend on its arguments alone. All other code is the user's.
_LIBRARIES = frozenset({"anygpu", "numpy", "ml_dtypes", "scipy", "torch", "pandas", "_pytest"})
# With one of these, code can reach attributes that it does not name.
_REFLECTION = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "replace"}
    | {"copy", "deepcopy", "tree_map", "tree_flatten", "tree_leaves"}
)
_NOT_IMPLICIT = frozenset(
    {"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__str__", "__eq__", "__hash__"}
    | {"__getstate__", "__setstate__", "__reduce__", "__init_subclass__", "__replace__"}
)
_SCALARS = (int, float, complex, str, bytes, range, np.generic)
_INERT = (*_SCALARS, np.dtype, np.ufunc, Array, Device, io.IOBase)
_LONGEST_ITEMIZED = 256


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


@functools.cache
def _is_library(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's own `code.py` or `signal.py` has the name of a standard module.
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def _is_users(kind: type) -> bool:
    return not _is_library(_package(kind.__module__))


def _is_function(value: Any) -> bool:
    """Whether calling it may run the user's code."""
    wraps = "__wrapped__" in (own_dict(value) or ())
    is_plain = isinstance(value, FunctionType | MethodType | functools.partial)
    return is_plain or wraps or (callable(value) and _is_users(type(value)))


def _is_read_only(values: Any) -> bool:
    while isinstance(values, np.ndarray) and not values.flags.writeable:
        values = values.base
    return values is None or (isinstance(values, bytes | mmap.mmap) and memoryview(values).readonly)


class Captures:
    """All that can be reached from `roots`. Of an object, that is the attributes that the user's
    code names, so that a log or a counter kept beside them causes no new trace.

    The values of the `dynamic` variables are arguments of the trace, and are not followed.
    """

    def __init__(self, roots: Iterable[Any], dynamic: Iterable[Variable]) -> None:
        self.variables: dict[Hashable, Variable] = {}
        self.snapshots: list[Snapshot] = []
        self.generators: list[Snapshot] = []
        self.objects: dict[int, Any] = {}
        self.iterator: Any = None  # one that was found; nothing can undo what a trace takes of it
        self._dynamic = {variable.identity for variable in dynamic}
        self._read: set[Hashable] = set()  # variables and objects that are more than updated
        self._updated: set[Hashable] = set()
        self._names: set[str] = set()
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)  # owners, by attribute
        self._classes: set[type] = set()
        self._reflects = False
        self._queue: list[Any] = []
        for root in roots:
            self._reach(root)
        while self._queue:
            self._visit(self._queue.pop())

    def is_counter(self, variable: Variable) -> bool:
        """Whether it is captured only to be updated, as in `calls += 1` or `calls[0] += 1`."""
        places = {variable.identity, id(variable.owner)}
        return bool(places & self._updated) and not places & self._read

    def _reach(self, value: Any, use: Use = Use.READ) -> None:
        if type(value) in PLAIN or value is MISSING or issubclass(type(value), _INERT):
            return
        (self._read if use is Use.READ else self._updated).add(id(value))
        if id(value) not in self.objects:
            self.objects[id(value)] = value
            self._queue.append(value)

    def _watch(self, owner: Any, key: Any, use: Use | None = None) -> None:
        """`use` is that of a global or a cell."""
        variable = self.variables.get((id(owner), key)) or Variable(owner, key)
        if use is Use.APPENDED and type(variable.value) is list:
            return
        self.variables[variable.identity] = variable
        if use is not None:
            (self._updated if use is Use.UPDATED else self._read).add(variable.identity)
        if use is Use.MEASURED and isinstance(variable.value, np.ndarray):
            return  # its values, which may be a whole data set, do not matter
        if variable.identity not in self._dynamic:
            self._reach(variable.value, Use.UPDATED if use is Use.UPDATED else Use.READ)

    def _watch_if_named(self, owner: Any, name: str, is_instance: bool = False) -> None:
        if name in self._names or (is_instance and self._reflects):
            self._watch(owner, name)
        else:
            self._unnamed[name].append((owner, is_instance))

    def _add_names(self, attributes: set[str], reflects: bool) -> None:
        new = attributes - self._names
        self._names |= new
        if reflects and not self._reflects:
            self._reflects = True
            for name, owners in list(self._unnamed.items()):
                for owner in (owner for owner, is_instance in owners if is_instance):
                    self._watch(owner, name)
        for name in new:
            for owner, _ in self._unnamed.pop(name, ()):
                self._watch(owner, name)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
            for base in filter(_is_users, value.__mro__):
                for name in {"__init__", "__post_init__", "__new__"} & vars(base).keys():
                    self._reach(vars(base)[name])
        elif isinstance(value, np.ndarray | bytearray | array.array):
            if not _is_read_only(value):
                self.snapshots.append(HostArray(value))
        elif _package(kind.__module__) in ("torch", "pandas") and hasattr(kind, "__array__"):
            if str(getattr(value, "device", "cpu")) == "cpu" and not hasattr(value, "grad_fn"):
                self.snapshots.append(HostArray(value))
            else:
                self._watch(value, "_version")  # a tensor counts the writes to it
        elif kind.__module__.startswith("numpy.random") or kind is random.Random:
            if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
                self.generators.append(HostGenerator(value))
        else:
            if isinstance(value, Iterator):
                self.iterator = value
            self._visit_contents(value)
            self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if _is_library(_package(function.__globals__.get("__name__"))):
            held = (Variable(cell, "cell_contents").value for cell in cells)
            for inner in filter(_is_function, (*held, *vars(function).values())):
                self._reach(inner)
            return
        names = names_in(code)
        self._watch(function, "__code__")  # which reloading a module in IPython replaces
        for name, use in names.globals.items():
            self._watch(function.__globals__, name, use)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._watch(cell, "cell_contents", names.cells.get(name, Use.READ))
        for value in (function.__defaults__, function.__kwdefaults__):
            self._reach(value)
        for name in names.modules:
            self._reach(sys.modules.get(name))
        for name in vars(function):
            self._watch_if_named(vars(function), name)
        # As a method, `copy` or `replace` is most likely an array's or a string's.
        called = names.globals.keys() | (names.attributes - {"copy", "replace"})
        called |= names.attributes if "dataclasses" in names.globals else set()
        self._add_names(names.attributes, reflects=bool(called & _REFLECTION))

    def _visit_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in ("random", "numpy.random"):
            self._reach(module.random)  # a method of the generator behind the module's functions
        elif name == "numpy":
            if "numpy.random" in sys.modules:
                self._watch_if_named(vars(module), "random")
        elif not _is_library(_package(name)):
            for attribute in list(vars(module)):
                self._watch_if_named(vars(module), attribute)

    def _visit_class(self, kind: type) -> None:
        for base in set(filter(_is_users, kind.__mro__)) - self._classes:
            self._classes.add(base)
            for name, member in list(vars(base).items()):
                is_special = name.startswith("__") and isinstance(member, FunctionType)
                if is_special and name not in _NOT_IMPLICIT:  # called without being named
                    self._watch(base, name)
                else:
                    self._watch_if_named(base, name)

    def _visit_contents(self, value: Any) -> None:
        inner: Iterable[Any] = ()
        if isinstance(value, dict) or (isinstance(value, list) and len(value) <= _LONGEST_ITEMIZED):
            is_dict = isinstance(value, dict)
            self.snapshots.append(Members(value) if is_dict else Length(value))
            for key in list(value) if is_dict else range(len(value)):
                self._watch(value, key)
        elif isinstance(value, list | set | deque):
            self.snapshots.append(Members(value))
            inner = value
        elif isinstance(value, tuple | frozenset):
            inner = value
        elif isinstance(value, MappingProxyType):
            inner = gc.get_referents(value)  # the dict behind it
        elif isinstance(value, MethodType | staticmethod | classmethod | BuiltinMethodType):
            inner = getattr(value, "__func__", None), getattr(value, "__self__", None)
        elif isinstance(value, property):
            inner = value.fget, value.fset
        elif isinstance(value, functools.partial | functools.partialmethod):
            inner = value.func, value.args, value.keywords or None
        for item in inner:
            self._reach(item)

    def _visit_instance(self, value: Any) -> None:
        kind: type = type(value)
        held = own_dict(value)
        self._visit_class(kind)
        is_ours = _package(kind.__module__) == "anygpu"
        if held is not None and not is_ours and not isinstance(value, functools.partial):
            self.snapshots.append(Length(held))
        places = [(held, name) for name in held or ()] + [(value, n) for n in slot_names(kind)]
        is_pytree, is_users = container(kind) is not None, _is_users(kind)
        for owner, name in places:
            item = Variable(owner, name).value
            # Libraries read these without the user's code naming them: an optimizer's rate, say.
            is_setting = is_ours and name[0] != "_" and isinstance(item, (*_SCALARS, tuple, Array))
            if is_setting or (is_pytree and isinstance(item, Array)):
                self._watch(owner, name)
            elif not is_users and _is_function(item):
                self._reach(item)
            elif not is_users and name in ("data", "maps"):  # as in UserDict and ChainMap
                self._watch(owner, name)
            else:
                self._watch_if_named(owner, name, is_instance=not is_ours)
