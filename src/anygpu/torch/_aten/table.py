"""The table from ATen operators to our functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


class Limit(NamedTuple):
    """Calls that are left to PyTorch. `applies` gets the arguments, with tensors as examples."""

    words: str
    applies: Callable[..., Any]


class LeftToPyTorch(Exception):
    """From a function of the eager device, for values that it cannot take. Its text says which."""


@dataclass(frozen=True)
class Mapping:
    """Whatever dtype `function` gives, its results are then converted to PyTorch's.

    Several results may come from a generator, so that nobody pays for later ones that go unused.
    """

    function: Callable[..., Any]
    # An elementwise function gets its arrays in the result's dtype, in their common one, or as
    # they are; and with their axes in the order of memory.
    elementwise: Literal["promoted", "compared", "unconverted"] | None = None
    condition: int | None = None  # the position of an operand that stays boolean
    # What becomes of a Python number that the operands' dtype cannot hold. Integers wrap unless
    # "checked", and only "rounded" floats lose the digits that a narrow dtype lacks.
    numbers: Literal["wrapped", "rounded", "checked"] = "wrapped"
    # At fast precision: the positions of the arguments that are rounded to float16, and whether a
    # result stays float16 if its arguments were.
    rounds: tuple[int, ...] = ()
    keeps_float16: bool = False
    takes_complex: bool = False
    limit: Limit | None = None
    eager_only: bool = False  # graphs of tensors on the CPU leave it to PyTorch
    # Calls that wait for the device, as values decide their shapes. No graph can hold them.
    reads_values: Limit | None = None

    def refuses(
        self,
        dtypes: Iterable[torch.dtype],
        arguments: Any,
        keywords: Any,
        may_read_values: bool = False,
    ) -> str | None:
        """Why a call is left to PyTorch, in words that follow the operator's name."""
        for dtype in dtypes:
            if dtype.is_complex and not self.takes_complex:
                return f" of {dtype}"
        for limit in (self.limit, None if may_read_values else self.reads_values):
            if limit and limit.applies(*arguments, **keywords):
                return f" {limit.words}"
        return None


OPERATORS: dict[Any, Mapping] = {}


def overload(name: str) -> Any:
    """Such as "add.Tensor", "relu" or "prims::iota"."""
    namespace, _, name = name.rpartition("::")
    packet, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), variant or "default")


def maps(names: str, **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(map(overload, names.split()), Mapping(function, **options)))
        return function

    return register


eager = functools.partial(maps, eager_only=True)
reading = functools.partial(eager, reads_values=Limit("", lambda *_, **__: True))
OF_INTEGERS = Limit("of integers", lambda x, *_, **__: not x.is_floating_point())
