"""Sorting, selection and running sums."""

from functools import partial
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._checks.case import Case, Draw, Inputs, Large, Tier

_SIDE = 8192
_BYTES = 4 * _SIDE**2
_SPECIAL = (np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.0, -0.0)


def argsort(x: Any, axis: int | None = -1, descending: bool = False) -> Any:
    if descending:
        x = -x if x.dtype.kind == "f" else ~x
    return np.argsort(x, axis, kind="stable")


def sort(x: Any, axis: int | None = -1, descending: bool = False) -> Any:
    order = argsort(x, axis, descending)
    return np.take_along_axis(x, order, axis) if axis is not None else x.reshape(-1)[order]


def topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
    if largest and x.dtype.kind == "f":  # NaN leads
        order = np.lexsort((-x, ~np.isnan(x)), axis)
    else:
        order = argsort(x, axis, largest)
    indices = order.take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _tied(*shape: int, dtype: Any = np.float32) -> Inputs:
    """With many equal values, and every special one."""

    def inputs(d: Draw) -> list[Any]:
        return [d.sprinkled(np.round(d.normal(*shape, scale=20)) / 8, *_SPECIAL).astype(dtype)]

    return inputs


def _whole(dtype: Any, *shape: int) -> Inputs:
    def inputs(d: Draw) -> list[Any]:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = d.random.integers(low, high, shape, dtype, endpoint=True)
        values.flat[:4] = low, high, high, low
        return [values]

    return inputs


def _normal(*shape: int) -> Inputs:
    return lambda d: [d.normal(*shape)]


def _case(
    name: str,
    variant: str,
    inputs: Inputs,
    tier: Tier = Tier.FULL,
    large: Large | None = None,
    **options: Any,
) -> Case:
    reference: Any = {"sort": sort, "argsort": argsort, "topk": topk, "cumsum": np.cumsum}[name]
    calls = partial(getattr(ag, name), **options), partial(reference, **options)
    limit = 1e-12 if name == "cumsum" else 0
    return Case(name, variant, inputs, *calls, limit=limit, tier=tier, large=large)


def _block_scores(xp: Any, scores: Any, blocks: Any, mask: Any) -> Any:
    return xp.take_along_axis(scores, blocks[:, None], -1) + mask


def _block_inputs(d: Draw) -> tuple[Any, ...]:
    mask = np.where(d.uniform(0, 1, 2, 3, 600) < 0.3, -np.inf, 0).astype(np.float16)
    return d.normal(2, 3, 40), d.integers(0, 40, 2, 600), mask


_FLAT, _SQUARE = _normal(_SIDE**2), _normal(_SIDE, _SIDE)

CASES = [
    _case("sort", "short rows", _tied(5, 37), Tier.DEFAULT),
    _case("sort", "one long row", _tied(20_001), large=Large(_FLAT, 2 * _BYTES)),
    _case("sort", "rows of 1000", _tied(3, 1000), large=Large(_normal(65_536, 1024), 2 * _BYTES)),
    _case("sort", "descending, first axis", _tied(37, 3, 2), axis=0, descending=True),
    _case("sort", "flattened f16", _tied(7, 11, dtype=np.float16), axis=None),
    _case("sort", "long, int8, descending", _whole(np.int8, 2, 5000), descending=True),
    _case("sort", "long, float64", _tied(5000, dtype=np.float64)),
    _case("argsort", "descending", _tied(5, 37), Tier.DEFAULT, descending=True),
    _case("argsort", "long rows", _tied(3, 9001), large=Large(_FLAT, 3 * _BYTES)),
    _case("argsort", "long, descending", _tied(4100, 2), axis=0, descending=True),
    _case("argsort", "long, int64", _whole(np.int64, 5000)),
    _case("argsort", "uint32", _whole(np.uint32, 3, 100)),
    _case("argsort", "long, bool", lambda d: [d.integers(0, 2, 5000, dtype=bool)]),
    _case("topk", "few", _tied(3, 300), Tier.DEFAULT, Large(_SQUARE, _BYTES), k=50),
    _case("topk", "a vocabulary", _tied(50_257), large=Large(_normal(151_936), 4 * 151_936), k=40),
    _case("topk", "many", _tied(2, 9001), k=2500),
    _case("topk", "least, first axis", _tied(300, 3), k=299, axis=0, largest=False),
    _case("topk", "short rows", _tied(5, 37), k=4),
    _case("topk", "int16", _whole(np.int16, 2, 300), k=7),
    _case("topk", "int64", _whole(np.int64, 2, 300), k=7),
    Case(
        "fusion",
        "topk of block scores",
        _block_inputs,
        lambda *arrays: ag.topk(_block_scores(ag, *arrays), 450, sorted=False),
        # Unsorted results happen to come in the order of their indices.
        lambda *arrays: (
            np.take_along_axis(
                scores := _block_scores(np, *arrays), kept := np.sort(topk(scores, 450)[1]), -1
            ),
            kept,
        ),
        limit=0,
        launches=1,
        tier=Tier.FULL,
    ),
    _case("cumsum", "rows", _normal(5, 37), Tier.DEFAULT, Large(_SQUARE, 2 * _BYTES), axis=1),
    _case("cumsum", "one long row", _normal(100_003), large=Large(_FLAT, 2 * _BYTES)),
    _case(
        "cumsum",
        "columns",
        _normal(2, 1101, 20),
        large=Large(_normal(1, _SIDE, _SIDE), 2 * _BYTES),
        axis=1,
    ),
    _case("cumsum", "narrow columns", _normal(7, 3), axis=0),
    _case("cumsum", "infinity", lambda d: [d.sprinkled(d.normal(2, 700), np.inf)], axis=-1),
    _case("cumsum", "int32", _whole(np.int32, 20_000), dtype=np.int32),
    _case("cumsum", "bool", lambda d: [d.integers(0, 2, 3, 700, dtype=bool)], axis=1),
    Case(
        "cumsum",
        "f16, summed in f32",
        lambda d: [d.uniform(0, 1, 9000, dtype=np.float16)],
        ag.cumsum,
        np.cumsum,
        limit=1e-6,
        dtype=np.float16,
        tier=Tier.FULL,
    ),
]
