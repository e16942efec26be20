"""Notices when weights change. It runs in every call, over hundreds of tensors."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from anygpu.torch._compile.digests import Contents, bytes_of, digest_of
from anygpu.torch._compile.program import Program
from anygpu.torch._compile.running import Bound, Call

_RESTLESS_AFTER = 3  # calls in a row
_version_of = operator.attrgetter("_version")


class _Watched:
    """PyTorch counts a tensor's changes, but not those made through `.data`, through NumPy, by a
    fused optimizer or in inference mode. So every byte is read, unless the weights are frozen."""

    def __init__(
        self, bound: Bound, weights: Sequence[Tensor], frozen: bool, on_loss: Callable[..., Any]
    ) -> None:
        self._bound = bound
        self._references = [weakref.ref(weight, on_loss) for weight in weights]
        self._all_counted = not any(weight.is_inference() for weight in weights)
        self._records = self._records_of(weights)
        self._contents = None if frozen else Contents(weights)

    def _records_of(self, weights: Sequence[Tensor]) -> tuple[list[Any], ...]:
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
        # Addresses first: the old bytes of a weight that has moved may have been freed.
        in_place = self._records_of(weights) == self._records
        return in_place and (self._contents is None or self._contents.are_unchanged())


class _Choice(NamedTuple):
    program: Program
    weights: list[int]
    others: list[int]
    watched: dict[tuple[int, ...], _Watched]


def _mark(weight: Tensor) -> Hashable:
    version = None if weight.is_inference() else weight._version
    return id(weight), weight.data_ptr(), version, digest_of([bytes_of(weight)])


class WeightCache:
    """PyTorch calls one compiled graph for all modules of a class, each with its own weights.

    `make_program` takes the positions of the weights among a call's arguments.
    """

    def __init__(
        self, make_program: Callable[[list[int]], Program], weights: list[int], frozen: bool
    ) -> None:
        self._make_program, self._frozen = make_program, frozen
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
        watched[key] = _Watched(bound, weights, self._frozen, lambda _: watched.pop(key, None))
        # `known` still holds the uploads of the weights that stayed the same.
        return bound.start(inputs).finish()
