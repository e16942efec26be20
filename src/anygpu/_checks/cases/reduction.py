"""Sums, extremes and their positions."""

from typing import Any

import numpy as np

import anygpu as ag
from anygpu._checks.case import Case, Draw, Inputs, Large, Tier

_SIDE = 8192
_SQUARE = Large(lambda d: [d.normal(_SIDE, _SIDE)], 4 * _SIDE**2)
_VOCABULARY = 128_256


def _case(name: str, variant: str, inputs: Inputs, axis: Any = None, **options: Any) -> Case:
    ours, numpys = getattr(ag, name), getattr(np, name)
    return Case(
        name, variant, inputs, lambda x: ours(x, axis), lambda x: numpys(x, axis), **options
    )


def _positive(*shape: int, dtype: Any = np.float32) -> Inputs:
    """Sums of these do not cancel, so that their error is measured fairly."""
    return lambda d: [d.uniform(0, 1, *shape, dtype=dtype)]


def _special(d: Draw) -> list[Any]:
    return [d.sprinkled(d.normal(21, 300), np.nan, -np.nan, np.nan, np.inf, -np.inf)]


def _ties(*shape: int) -> Inputs:
    return lambda d: [d.integers(-9, 9, *shape, dtype=np.float32)]


CASES = [
    _case("sum", "rows", _positive(7, 1000), -1, tier=Tier.SMOKE, launches=1, large=_SQUARE),
    _case("sum", "short rows", _positive(300, 3), -1, launches=1),
    _case("sum", "columns", _positive(301, 52), 0, large=_SQUARE),
    _case("sum", "everything", _positive(301, 401), launches=2, large=_SQUARE),
    _case("sum", "outer axes", _positive(9, 5, 44), (0, 2), launches=1, tier=Tier.FULL),
    _case("sum", "middle axis", _positive(3, 70, 33), 1, tier=Tier.FULL),
    _case("sum", "bool", lambda d: [d.integers(0, 2, 3, 777, dtype=bool)], 1, tier=Tier.FULL),
    _case("sum", "int8", lambda d: [d.integers(-128, 128, 3, 777, dtype=np.int8)], 1),
    _case("sum", "f64", _positive(3, 777, dtype=np.float64), 1, limit=1e-28, tier=Tier.FULL),
    _case("mean", "f16 past its range", _positive(2, 140_000, dtype=np.float16), 1, limit=1e-6),
    _case("prod", "rows", lambda d: [d.uniform(0.9, 1.1, 5, 300)], 1, limit=1e-10),
    _case("max", "NaN", _special, 1, limit=0, launches=1),
    _case("min", "NaN down columns", _special, 0, limit=0),
    _case("max", "uint32", lambda d: [d.integers(0, 2**32, 5, 99, dtype="u4")], 1, tier=Tier.FULL),
    _case("min", "int64", lambda d: [d.integers(-(2**62), 2**62, 99, dtype="i8")], tier=Tier.FULL),
    _case("any", "rows", lambda d: [d.uniform(0, 1, 20, 99) > 0.99], 1),
    _case("all", "rows", lambda d: [d.integers(0, 99, 20, 99)], 1, tier=Tier.FULL),
    _case(
        "argmax",
        "logits with ties",
        _ties(1, _VOCABULARY),
        -1,
        tier=Tier.SMOKE,
        launches=2,
        large=Large(lambda d: [d.normal(1, _VOCABULARY)], 4 * _VOCABULARY),
    ),
    _case("argmax", "odd logits", lambda d: [d.normal(2, 50_257)], -1, launches=2, tier=Tier.FULL),
    _case("argmax", "NaN", _special, 1, tier=Tier.FULL),
    _case("argmax", "all masked", lambda d: [np.full((2, 9000), -np.inf, "f4")], 1, tier=Tier.FULL),
    _case("argmin", "columns with ties", _ties(301, 52), 0),
    Case(
        "mean",
        "fused load and store",
        lambda d: (d.normal(6, 500), d.normal(500)),
        lambda x, y: ag.sqrt(((x - y) ** 2).mean(-1, keepdims=True) + 1e-5),
        lambda x, y: np.sqrt(((x - y) ** 2).mean(-1, keepdims=True) + 1e-5),
        launches=1,
    ),
]
