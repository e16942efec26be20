"""Turns a function of tensors that launches several kernels into one fused recording.

Under `jit`, the device's operators are traced like any other array code. So whatever is written
with them fuses: a decomposition, an optimizer's step, or a graph from `torch.compile`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from anygpu._compiler.jit import jit
from anygpu._core.array import Array
from anygpu._core.layout import Layout
from anygpu._core.operator import Trace, is_tracing, tracing
from anygpu._ops.launch_cache import cached_call
from anygpu._runtime.storage import Storage
from anygpu.torch._aten.tensors import OUR_DTYPES
from anygpu.torch._device import autocast
from anygpu.torch._device.tensors import tensor_of

_MOST_RECORDINGS = 256
_ARRAY = object()  # stands for a tensor among a recording's arguments and results
_new: Any = tuple.__new__  # a named tuple's own constructor takes three times as long
Storages = dict[Storage, torch.UntypedStorage]


def _describe(values: Iterable[Any], key: list[Any], arrays: list[Array], seen: Storages) -> bool:
    """Fills the other three. False for a call that involves the host. Every operator pays this."""
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            key.append(len(value))
            if not _describe(value, key, arrays, seen):
                return False
        elif isinstance(value, Tensor):
            storage, dtype = value.untyped_storage(), OUR_DTYPES.get(value.dtype)
            memory = getattr(storage, "_anygpu", None)
            if memory is None or dtype is None or value.is_conj() or value.is_neg():
                return False
            shape, strides, seen[memory] = tuple(value.shape), value.stride(), storage
            arrays.append(
                Array(memory, dtype, _new(Layout, (shape, strides, value.storage_offset())))
            )
            key += (dtype, shape, strides)
        elif kind is torch.ScriptObject or kind is torch.Generator:
            return False
        else:  # with its type, since 1 equals 1.0; and a float as text, since 0.0 equals -0.0
            key += (kind, repr(value) if kind is float or kind is complex else value)
    return True


class _Form:
    """Nested values without their tensors."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(tree)
        self._leaves = [_ARRAY if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._is_tensor = isinstance(tree, Tensor)

    def filled(self, arrays: list[Array], storages: Storages) -> Any:
        if self._is_tensor:
            return tensor_of(arrays[0], storages)
        remaining = iter(arrays)
        leaves = [tensor_of(next(remaining), storages) if x is _ARRAY else x for x in self._leaves]
        return leaves[0] if self._structure.is_leaf() else self._structure.unflatten(leaves)


class _Recording:
    def __init__(self, function: Callable[..., Any], call: Any, arrays: list[Array]) -> None:
        """Raises if the function cannot be traced."""
        self._call = function, _Form(call)  # as a tuple, in which `jit` guards nothing
        with tracing(trial := Trace()):
            count = len(self._of_arrays(*arrays))
        # With nothing to fuse, the launch cache replays for less than `jit` does.
        self._jitted = jit(self._of_arrays) if len(trial.operators) > 1 or count > 1 else None

    def _of_arrays(self, *arrays: Array) -> list[Array]:
        function, form = self._call
        arguments, keywords = form.filled(list(arrays), {})
        with torch.no_grad(), autocast.suspended():
            result = function(*arguments, **keywords)
        made: list[Array] = []
        if not _describe([result], [], made, {}):
            raise RuntimeError("a result is on the host")
        self._result = _Form(result)
        return made

    def _only_result(self, arrays: list[Array]) -> Array | None:
        return next(iter(self._of_arrays(*arrays)), None)

    def __call__(self, arrays: list[Array], storages: Storages) -> Any:
        if self._jitted is not None:
            return self._result.filled(self._jitted(*arrays), storages)
        result: Any = cached_call(self, arrays, self._only_result, arrays)
        return self._result.filled([result], storages)


class Fused:
    """Tracing takes milliseconds, so a call is fused only once it has come `after` times.

    It must recur among the last `recent` kinds of call. A result that is an argument comes back as
    a view of it. A function that reads values or uses the host stays as it is.
    """

    def __init__(self, function: Callable[..., Any], after: int = 2, recent: int = 1024) -> None:
        self._function, self._after, self._recent = function, after, recent
        self._counts: OrderedDict[Hashable, int] = OrderedDict()
        self._recordings: OrderedDict[Hashable, _Recording | None] = OrderedDict()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        parts: list[Any] = [torch.get_default_dtype(), *keywords]
        arrays: list[Array] = []
        storages: Storages = {}
        values = (*arguments, *keywords.values())
        if not is_tracing() and _describe(values, parts, arrays, storages):
            key = tuple(parts)
            recording = self._recordings.get(key)
            if recording is None and key not in self._recordings:
                recording = self._count(key, (arguments, keywords), arrays)
            if recording is not None:
                return recording(arrays, storages)
        with autocast.suspended():
            return self._function(*arguments, **keywords)

    def _count(self, key: Hashable, call: Any, arrays: list[Array]) -> _Recording | None:
        count = self._counts.pop(key, 0)
        if count < self._after:
            _remember(self._counts, key, count + 1, self._recent)
            return None
        try:
            recording = _Recording(self._function, call, arrays)
        except Exception:  # a true fault comes again in the plain call
            recording = None
        _remember(self._recordings, key, recording, _MOST_RECORDINGS)
        return recording


def _remember(known: OrderedDict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    known[key] = value
    if len(known) > most:
        known.popitem(last=False)
