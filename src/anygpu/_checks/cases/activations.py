"""Activations, gates, and the unary functions beyond arithmetic."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import anygpu as ag
from anygpu import nn
from anygpu._checks.case import Case, Draw, Large, Tier

_SIDE = 8192
_erfc = np.vectorize(math.erfc, otypes=[float])


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def relu(x: Any) -> Any:
    return np.maximum(x, 0)


def gelu(x: Any) -> Any:
    return x * _erfc(-x / math.sqrt(2)) / 2


def gelu_tanh(x: Any) -> Any:
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def gelu_quick(x: Any) -> Any:
    return x * sigmoid(1.702 * x)


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def hardsigmoid(x: Any) -> Any:
    return np.clip((x + 3) / 6, 0, 1)


def xielu(x: Any, alpha_p: float, alpha_n: float, beta: float = 0.5, eps: float = -1e-6) -> Any:
    below = (beta + softplus(alpha_n)) * (np.expm1(np.minimum(x, eps)) - x)
    return np.where(x > 0, softplus(alpha_p) * x * x, below) + beta * x


def snake(x: Any, alpha: Any, scale: Any = None) -> Any:
    return x + np.sin(alpha * x) ** 2 * (1 / (alpha + 1e-9) if scale is None else scale)


GATES = {
    "swiglu": silu,
    "geglu": gelu_tanh,
    "geglu_erf": gelu,
    "geglu_quick": gelu_quick,
    "reglu": relu,
    "swiglu_oai": gelu_quick,
}


def gated(
    x: Any, up: Any = None, kind: str = "swiglu", swapped: bool = False, limit: float = math.inf
) -> Any:
    pair = np.split(x, 2, -1) if up is None else [x, up]
    x, up = pair[::-1] if swapped else pair
    return GATES[kind](np.minimum(x, limit)) * (np.clip(up, -limit, limit) + (kind == "swiglu_oai"))


Function = Callable[[Any], Any]
# By operator and variant: the call, and its reference.
UNARY: dict[tuple[str, str], tuple[Function, Function]] = {
    ("sigmoid", ""): (nn.sigmoid, sigmoid),
    ("silu", ""): (nn.silu, silu),
    ("relu", ""): (nn.relu, relu),
    ("leaky_relu", ""): (lambda x: nn.leaky_relu(x, 0.2), lambda x: np.where(x > 0, x, 0.2 * x)),
    ("elu", ""): (lambda x: nn.elu(x, 1.5), lambda x: np.where(x > 0, x, 1.5 * np.expm1(x))),
    ("gelu", ""): (nn.gelu, gelu),
    ("gelu", "tanh, "): (lambda x: nn.gelu(x, "tanh"), gelu_tanh),
    ("gelu", "quick, "): (lambda x: nn.gelu(x, "quick"), gelu_quick),
    ("softplus", ""): (nn.softplus, softplus),
    ("softplus", "options, "): (lambda x: nn.softplus(x, 0.5, 2), lambda x: softplus(x, 0.5, 2)),
    ("hardsigmoid", ""): (nn.hardsigmoid, hardsigmoid),
    ("hardswish", ""): (nn.hardswish, lambda x: x * hardsigmoid(x)),
    ("xielu", ""): (lambda x: nn.xielu(x, 0.2, -1.0), lambda x: xielu(x, 0.2, -1.0)),
    ("sign", ""): (ag.sign, np.sign),
    ("square", ""): (ag.square, np.square),
    ("expm1", ""): (ag.expm1, np.expm1),
    ("log1p", ""): (lambda x: ag.log1p(ag.maximum(x, -0.75)), lambda x: np.log1p(x.clip(-0.75))),
    ("floor", ""): (ag.floor, np.floor),
    ("ceil", ""): (ag.ceil, np.ceil),
    ("trunc", ""): (ag.trunc, np.trunc),
    ("round", ""): (ag.round, np.round),
    ("round", "halves away, "): (
        lambda x: ag.round(x, halves="away"),
        lambda x: np.trunc(x + np.copysign(0.5, x)),
    ),
    ("heaviside", ""): (lambda x: ag.heaviside(x, 0.25), lambda x: np.heaviside(x, 0.25)),
    ("clip", ""): (lambda x: ag.clip(x, -1, 2.5), lambda x: np.clip(x, -1, 2.5)),
    ("clip", "from below, "): (lambda x: ag.clip(x, 0.5), lambda x: np.clip(x, 0.5, None)),
    ("clip", "from above, "): (lambda x: ag.clip(x, max=0.5), lambda x: np.clip(x, None, 0.5)),
}


def _three_scales(d: Draw) -> list[Any]:
    """One array for each, so that errors in small values cannot hide behind large ones."""
    awkward = (0.0, 0.5, -0.5, 1.5, -2.5, 0.49999997, 3.0, -3.0, math.nan)
    wide = d.sprinkled(d.uniform(-150, 60, 199), -150, 150)
    return [d.uniform(-1e-4, 1e-4, 199), d.sprinkled(d.uniform(-4, 4, 199), *awkward), wide]


def _each(function: Function) -> Callable[..., Any]:
    return lambda *arrays: tuple(map(function, arrays))


def _gate(variant: str, split: bool = False, tier: Tier = Tier.FULL, **options: Any) -> Case:
    return Case(
        "gated",
        variant,
        lambda d: [d.normal(5, 38, scale=4) for _ in range(1 + split)],
        partial(nn.gated, **options),
        partial(gated, **options),
        launches=1,
        tier=tier,
    )


def _times(name: str) -> Case:
    call, reference = UNARY[name, ""]
    return Case(
        "fusion",
        f"{name}(x) * y",
        lambda d: (d.normal(5, 37), d.normal(37)),
        lambda x, y: call(x) * y,
        lambda x, y: reference(x) * y,
        launches=1,
        tier=Tier.FULL,
    )


CASES = [
    *(
        Case(
            operator,
            f"{variant}near zero and to 150",
            _three_scales,
            _each(call),
            _each(reference),
            limit=1e-10 if operator == "expm1" else 1e-12,  # exp(60) is promised to 123 ULP only
            tier=Tier.FULL if variant else Tier.DEFAULT,
        )
        for (operator, variant), (call, reference) in UNARY.items()
    ),
    *map(_times, ("gelu", "sigmoid", "silu", "softplus")),
    *(_gate(kind, kind=kind) for kind in GATES),
    *(_gate(f"{kind}, split", True, kind=kind) for kind in GATES),
    _gate("swapped, with a limit", tier=Tier.DEFAULT, swapped=True, limit=3.0),
    _gate("swiglu_oai, with a limit", True, kind="swiglu_oai", limit=7.0),
    Case(
        "gated",
        "f16",
        lambda d: [d.normal(5, 40, dtype=np.float16, scale=4)],
        nn.gated,
        gated,
        limit=1e-7,
        dtype=np.float16,
        tier=Tier.FULL,
        large=Large(lambda d: [d.normal(_SIDE, _SIDE, dtype=np.float16)], 3 * _SIDE**2),
    ),
    Case(
        "glu",
        "last axis",
        lambda d: [d.normal(5, 38)],
        nn.glu,
        lambda x: x[:, :19] * sigmoid(x[:, 19:]),
        launches=1,
    ),
    Case(
        "snake",
        "by channel",
        lambda d: (d.normal(2, 5, 37), d.uniform(0.1, 3, 5, 1)),
        nn.snake,
        snake,
        launches=1,
        large=Large(lambda d: (d.normal(512, 65536), d.uniform(0.1, 3, 512, 1)), 8 << 25),
    ),
    Case(
        "snake",
        "f16, with a scale",
        lambda d: (d.normal(5, 37, dtype=np.float16, scale=40), d.normal(5, 1), d.normal(5, 1)),
        nn.snake,
        snake,
        limit=1e-7,
        dtype=np.float16,
        tier=Tier.FULL,
    ),
    *(
        Case(
            name,
            "integers",
            lambda d: [d.integers(-9, 9, 41)],
            *UNARY[name, ""],
            dtype=np.int32,
            tier=Tier.FULL,
        )
        for name in ("sign", "square", "round")
    ),
    Case(
        "clip",
        "between arrays",
        lambda d: (d.integers(-9, 9, 3, 41), d.integers(-5, 2, 41), d.integers(0, 5, 3, 1)),
        ag.clip,
        np.clip,
        tier=Tier.FULL,
    ),
]
