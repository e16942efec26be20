"""Attention on ordinary arrays, and the lightning indexer."""

from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from anygpu import nn, quant
from anygpu._checks.case import Built, Case, Draw, Inputs, Large, Tier
from anygpu._checks.cases.softmax import masked, random_mask, softmax
from anygpu._checks.weights import random_bytes
from anygpu._integers import ceil_div
from anygpu._ops.index.views import moveaxis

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
        mask = distance < window if mask is None else mask  # a row outside it gives zeros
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
    kinds = d.integers(0, 3, 2, 1, ceil_div(count, 24), ceil_div(length, 80))
    kinds = kinds.repeat(24, 2).repeat(80, 3)[..., :count, :length]
    mask = np.choose(kinds, [-np.inf, 0, random_mask(d, count, length, dtype=np.float32)])
    mask[0, :, :32] = -np.inf
    return mask.astype(np.float16)


def _lowest(d: Draw, count: int, length: int) -> Any:
    """Huge and finite: a whole row's keys then count alike, unless some are less far down."""
    least = np.finfo(np.float32).min
    mask = np.where(random_mask(d, count, length), 0, least).astype(np.float32)
    mask[0], mask[1], mask[2] = least, -1e30, least
    mask[0, 3], mask[2, ::7] = -np.inf, -3e38
    return mask


def _by_head(shown: float) -> Any:
    return lambda d, *shape: random_mask(d, 4, *shape, dtype=np.float32, shown=shown)


def _tiled(d: Draw, count: int, length: int) -> Any:
    return random_mask(d, 2, 3, count, length, shown=0.02)


def _hidden_nan(count: int, d: Draw) -> list[Any]:
    """Key 3 is NaN for all, and value 5 is NaN for all but one head's last query."""
    q, k, v, *_ = _qkv(count, 70)(d)
    mask = random_mask(d, 4, count, 70)
    k[..., 3, :], v[..., 3, :], v[..., 5, :] = np.nan, np.nan, np.nan
    mask[..., 3], mask[..., 5], mask[1, -1, 5] = False, False, True
    return [q, k, v, mask]


def _later_nan(d: Draw) -> list[Any]:
    q, k, v, *_ = _qkv(70, 70, heads=(2, 2), batch=(), dtype=np.float16)(d)
    k[0, 50], v[1, 37] = np.nan, np.nan
    return [q, k, v]


def _patches(images: int) -> Inputs:
    return _qkv(197, 197, heads=(12, 12), sizes=(64, 64), batch=(images,), dtype=np.float16)


def _quantized(d: Draw, type: str, *shape: int) -> Built:
    raw = random_bytes(d, type, int(np.prod(shape[:-1])), shape[-1])
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[type]).astype(np.float64)
    return Built(values.reshape(shape), lambda device: quant.from_bytes(raw, type, shape, device))


def _packed(
    count: int, keys: str, values: str, heads: int = 2, length: int = 41, size: int = 96
) -> Inputs:
    return lambda d: [
        d.normal(2, 4 * heads, count, size, scale=5),
        *(_quantized(d, type, 2, heads, length, size) for type in (keys, values)),
    ]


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
        case("huge finite mask", _qkv(count, 270, mask=_lowest)),
        case("alibi", _qkv(count, 90, heads=(6, 6)), alibi=8, offset=40),
        case("sinks, softcap", _qkv(count, 70, mask=random_mask, sinks=True), softcap=2, scale=0.4),
        case("tiled mask", _qkv(count, 260, heads=(6, 2), batch=(4,), mask=_tiled), tile_mask=True),
        case("wider keys", _qkv(count, 70, sizes=(48, 32))),
        case("wider values", _qkv(count, 70, sizes=(16, 48))),
    ]


def lightning_indexer(q: Any, k: Any, weights: Any, mask: Any = None) -> Any:
    products = q @ k.swapaxes(-1, -2)[..., None, :, :]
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


def _indexer_inputs(dtype: Any, count: int, heads: int, length: int, batch: int = 1) -> Inputs:
    return lambda d: [
        d.normal(batch, count, heads, 128, dtype=dtype),
        d.normal(batch, length, 128, dtype=dtype),
        d.normal(batch, count, heads),
    ]


def _merged(x: Any) -> Any:
    """Tokens before heads, for arrays of either kind."""
    moved = np.moveaxis(x, 1, 2) if isinstance(x, np.ndarray) else moveaxis(x, 1, 2)
    return moved.reshape(len(x), x.shape[2], -1)


_PREFILL = _qkv(2048, 2048, heads=(32, 32), sizes=(128, 128), batch=(1,), dtype=np.float16)
_MANY = _qkv(300, 309, heads=(48, 16), sizes=(128, 128), dtype=np.float16)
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
    replace(
        _case("f16, NaN after a causal query", _later_nan, _ROUNDED, causal=True, scale=-0.3),
        tier=Tier.DEFAULT,
    ),
    replace(
        _case("f16, images", _patches(12), _ROUNDED),
        large=Large(_patches(32), 4 * 2 * 32 * 12 * 197 * 64, 4 * 32 * 12 * 197**2 * 64),
    ),
    _case("f16, many heads", _MANY, _ROUNDED, causal=True, offset=9),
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
    _case("Q8_0 keys, Q4_0 values", _packed(12, "Q8_0", "Q4_0")),
    replace(
        _case("Q8_0, decode", _packed(1, "Q8_0", "Q8_0")),
        launches=2,
        large=Large(_packed(1, "Q8_0", "Q8_0", 8, 16384, 128), 2 * 2 * 8 * 16384 * 136),
    ),
    _case("Q5_1 keys, IQ4_NL values, decode", _packed(2, "Q5_1", "IQ4_NL")),
    _case("Q4_K keys, Q4_1 values, decode", _packed(1, "Q4_K", "Q4_1", size=256)),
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
    Case(
        "lightning_indexer",
        "32 heads, f16",
        _indexer_inputs(np.float16, 5, 32, 150),
        nn.lightning_indexer,
        lightning_indexer,
        limit=1e-11,
        tier=Tier.FULL,
        launches=2,
        large=Large(_indexer_inputs(np.float16, 128, 64, 8192), 8 << 20, 2 * 128 * 64 * 8192 * 128),
    ),
    Case(
        "lightning_indexer",
        "a tiled mask",
        lambda d: [*_indexer_inputs(np.float32, 3, 4, 21, 6)(d), random_mask(d, 2, 3, 21)],
        partial(nn.lightning_indexer, tile_mask=True),
        lambda q, k, weights, mask: lightning_indexer(q, k, weights, np.tile(mask, (3, 1, 1))),
        tier=Tier.FULL,
        launches=1,
    ),
    _indexer_case("Q8_0, boolean mask", lambda d: _quantized(d, "Q8_0", 2, 21, 32), bool),
]
