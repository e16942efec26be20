"""Normalisation and activations."""

from typing import Any

import numpy as np

from anygpu import nn
from anygpu._checks.case import Case, Large, Tier

_SIDE = 8192


def rms_norm(x: Any, weight: Any = 1.0, eps: float = 1e-5) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


CASES = [
    Case(
        "rms_norm",
        "weight",
        lambda d: (d.normal(3, 5, 37), d.normal(37)),
        nn.rms_norm,
        rms_norm,
        launches=1,
        tier=Tier.SMOKE,
        large=Large(lambda d: (d.normal(_SIDE, _SIDE), d.normal(_SIDE)), 8 * _SIDE**2),
    ),
    Case("rms_norm", "long rows", lambda d: [d.normal(3, 4100)], nn.rms_norm, rms_norm),
    Case(
        "rms_norm",
        "f16 whose squares overflow",
        lambda d: [d.normal(3, 64, dtype=np.float16, scale=900)],
        nn.rms_norm,
        rms_norm,
        limit=1e-6,
        tier=Tier.FULL,
    ),
    Case(
        "fusion",
        "rms_norm(x + y) * w + y",
        lambda d: (d.normal(5, 36), d.normal(5, 36), d.normal(36)),
        lambda x, y, w: nn.rms_norm(x + y) * w + y,
        lambda x, y, w: rms_norm(x + y) * w + y,
        launches=1,
    ),
    Case(
        "sigmoid",
        "to 150",
        lambda d: [d.uniform(-150, 150, 199)],
        nn.sigmoid,
        _sigmoid,
        tier=Tier.FULL,
    ),
    Case(
        "silu", "to 150", lambda d: [d.uniform(-150, 150, 199)], nn.silu, lambda x: x * _sigmoid(x)
    ),
    Case(
        "glu",
        "last axis",
        lambda d: [d.normal(5, 38)],
        nn.glu,
        lambda x: x[:, :19] * _sigmoid(x[:, 19:]),
        launches=1,
    ),
]
