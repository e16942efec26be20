"""Notices when weights change. It runs in every call, over hundreds of tensors."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.torch._program import Bound, Program

_SAMPLED_BYTES = 32
_version_of = operator.attrgetter("_version")


def _sample(weight: Tensor) -> memoryview:
    """A window on some bytes in the middle of its memory."""
    memory = torch.empty(0, dtype=torch.uint8).set_(weight.untyped_storage())
    start = (weight.storage_offset() + weight.numel() // 2) * weight.itemsize
    return memory[start : start + _SAMPLED_BYTES].numpy().data


class _Watched:
    """PyTorch counts a tensor's changes, but not those made through `.data` or in inference mode.
    Those nearly always change every value, so a few values of each weight are watched as well."""

    def __init__(
        self, bound: Bound, weights: Sequence[Tensor], on_loss: Callable[..., Any]
    ) -> None:
        self.bound = bound
        self._references = [weakref.ref(weight, on_loss) for weight in weights]
        self._samples = [_sample(weight) for weight in weights]
        self._all_counted = not any(weight.is_inference() for weight in weights)
        self._state = self._state_of(weights)

    def _state_of(self, weights: Sequence[Tensor]) -> tuple[Any, ...]:
        counted = weights if self._all_counted else [w for w in weights if not w.is_inference()]
        addresses = list(map(Tensor.data_ptr, weights))
        return list(map(_version_of, counted)), addresses, b"".join(self._samples)

    def is_current(self, weights: Sequence[Tensor]) -> bool:
        return self._state_of(weights) == self._state


class WeightCache:
    """PyTorch calls one compiled graph for all modules of a class, each with its own weights."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._watched: dict[tuple[int, ...], _Watched] = {}

    def run(self, weights: Sequence[Tensor], inputs: Sequence[Any]) -> list[Any]:
        key = tuple(map(id, weights))
        known = self._watched.get(key)
        if known is not None and known.is_current(weights):
            return known.bound(inputs)
        self._program.report_gaps()
        bound = Bound(self._program, weights)
        self._watched[key] = _Watched(bound, weights, lambda _: self._watched.pop(key, None))
        return bound(inputs)  # `known` still holds the uploads of the weights that stayed the same
