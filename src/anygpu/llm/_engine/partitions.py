"""Runs the parts of a model that live on another device than the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from anygpu import Array, Device
from anygpu.quant import PackedArray
from anygpu.tree_util import tree_map

# By an array's id: all its copies, itself among them.
_copies: ContextVar[dict[int, dict[Device, Array]]] = ContextVar("copies")


@contextmanager
def moving_once() -> Iterator[None]:
    """Within this, no array goes to a device twice, or back to one where it has been.

    So an array that has crossed must not be updated in place.
    """
    token = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(token)


def _moved(tree: Any, device: Device, past: Device | None = None) -> Any:
    """Where there is a choice, arrays come from the latest device that is not `past`."""
    known = _copies.get({})

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Array) or leaf.device is device:
            return leaf
        copies = known.setdefault(id(leaf), {leaf.device: leaf})
        if device not in copies:
            source = next((x for x in reversed(copies.values()) if x.device is not past), leaf)
            copies[device] = source.to_device(device)
            known[id(copies[device])] = copies
        return copies[device]

    return tree_map(move, tree)


def beside(weight: Array | PackedArray, function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, computed on the device of `weight` and given on that of `arrays[0]`."""
    result: Array = _moved(function(*_moved(arrays, weight.device)), arrays[0].device)
    return result


class Elsewhere:
    """A layer on another device, whose methods take and give arrays on the `home` device."""

    def __init__(self, layer: Any, device: Device, home: Device) -> None:
        self._layer, self._device, self._home = layer, device, home

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._layer, name)
        return functools.partial(self._call, found) if callable(found) else found

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(self._layer, *arguments, **keywords)

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = _moved((arguments, keywords), self._device, past=self._home)
        return _moved(method(*arguments, **keywords), self._home)
