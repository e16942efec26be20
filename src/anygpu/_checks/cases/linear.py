"""Packed weights: decoding, row lookup, and the linear layer with its fusions."""

from functools import partial
from typing import Any

import numpy as np

from anygpu import nn, quant
from anygpu._checks.case import Case, Draw, Large, Tier
from anygpu._checks.cases.norms import rms_norm
from anygpu._checks.weights import packed
from anygpu.quant._formats import FORMATS

# Activations rounded to 8 bits in groups of 32 give about 3e-5.
_LIMITS = {"exact": 1e-11, "fast": 1e-4}
_COMMON = ("Q4_K", "Q8_0")
_USUAL = (*_COMMON, "F32", "F16", "BF16", "Q4_0", "Q5_0", "Q5_K", "Q6_K")


def _columns(type: str) -> int:
    """A width that is no whole number of chunks, where the format allows one."""
    format = FORMATS[type]
    return 75 if format.dense else 3 * format.block


def _tier(*default: bool) -> Tier:
    return Tier.DEFAULT if all(default) else Tier.FULL


def _inputs(type: str, tokens: int, rows: int, columns: int, d: Draw) -> tuple[Any, ...]:
    return d.normal(tokens, columns), packed(d, type, rows, columns)


def _product(type: str, tokens: int, precision: Any, rows: int, columns: int, **more: Any) -> Case:
    return Case(
        "linear",
        f"{type}, {tokens} x {columns} to {rows}, {precision}",
        partial(_inputs, type, tokens, rows, columns),
        partial(nn.linear, precision=precision),
        lambda x, w: x @ w.T,
        limit=_LIMITS[precision],
        **more,
    )


def _large(type: str, tokens: int) -> Large:
    rows, columns = 65536 if tokens <= 8 else 14336, 4096  # long beside the cost of a launch
    size = rows * FORMATS[type].row_bytes(columns) + 4 * tokens * (rows + columns)
    return Large(partial(_inputs, type, tokens, rows, columns), size, 2 * tokens * rows * columns)


def _feed_forward(precision: Any, x: Any, norm: Any, gate: Any, up: Any, down: Any) -> Any:
    linear = partial(nn.linear, precision=precision)
    h = nn.rms_norm(x, norm)
    return x + linear(nn.silu(linear(h, gate)) * linear(h, up), down)


def _feed_forward_reference(x: Any, norm: Any, gate: Any, up: Any, down: Any) -> Any:
    h = rms_norm(x, norm)
    return x + (h @ gate.T / (1 + np.exp(-h @ gate.T)) * (h @ up.T)) @ down.T


def _block_inputs(type: str, tokens: int, width: int, d: Draw) -> tuple[Any, ...]:
    weights = [packed(d, type, *shape) for shape in ((256, width), (256, width), (width, 256))]
    return d.normal(tokens, width, scale=3), d.uniform(0.01, 0.1, width), *weights


CASES = [
    *(
        Case(
            "dequantize",
            type,
            lambda d, type=type: [packed(d, type, 19, _columns(type))],  # type: ignore[misc]
            quant.PackedArray.dequantize,
            lambda w: w,
            limit=1e-13,
            tier=_tier(type in ("Q6_K", "Q5_0", "IQ2_XS", "IQ4_NL")),
        )
        for type in quant.TYPES
    ),
    *(
        Case(
            "embedding",
            type,
            lambda d, type=type: (d.integers(-37, 37, 2, 5), packed(d, type, 37, _columns(type))),  # type: ignore[misc]
            nn.embedding,
            lambda indices, w: w[indices],
            limit=1e-13,
            tier=_tier(type == "Q4_K"),
        )
        for type in quant.TYPES
    ),
    *(
        _product(
            *(type, tokens, precision, 37, _columns(type)),
            tier=_tier(
                type in (_USUAL if tokens == 1 else _COMMON), precision == "fast" or type == "Q8_0"
            ),
            large=_large(type, 1 if tokens == 1 else 512)
            if precision == "fast" and tokens != 3
            else None,
        )
        for type in quant.TYPES
        for tokens in (1, 3, 21)
        for precision in _LIMITS
    ),
    _product("Q4_0", 1, "fast", 40, 64, tier=Tier.SMOKE),
    *(
        _product("Q4_K", tokens, "fast", 37, 512, tier=Tier.FULL, large=_large("Q4_K", tokens))
        for tokens in (2, 4, 8)
    ),
    *(
        _product(type, tokens, "fast", rows, columns, tier=Tier.FULL)
        for type in ("Q4_K", "Q6_K", "Q8_0")
        for tokens, rows, columns in (
            (1, 70, 14336),
            (7, 300, 4352),
            (300, 1700, 512),
            (130, 1500, 4352),
        )
    ),
    Case(
        "linear",
        "dense weights and a bias",
        lambda d: (d.normal(2, 3, 20), d.normal(9, 20), d.normal(9)),
        nn.linear,
        lambda x, w, bias: x @ w.T + bias,
    ),
    *(
        Case(
            "fusion",
            f"feed-forward, {type}, {tokens} tokens, {precision}",
            partial(_block_inputs, type, tokens, width),
            partial(_feed_forward, precision),
            _feed_forward_reference,
            limit=4 * _LIMITS[precision],  # three products in a row
            launches=4,
            tier=_tier(type == "Q4_K", precision == "fast", tokens < 100),
        )
        for type, width in (("Q4_K", 512), ("BF16", 96))
        for tokens in (1, 6, 19, 1100)
        for precision in _LIMITS
    ),
]
