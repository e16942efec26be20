"""Attention on ordinary arrays, and the lightning indexer."""

from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from anygpu import nn, quant
from anygpu._array.views import moveaxis
from anygpu._checks.case import Built, Case, Draw, Inputs, Large, Tier
from anygpu._checks.cases.softmax import masked, random_mask, softmax
from anygpu._checks.weights import random_bytes

_ROUNDED = 2e-6  # where inputs and weights may be rounded to float16


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    sinks: Any = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    offset: int = 0,
    **options: Any,
) -> Any:
    if q.ndim > 2:
        k, v = (np.repeat(a, q.shape[-3] // k.shape[-3], axis=-3) for a in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if window:
        distance = abs(np.arange(k.shape[-2]) - offset - np.arange(q.shape[-2])[:, None])
        scores = masked(scores, distance < window)
    weights = softmax(scores, mask, sinks, offset=offset, **options)
    spoiled = (weights != 0).astype(float) @ np.isnan(v) > 0
    return np.where(spoiled, np.nan, weights @ np.where(np.isnan(v), 0, v))


def _attention(q: Any, k: Any, v: Any, mask: Any = None, sinks: Any = None, **options: Any) -> Any:
    return nn.attention(q, k, v, mask, sinks=sinks, **options)


def _qkv(
    count: int,
    length: int,
    *,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (16, 16),
    batch: tuple[int, ...] = (2,),
    dtype: Any = np.float32,
    kv_dtype: Any = None,
    mask: Any = None,
    sinks: bool = False,
) -> Inputs:
    def inputs(d: Draw) -> list[Any]:
        q = d.normal(*batch, heads[0], count, sizes[0], dtype=dtype, scale=2)
        k, v = (d.normal(*batch, heads[1], length, n, dtype=kv_dtype or dtype) for n in sizes)
        drawn = None if mask is None else mask(d, count, length)
        return [q, k, v, drawn, d.normal(heads[0], scale=3) if sinks else None]

    return inputs


def _blocks(d: Draw, count: int, length: int) -> Any:
    """Wide stretches that are all hidden, all shown or mixed, and differ between sequences."""
    kinds = d.integers(0, 3, 2, 1, -(-count // 24), -(-length // 80))
    kinds = kinds.repeat(24, 2).repeat(80, 3)[..., :count, :length]
    mask = np.choose(kinds, [-np.inf, 0, random_mask(d, count, length, dtype=np.float32)])
    mask[0, :, :32] = -np.inf
    return mask.astype(np.float16)


def _by_head(shown: float) -> Any:
    return lambda d, *shape: random_mask(d, 4, *shape, dtype=np.float32, shown=shown)


def _hidden_nan(count: int, d: Draw) -> list[Any]:
    """Key 3 is NaN for all, and value 5 is NaN for all but one head's last query."""
    q, k, v, *_ = _qkv(count, 70)(d)
    mask = random_mask(d, 4, count, 70)
    k[..., 3, :], v[..., 3, :], v[..., 5, :] = np.nan, np.nan, np.nan
    mask[..., 3], mask[..., 5], mask[1, -1, 5] = False, False, True
    return [q, k, v, mask]


def _quantized(d: Draw, type: str, *shape: int) -> Built:
    raw = random_bytes(d, type, int(np.prod(shape[:-1])), shape[-1])
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[type]).astype(np.float64)
    return Built(values.reshape(shape), lambda device: quant.from_bytes(raw, type, shape, device))


def _case(
    variant: str, inputs: Inputs, limit: float = 1e-11, method: str | None = None, **options: Any
) -> Case:
    precision = options.pop("precision", "exact")
    return Case(
        "attention",
        variant if method is None else f"{method}, {variant}",
        inputs,
        partial(_attention, precision=precision, method=method, **options),
        partial(attention, **options),
        limit=_ROUNDED if precision == "fast" or method == "staged" else limit,
        needs=("images",) if method == "staged" else ("matrix",) if precision == "fast" else (),
        tier=Tier.FULL,
    )


def _variants(count: int, **how: Any) -> list[Case]:
    """Every option, for one kind of kernel."""
    label = f"{count} queries" + (", fast" if "precision" in how else "")

    def case(variant: str, inputs: Inputs, **options: Any) -> Case:
        return _case(f"{label}, {variant}", inputs, **how, **options)

    return [
        case("plain", _qkv(count, 75, heads=(6, 2))),
        case("causal", _qkv(count, 200), causal=True, offset=200 - count),
        case("causal window", _qkv(count, 140), causal=True, window=23, offset=100),
        case("window past the keys", _qkv(count, 30), window=9, offset=36),
        case("boolean mask", _qkv(count, 72, mask=random_mask)),
        case("mask for each head", _qkv(count, 77, mask=_by_head(0.7)), causal=True, offset=5),
        case("masked NaN", partial(_hidden_nan, count)),
        case("alibi", _qkv(count, 90, heads=(6, 6)), alibi=8, offset=40),
        case("sinks, softcap", _qkv(count, 70, mask=random_mask, sinks=True), softcap=2, scale=0.4),
        case("wider keys", _qkv(count, 70, sizes=(48, 32))),
        case("wider values", _qkv(count, 70, sizes=(16, 48))),
    ]


def lightning_indexer(q: Any, k: Any, weights: Any, mask: Any = None) -> Any:
    products = np.einsum("...thd,...ld->...thl", q, k)
    return masked(np.einsum("...thl,...th->...tl", np.maximum(products, 0), weights), mask)


def _indexer_case(variant: str, keys: Any, mask: Any, tier: Tier = Tier.FULL) -> Case:
    def inputs(d: Draw) -> list[Any]:
        return [
            d.normal(2, 5, 3, 32),
            keys(d),
            d.normal(2, 5, 3),
            random_mask(d, 5, 21, dtype=mask),
        ]

    return Case(
        "lightning_indexer", variant, inputs, nn.lightning_indexer, lightning_indexer, tier=tier
    )


def _merged(x: Any) -> Any:
    """Tokens before heads, for arrays of either kind."""
    moved = np.moveaxis(x, 1, 2) if isinstance(x, np.ndarray) else moveaxis(x, 1, 2)
    return moved.reshape(len(x), x.shape[2], -1)


_PREFILL = _qkv(2048, 2048, heads=(32, 32), sizes=(128, 128), batch=(1,), dtype=np.float16)
_DECODE = _qkv(1, 32768, heads=(32, 8), sizes=(128, 128), batch=(1,), dtype=np.float16)

CASES = [
    replace(_case("causal", _qkv(21, 21), causal=True), tier=Tier.DEFAULT),
    *_variants(3),
    *_variants(37),
    *_variants(37, precision="fast"),
    *_variants(11, method="staged"),
    replace(
        _case("f16", _qkv(70, 70, dtype=np.float16), _ROUNDED, causal=True),
        large=Large(_PREFILL, 4 * 2 * 32 * 2048 * 128, 2 * 32 * 2048**2 * 128),
    ),
    replace(
        _case("f16, long decode", _qkv(1, 3000, sizes=(64, 64), dtype=np.float16), _ROUNDED),
        large=Large(_DECODE, 2 * 2 * 8 * 32768 * 128, 4 * 32 * 32768 * 128),
    ),
    _case("bf16", _qkv(20, 70, dtype="bfloat16"), 1e-6),
    _case("bf16 keys, decode", _qkv(1, 70, kv_dtype="bfloat16")),
    _case("latent heads", _qkv(2, 70, heads=(4, 1), sizes=(576, 512), batch=())),
    _case("odd heads, five axes", _qkv(12, 9, sizes=(5, 3), batch=(2, 3), mask=random_mask)),
    _case("two axes", lambda d: [d.normal(5, 8), d.normal(7, 8), d.normal(7, 8)]),
    _case("no keys", _qkv(3, 0)),
    *(
        _case(
            f"mask summary, {name}, {precision}",
            inputs,
            precision=precision,
            window=window,
            offset=200,
        )
        for precision in ("exact", "fast")
        for name, inputs, window in (
            ("blocks", _qkv(70, 330, mask=_blocks), None),
            ("blocks and a window", _qkv(70, 330, mask=_blocks), 99),
            ("each head", _qkv(33, 260, mask=_by_head(0.002)), None),
        )
    ),
    _case("shared mask", _qkv(12, 2500, mask=partial(random_mask, shown=0.03)), method="sparse"),
    _case(
        "mask for each head, every option",
        _qkv(3, 300, mask=_by_head(0.2), sinks=True),
        method="sparse",
        causal=True,
        offset=250,
        alibi=8,
        softcap=3,
    ),
    _case("masked NaN", partial(_hidden_nan, 4), method="sparse"),
    _case(
        "Q8_0 keys, Q4_0 values",
        lambda d: [
            d.normal(4, 12, 32, scale=9),
            _quantized(d, "Q8_0", 2, 40, 32),
            _quantized(d, "Q4_0", 2, 40, 64),
        ],
    ),
    Case(
        "fusion",
        "attention, merged heads and a gate",
        lambda d: [*_qkv(12, 20)(d)[:3], d.normal(2, 12, 64)],
        lambda q, k, v, gate: _merged(nn.attention(q, k, v)) * gate,
        lambda q, k, v, gate: _merged(attention(q, k, v)) * gate,
        limit=1e-11,
        launches=2,
        tier=Tier.FULL,
    ),
    _indexer_case("f16", lambda d: d.normal(2, 21, 32, dtype=np.float16), np.float16, Tier.DEFAULT),
    _indexer_case("Q8_0, boolean mask", lambda d: _quantized(d, "Q8_0", 2, 21, 32), bool),
]
