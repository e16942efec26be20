"""Complex arithmetic, logic, ranges, and the small arrays that share one kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._checks.case import Case, Draw, Inputs, Tier


def _named(name: str, variant: str, inputs: Inputs, tier: Tier = Tier.FULL) -> Case:
    return Case(name, variant, inputs, getattr(ag, name), getattr(np, name), launches=1, tier=tier)


def _made(name: str, make: Callable[..., Any]) -> Case:
    """`make` takes the module, and the options of a creation function."""
    return Case(
        name,
        "long",
        lambda d: [d.normal(1)],
        lambda x: make(ag, dtype=ag.float32, device=x.device),
        lambda x: make(np),
        tier=Tier.FULL,
    )


def _complex(count: int, dtype: Any = np.complex64) -> Inputs:
    return lambda d: [(d.normal(9, 36) + 1j * d.normal(9, 36)).astype(dtype) for _ in range(count)]


def _shifts(d: Draw) -> tuple[Any, ...]:
    return d.integers(-(2**31), 2**31, 9, 37), d.integers(0, 40, 9, 37)


def _truths(d: Draw) -> tuple[Any, ...]:
    return d.integers(0, 2, 9, 37, dtype=bool), d.integers(-1, 2, 9, 37)


def _longs(d: Draw) -> tuple[Any, ...]:
    a, b = (
        d.integers(-(2**62), 2**62, 333, dtype=np.int64) >> d.integers(0, 62, 333) for _ in "ab"
    )
    return d.sprinkled(a, -(2**31), 2**31), b


CASES = [
    _named("multiply", "complex64", _complex(2), Tier.DEFAULT),
    _named("divide", "complex64", _complex(2)),
    _named("divide", "complex128", _complex(2, np.complex128)),
    _named("conj", "complex64", _complex(1)),
    _named("positive", "complex64", _complex(1)),
    Case(
        "copy",
        "complex64, transposed",
        lambda d: [np.concatenate(_complex(7)(d))],
        lambda z: z.T.copy(),
        np.transpose,
        tier=Tier.FULL,
    ),
    _named("add", "few", lambda d: (d.normal(2, 1, 5, 3), d.normal(4, 5, 1)), Tier.DEFAULT),
    _named("less", "few", lambda d: (d.normal(7, 3), d.normal(3))),
    _named("floor_divide", "int64", _longs),
    _named("remainder", "int64", _longs),
    _named("bitwise_left_shift", "past the width", _shifts),
    _named("bitwise_right_shift", "past the width", _shifts),
    *(_named(f"logical_{name}", "mixed", _truths) for name in ("and", "or", "xor")),
    _named("logical_not", "int32", lambda d: _truths(d)[1:]),
    _made("arange", lambda xp, **options: xp.arange(-5.0, 200_000, 3, **options)),
    _made("linspace", lambda xp, **options: xp.linspace(-1, 2, 70_001, **options)),
    _made("eye", lambda xp, **options: xp.eye(300, 310, 2, **options)),
]
