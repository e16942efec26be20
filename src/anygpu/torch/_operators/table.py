"""The table from ATen operators to our functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


class Limit(NamedTuple):
    """Calls that are left to PyTorch. `applies` gets the arguments, with tensors as examples."""

    words: str
    applies: Callable[..., Any]


@dataclass(frozen=True)
class Mapping:
    """Whatever dtype `function` gives, its results are then converted to PyTorch's."""

    function: Callable[..., Any]
    # An elementwise function gets its arrays in the result's dtype, in their common one, or as
    # they are; and with their axes in the order of memory.
    elementwise: Literal["promoted", "compared", "unconverted"] | None = None
    # At fast precision: the positions of the arguments that are rounded to float16, and whether a
    # result stays float16 if its arguments were.
    rounds: tuple[int, ...] = ()
    keeps_float16: bool = False
    first_result_only: bool = False
    takes_float64: bool = True
    limit: Limit | None = None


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


neural = functools.partial(maps, takes_float64=False)  # for those that rest on `anygpu.nn`
