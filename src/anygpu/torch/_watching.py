"""Notices when weights change. It runs in every call, over hundreds of tensors."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from anygpu.torch._program import Program
from anygpu.torch._running import Bound, Call

_WHOLE_BYTES = 4096
_SAMPLED_BYTES = 128
_RESTLESS_AFTER = 3  # calls in a row
_version_of = operator.attrgetter("_version")


def _samples(weight: Tensor) -> list[memoryview]:
    """Windows on all of a small weight, and on the start, middle and end of a large one."""
    reach = sum((n - 1) * step for n, step in zip(weight.shape, weight.stride(), strict=True))
    start, size = weight.storage_offset() * weight.itemsize, (reach + 1) * weight.itemsize
    memory = torch.empty(0, dtype=torch.uint8).set_(weight.untyped_storage()).numpy().data
    if size <= _WHOLE_BYTES:
        return [memory[start : start + size]]
    last = size - _SAMPLED_BYTES
    return [memory[start + at : start + at + _SAMPLED_BYTES] for at in (0, last // 2, last)]


class _Watched:
    """PyTorch counts a tensor's changes, but not those made through `.data` or in inference mode.
    Those nearly always change every value, so some values of each weight are watched as well."""

    def __init__(
        self, bound: Bound, weights: Sequence[Tensor], on_loss: Callable[..., Any]
    ) -> None:
        self._bound = bound
        self._references = [weakref.ref(weight, on_loss) for weight in weights]
        self._all_counted = not any(weight.is_inference() for weight in weights)
        self._records = self._records_of(weights)
        self._samples = [sample for weight in weights for sample in _samples(weight)]
        self._values = b"".join(self._samples)

    def _records_of(self, weights: Sequence[Tensor]) -> tuple[list[int], list[int]]:
        counted = weights if self._all_counted else [w for w in weights if not w.is_inference()]
        return list(map(_version_of, counted)), list(map(Tensor.data_ptr, weights))

    def start(self, weights: Sequence[Tensor], inputs: Sequence[Any]) -> Call | None:
        """None if the weights have changed. The device starts first, to work during the check."""
        try:
            call = self._bound.start(inputs)
        except Exception:
            if self._is_current(weights):
                raise
            return None
        if self._is_current(weights):
            return call
        call.abandon()
        return None

    def _is_current(self, weights: Sequence[Tensor]) -> bool:
        # Addresses first: the samples of a weight that has moved may look at freed memory.
        in_place = self._records_of(weights) == self._records
        return in_place and b"".join(self._samples) == self._values


class _Choice(NamedTuple):
    program: Program
    weights: list[int]
    others: list[int]
    watched: dict[tuple[int, ...], _Watched]


def _mark(weight: Tensor) -> Hashable:
    version = None if weight.is_inference() else weight._version
    return id(weight), weight.data_ptr(), version, b"".join(_samples(weight))


class WeightCache:
    """PyTorch calls one compiled graph for all modules of a class, each with its own weights.

    `make_program` takes the positions of the weights among a call's arguments.
    """

    def __init__(self, make_program: Callable[[list[int]], Program], weights: list[int]) -> None:
        self._make_program = make_program
        self._choose(weights)

    def _choose(self, weights: list[int]) -> None:
        program = self._make_program(weights)
        others = sorted({*range(len(weights) + len(program.inputs))} - {*weights})
        self._choice = _Choice(program, weights, others, {})
        self._misses: deque[list[Hashable]] = deque(maxlen=_RESTLESS_AFTER)

    def _restless(self, weights: Sequence[Tensor]) -> set[int]:
        """Buffers that hold state: they, and no parameter, were new in each of the last calls."""
        self._misses.append(list(map(_mark, weights)))
        if len(self._misses) < _RESTLESS_AFTER:
            return set()
        changed = [i for i, m in enumerate(zip(*self._misses, strict=True)) if len({*m}) > 1]
        return set() if any(isinstance(weights[i], Parameter) for i in changed) else set(changed)

    def run(self, given: Sequence[Any]) -> list[Any]:
        program, positions, others, watched = self._choice
        weights, inputs = [given[i] for i in positions], [given[i] for i in others]
        key = tuple(map(id, weights))
        known = watched.get(key)
        if known is not None and (call := known.start(weights, inputs)) is not None:
            self._misses.clear()
            return call.finish()
        if restless := self._restless(weights):  # as inputs, they need no new recording each time
            self._choose([p for i, p in enumerate(positions) if i not in restless])
            return self.run(given)
        program.report_gaps()
        bound = Bound(program, weights)
        watched[key] = _Watched(bound, weights, lambda _: watched.pop(key, None))
        # `known` still holds the uploads of the weights that stayed the same.
        return bound.start(inputs).finish()
