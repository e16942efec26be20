"""Softmax."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anygpu import nn
from anygpu._checks.case import Case, Draw, Inputs, Large, Tier

_SIDE = 8192


def alibi_slopes(heads: int, max_bias: float) -> Any:
    whole, head = 2 ** int(np.log2(heads)), np.arange(heads)
    return 2.0 ** (-max_bias / whole * np.where(head < whole, head + 1, head - whole + 0.5))


def masked(scores: Any, mask: Any) -> Any:
    if mask is None:
        return scores
    if mask.dtype == bool:
        return np.where(mask, scores, -np.inf)
    return np.where(mask == -np.inf, -np.inf, scores + mask)


def softmax(
    x: Any,
    mask: Any = None,
    sinks: Any = None,
    *,
    axis: int = -1,
    scale: float = 1.0,
    causal: bool = False,
    offset: int = 0,
    alibi: float | None = None,
    tile_mask: bool = False,
) -> Any:
    if tile_mask:
        mask = np.tile(mask, np.floor_divide(x.shape[-mask.ndim :], mask.shape))
    z = masked(x * scale, mask)
    if causal or alibi:
        ahead = np.arange(x.shape[-1]) - offset - np.arange(x.shape[-2])[:, None]
        if alibi:
            z = z - alibi_slopes(x.shape[-3], alibi)[:, None, None] * abs(ahead)
        z = masked(z, ahead <= 0 if causal else None)
    sink = -np.inf if sinks is None else sinks[:, None, None]
    highest = np.maximum(z.max(axis, keepdims=True, initial=np.finfo(z.dtype).min), sink)
    weights = np.exp(z - highest)
    total = weights.sum(axis, keepdims=True) + np.exp(sink - highest)
    return weights / np.where(total == 0, 1 if causal or mask is not None else np.nan, total)


def random_mask(d: Draw, *shape: int, dtype: Any = bool, shown: float = 0.7) -> Any:
    """Boolean or additive. One row, if there are several, hides everything."""
    visible = d.random.random(shape) < shown
    visible[..., 1:2, :] = False
    return visible if dtype is bool else np.where(visible, d.normal(*shape), -np.inf).astype(dtype)


def _softmax(x: Any, mask: Any = None, sinks: Any = None, **options: Any) -> Any:
    return nn.softmax(x, mask=mask, sinks=sinks, **options)


def _case(
    variant: str,
    inputs: Inputs,
    limit: float = 1e-11,
    tier: Tier = Tier.FULL,
    large: tuple[int, ...] | None = None,
    **options: Any,
) -> Case:
    timed = large and Large(lambda d: [d.normal(*large)], 8 * int(np.prod(large)))
    call, reference = partial(_softmax, **options), partial(softmax, **options)
    return Case(
        "softmax", variant, inputs, call, reference, limit=limit, tier=tier, large=timed or None
    )


def _plain(*shape: int, dtype: Any = np.float32) -> Inputs:
    return lambda d: [d.normal(*shape, dtype=dtype, scale=4)]


def _hidden_nan(d: Draw) -> list[Any]:
    mask = random_mask(d, 5, 37, dtype=np.float32)
    return [np.where(mask == -np.inf, np.float32(np.nan), d.normal(3, 5, 37)), mask]


def _extremes(d: Draw) -> list[Any]:
    x = d.normal(6, 20)
    x[0], x[1], x[2] = x[0] + 1e4, np.finfo(np.float32).min, -np.inf
    x[3, 4], x[4, 5] = np.nan, np.inf
    return [x]


CASES = [
    _case("rows", _plain(3, 5, 37), tier=Tier.DEFAULT, large=(_SIDE, _SIDE)),
    _case("short rows", _plain(70, 8), large=(1 << 19, 128)),
    _case("rows of 1000", _plain(5, 1000)),
    _case("vocabulary", _plain(2, 151_936), large=(256, 151_936)),
    _case("odd vocabulary", _plain(50_257)),
    _case("many long rows", _plain(150, 9000)),
    _case("first axis", _plain(300, 37), large=(_SIDE, _SIDE), axis=0),
    _case("middle axis", _plain(3, 13, 5, 9), axis=1),
    _case("axis before few columns", _plain(2, 700, 3), axis=1),
    _case("f16", _plain(5, 300, dtype=np.float16), 1e-7),
    _case("bf16", _plain(5, 300, dtype="bfloat16"), 1e-6),
    _case("empty", _plain(3, 0)),
    _case("extremes", _extremes),
    _case("masked NaN", _hidden_nan, scale=0.3),
    _case("boolean mask", lambda d: [d.normal(2, 3, 5, 36), random_mask(d, 2, 1, 5, 36)]),
    _case("masked first axis", lambda d: [d.normal(9, 20), random_mask(d, 20, 9).T], axis=0),
    _case("causal", _plain(2, 5, 12), causal=True, offset=3),
    *(
        _case(
            f"f16 mask, alibi and sinks, {length} keys",
            lambda d, n=length: [  # type: ignore[misc]
                d.normal(2, 6, 3, n),
                random_mask(d, 3, n, dtype=np.float16),
                d.normal(6, scale=3),
            ],
            scale=0.5,
            alibi=8,
            offset=length - 3,
        )
        for length in (40, 40_000)
    ),
    replace(
        _case(
            "a mask tiled over the batch and the heads",
            lambda d: (d.normal(4, 6, 5, 36), d.normal(2, 3, 5, 36), d.normal(6)),
            tile_mask=True,
            alibi=8,
        ),
        launches=1,
    ),
    Case(
        "fusion",
        "softmax(x + y) * y",
        lambda d: (d.normal(5, 36), d.normal(36)),
        lambda x, y: nn.softmax(x + y) * y,
        lambda x, y: softmax(x + y) * y,
        launches=1,
        tier=Tier.FULL,
    ),
]
