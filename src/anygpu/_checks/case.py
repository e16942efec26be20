"""How a case is declared, and where the cases are found."""

from __future__ import annotations

import enum
import importlib
import pkgutil
import zlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from anygpu._checks import cases
from anygpu._runtime.devices import Device

# Fields of Target.
Feature = Literal["float64", "images", "int64", "int8_dot", "matrix", "subgroup_size"]


class Tier(enum.IntEnum):
    """Each includes those before it. Software drivers compile slowly, so keep the first small."""

    SMOKE = 0  # on every driver that is found
    DEFAULT = 1  # once for each backend in CI, and in `anygpu check`
    FULL = 2


class Draw:
    """Seeded host arrays. `random` is there for anything else."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: Any = np.float32, scale: float = 1.0) -> NDArray[Any]:
        return np.asarray(self.random.standard_normal(shape, np.float32) * scale).astype(dtype)

    def uniform(
        self, low: float, high: float, *shape: int, dtype: Any = np.float32
    ) -> NDArray[Any]:
        return self.random.uniform(low, high, shape).astype(dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: Any = np.int32) -> NDArray[Any]:
        """From `low` up to, but without, `high`."""
        return self.random.integers(low, high, shape).astype(dtype)

    def sprinkled(self, values: NDArray[Any], *special: float) -> NDArray[Any]:
        """`values`, with each special number at one random place."""
        values.flat[self.random.choice(values.size, len(special), replace=False)] = special
        return values


@dataclass(frozen=True)
class Dense:
    """An input that the operator only takes contiguous, so it is never passed as a view."""

    values: NDArray[Any]


@dataclass(frozen=True)
class Built:
    """An input that is no plain array, such as packed weights.

    The call gets `build(device)`, and the reference gets `values`.
    """

    values: Any
    build: Callable[[Device], Any]


Inputs = Callable[[Draw], Sequence[Any]]


@dataclass(frozen=True)
class Large:
    """A size worth timing: the least bytes that a call must move, and its operations."""

    inputs: Inputs
    bytes: int
    flops: int = 0


@dataclass(frozen=True)
class Case:
    """One call of an operator, and what it must give.

    NumPy arrays among the `inputs` reach `call` on the device, and `reference` as copies with
    floats widened to float64; other inputs reach both unchanged. Both return an array or a tuple
    of them. An input that the reference changes in place must change alike on the device, and any
    other must not change at all.
    """

    operator: str
    variant: str
    inputs: Inputs
    call: Callable[..., Any]
    reference: Callable[..., Any]
    _: KW_ONLY
    limit: float = 1e-12  # of NMSE, once the reference is rounded; only floats may differ at all
    dtype: Any = None  # of the first result
    needs: tuple[Feature, ...] = ()  # besides the dtypes of the inputs
    tier: Tier = Tier.DEFAULT
    launches: int | None = None  # the most that `jit` may take on contiguous inputs
    large: Large | None = None
    traceable: bool = True  # False where the values decide a shape, so that `jit` refuses

    @property
    def name(self) -> str:
        return f"{self.operator}[{self.variant}]"

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())


def all_cases(tier: Tier = Tier.FULL) -> list[Case]:
    """The cases of a tier and of those before it, family by family."""
    found: dict[str, Case] = {}
    for module in pkgutil.iter_modules(cases.__path__, f"{cases.__name__}."):
        for case in getattr(importlib.import_module(module.name), "CASES", ()):
            if found.setdefault(case.name, case) is not case:
                raise ValueError(f"two cases are named {case.name}")
    return [case for case in found.values() if case.tier <= tier]
