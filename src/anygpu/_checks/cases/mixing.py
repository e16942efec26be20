"""Hyper-connections and the Walsh-Hadamard transform."""

import math
from functools import partial
from typing import Any

import numpy as np

from anygpu import nn
from anygpu._checks.case import Case, Inputs, Large, Tier

_T, _N, _D = 4096, 4, 4096
_STREAM = 4 * _T * _D  # bytes


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def hc_pre(x: Any, weight: Any, gated: bool = False, scale: float = 1.0) -> Any:
    return scale * (x * (_sigmoid(weight) if gated else weight[..., None])).sum(1)


def hc_comb(mix: Any, scale: Any, base: Any, eps: float = 1e-6, iterations: int = 20) -> Any:
    n = math.isqrt(len(base) + 1) - 1
    comb = np.exp(scale[2] * mix + base)[:, 2 * n :].reshape(-1, n, n)
    comb = comb / comb.sum(2, keepdims=True) + eps
    for axis in [1, *[2, 1] * (iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdims=True) + eps)
    return comb


def hc_post(y: Any, x: Any, post: Any, comb: Any = None) -> Any:
    return post[..., None] * y[:, None] + (x if comb is None else comb.mT @ x)


def fwht(x: Any) -> Any:
    n, y = x.shape[-1], x
    for bit in range(n.bit_length() - 1):
        a, b = np.moveaxis(y.reshape(-1, 2, 1 << bit), 1, 0)
        y = np.stack([a + b, a - b], 1)
    return y.reshape(x.shape) / np.sqrt(n)


def _normal(*shapes: tuple[int, ...], dtype: Any = np.float32) -> Inputs:
    return lambda d: [d.normal(*shape, dtype=dtype) for shape in shapes]


def _case(
    reference: Any,
    variant: str,
    inputs: Inputs,
    tier: Tier = Tier.FULL,
    large: Large | None = None,
    limit: float = 1e-12,
    launches: int | None = 1,
    **options: Any,
) -> Case:
    name = reference.__name__
    calls = partial(getattr(nn, name), **options), partial(reference, **options)
    return Case(
        name, variant, inputs, *calls, limit=limit, tier=tier, launches=launches, large=large
    )


def _rows_of(n: int) -> Large:
    return Large(_normal((2**26 // n, n)), 2**29)


CASES = [
    _case(
        hc_pre,
        "weighted",
        _normal((5, 4, 37), (5, 4)),
        Tier.DEFAULT,
        Large(_normal((_T, _N, _D), (_T, _N)), 5 * _STREAM),
    ),
    _case(
        hc_pre,
        "gated",
        _normal((5, 3, 36), (5, 3, 36)),
        large=Large(_normal(*[(_T, _N, _D)] * 2), 9 * _STREAM),
        gated=True,
        scale=1 / 3,
    ),
    _case(hc_comb, "four streams", _normal((70, 24), (3,), (24,)), Tier.DEFAULT),
    _case(hc_comb, "three streams, once", _normal((5, 15), (3,), (15,)), eps=0.01, iterations=1),
    _case(
        hc_post,
        "mixed",
        _normal((5, 37), (5, 4, 37), (5, 4), (5, 4, 4)),
        Tier.DEFAULT,
        Large(_normal((_T, _D), (_T, _N, _D), (_T, _N), (_T, _N, _N)), 9 * _STREAM),
    ),
    Case(
        "fusion",
        "hc_post with a gate",
        _normal((5, 36), (5, 3, 36), (5, 3)),
        lambda y, x, post: nn.hc_post(y, x, 2 * nn.sigmoid(post / 3)),
        lambda y, x, post: hc_post(y, x, 2 * _sigmoid(post / 3)),
        launches=1,
        tier=Tier.FULL,
    ),
    _case(fwht, "128", _normal((3, 5, 128)), Tier.DEFAULT, _rows_of(128)),
    _case(fwht, "1", _normal((5, 1))),
    _case(fwht, "8", _normal((37, 8))),
    _case(fwht, "512, f16", _normal((3, 512), dtype=np.float16), limit=1e-6),
    _case(fwht, "4096", _normal((3, 4096)), large=_rows_of(4096), launches=2),
    _case(fwht, "in several passes", _normal((2, 2**18)), launches=None),
    Case(
        "fusion",
        "fwht(x * signs) * 2",
        _normal((5, 64), (64,)),
        lambda x, signs: nn.fwht(x * signs) * 2,
        lambda x, signs: fwht(x * signs) * 2,
        launches=1,
        tier=Tier.FULL,
    ),
]
