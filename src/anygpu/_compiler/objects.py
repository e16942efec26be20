"""Python objects as `jit` must see them: their exact values, and their contents."""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable
from types import MemberDescriptorType, MethodType
from typing import Any

import numpy as np

PLAIN = frozenset({bool, str, bytes, type(None), type(...)})
_DEEPEST = 8


@functools.lru_cache(256)
def slot_names(kind: type) -> tuple[str, ...]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return tuple(name for name, member in members if type(member) is MemberDescriptorType)


def own_dict(value: Any) -> dict[str, Any] | None:
    """Its `__dict__`, found without running any code of its class."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    found = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    return found | (own_dict(value) or {})


def entries(node: Any) -> dict[Any, Any]:
    """The items of a list or a dict, or the attributes of anything else."""
    if isinstance(node, list):
        return dict(enumerate(node))
    return dict(node) if isinstance(node, dict) else attributes(node)


def set_entries(node: Any, wanted: dict[Any, Any]) -> None:
    if isinstance(node, list):
        node[:] = wanted.values()
    elif isinstance(node, dict):
        if list(node) != list(wanted):
            node.clear()
        for key, value in wanted.items():
            node[key] = value
    else:
        for name in attributes(node).keys() - wanted.keys():
            object.__delattr__(node, name)
        for name, value in wanted.items():
            object.__setattr__(node, name, value)


def exact(value: Any, depth: int = 0) -> Hashable:
    """A key that tells apart values that compare equal, such as 4 and 4.0, or 0.0 and -0.0.

    What has no value of its own is known by its id, so the caller must keep `value` alive.
    """
    kind: Any = type(value)
    if kind in PLAIN or kind is int or isinstance(value, np.dtype):
        return kind, value
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, tuple | frozenset):
        return kind, *[exact(item, depth) for item in value]
    if kind is slice:
        return kind, exact((value.start, value.stop, value.step), depth)
    if kind is MethodType:
        return kind, id(value.__func__), id(value.__self__)
    has_value = kind.__hash__ not in (None, object.__hash__) and not isinstance(value, enum.Enum)
    if not has_value or depth > _DEEPEST:
        return id(value)
    state = attributes(value)
    return kind, value, exact(tuple(state.items()), depth + 1) if state else repr(value)
