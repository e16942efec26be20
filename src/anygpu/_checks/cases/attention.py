"""Rotary embedding, the paged cache and attention."""

from functools import partial
from typing import Any

import numpy as np

from anygpu import nn
from anygpu._checks.case import Case, Draw, Tier
from anygpu._checks.cases.norms import rms_norm
from anygpu._checks.weights import packed

_PAGE = 64


def _frequencies(pairs: int) -> Any:
    return 10000.0 ** (-np.arange(pairs) / pairs)


def rope(x: Any, positions: Any, pairs: int, interleaved: bool) -> Any:
    angles = positions[..., None, None] * _frequencies(pairs)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    result = x.copy()
    result[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    result[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return result


def _rope(x: Any, positions: Any, pairs: int, interleaved: bool) -> Any:
    return nn.rope(x, nn.rotary(positions, _frequencies(pairs), interleaved=interleaved))


def attention(q: Any, k: Any, v: Any) -> Any:
    """One token's heads, over keys and values of shape (positions, heads, size)."""
    k, v = (np.repeat(a, len(q) // k.shape[1], axis=1) for a in (k, v))
    scores = np.einsum("hd,lhd->hl", q, k) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hl,lhd->hd", weights / weights.sum(-1, keepdims=True), v)


def _batch(
    lengths: list[tuple[int, int]], heads: tuple[int, int, int], dtype: Any, d: Draw
) -> tuple[Any, ...]:
    """Sequences of (cached, new) tokens on shuffled pages. Every unused slot holds NaN."""
    query_heads, kv_heads, size = heads
    width = -(-max(map(sum, lengths)) // _PAGE) + 1
    table = d.random.permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)
    k, v = np.full((2, table.size * _PAGE, kv_heads, size), np.nan, dtype)
    for pages, (cached, new) in zip(table, lengths, strict=True):
        slots = _slots(pages, np.arange(cached + new))
        k[slots], v[slots] = d.normal(2, len(slots), kv_heads, size)
    order = d.random.permutation(len(lengths))
    sequences = np.concatenate([np.full(lengths[s][1], s, np.int32) for s in order])
    positions = np.concatenate(
        [np.arange(lengths[s][0], sum(lengths[s]), dtype="i4") for s in order]
    )
    q = d.normal(len(positions), query_heads, size, scale=2)
    return q, k, v, np.arange(len(k), dtype=np.int32), table, sequences, positions


def _slots(pages: Any, positions: Any) -> Any:
    return pages[positions // _PAGE] * _PAGE + positions % _PAGE


def _paged(q: Any, k: Any, v: Any, slots: Any, *where: Any, **options: Any) -> Any:
    cache = nn.KVCache(len(k) // _PAGE, _PAGE, *k.shape[1:], dtype=k.dtype, device=k.device)  # type: ignore[misc]
    cache.write(slots, k, v)
    return nn.paged_attention(q, cache, *where, **options)


def _paged_reference(
    window: int | None, q: Any, k: Any, v: Any, _: Any, table: Any, *where: Any
) -> Any:
    rows = []
    for query, sequence, position in zip(q, *where, strict=True):
        slots = _slots(table[sequence], np.arange(position + 1)[-(window or 0) :])
        rows.append(attention(query, k[slots], v[slots]))
    return np.stack(rows)


def _attention_case(
    label: str, lengths: Any, heads: Any, precision: str, tier: Tier, window: int | None = None
) -> Case:
    fast = precision == "fast"
    return Case(
        "paged_attention",
        f"{label}, heads {heads}, {precision}" + (f", window {window}" if window else ""),
        partial(_batch, lengths, heads, np.float16 if fast else np.float32),
        partial(_paged, window=window, precision=precision),
        partial(_paged_reference, window),
        limit=2e-6 if fast else 1e-11,  # queries and weights may be rounded to float16
        tier=tier,
    )


def _layer_inputs(tokens: int, d: Draw) -> tuple[Any, ...]:
    weights = [packed(d, "Q8_0", rows, 64) for rows in (128, 64, 64)]
    table, sequences = np.array([[1, 0, 2]], np.int32), np.zeros(tokens, np.int32)
    positions = np.arange(tokens, dtype=np.int32)
    return d.normal(tokens, 64), *weights, _slots(table[0], positions), table, sequences, positions


def _layer(precision: Any, x: Any, wq: Any, wk: Any, wv: Any, slots: Any, *where: Any) -> Any:
    cache = nn.KVCache(
        3, _PAGE, 2, 32, dtype="f2" if precision == "fast" else "f4", device=x.device
    )
    rotation, h = nn.rotary(where[-1], _frequencies(16), interleaved=True), nn.rms_norm(x)
    q, k, v = (nn.linear(h, w, precision=precision).reshape(len(x), -1, 32) for w in (wq, wk, wv))
    q = nn.rope(q, rotation)
    cache.write(slots, nn.rope(k, rotation), v)
    return nn.paged_attention(q, cache, *where, precision=precision)


def _layer_reference(x: Any, wq: Any, wk: Any, wv: Any, *where: Any) -> Any:
    q, k, v = ((rms_norm(x) @ w.T).reshape(len(x), -1, 32) for w in (wq, wk, wv))
    q, k = (rope(a, where[-1], 16, True) for a in (q, k))
    return np.stack([attention(q[t], k[: t + 1], v[: t + 1]) for t in range(len(x))])


_BATCHES = {
    "decode": [(200, 1)],
    "decode of three": [(0, 1), (64, 1), (130, 1)],
    "prefill": [(0, 70)],
    "mixed": [(100, 13), (5, 1), (0, 22)],
}

CASES = [
    *(
        Case(
            "rope",
            f"{'interleaved' if interleaved else 'halves'}, {pairs} pairs of 24 channels",
            lambda d: (d.normal(2, 5, 3, 24), d.integers(-9, 2_000_000, 5)),
            partial(_rope, pairs=pairs, interleaved=interleaved),
            partial(rope, pairs=pairs, interleaved=interleaved),
            tier=Tier.DEFAULT if interleaved == (pairs == 12) else Tier.FULL,
        )
        for interleaved in (True, False)
        for pairs in (12, 5)
    ),
    *(
        _attention_case(label, lengths, heads, precision, Tier.DEFAULT if usual else Tier.FULL)
        for label, lengths in _BATCHES.items()
        for heads in ((6, 2, 64), (8, 2, 128), (2, 2, 80), (12, 1, 24), (2, 1, 256))
        for precision in ("fast", "exact")
        for usual in [heads[0] == 6 and label in ("decode", "mixed") and precision == "fast"]
    ),
    _attention_case("decode", _BATCHES["decode"], (4, 2, 32), "exact", Tier.DEFAULT, window=50),
    _attention_case("mixed", _BATCHES["mixed"], (4, 2, 32), "exact", Tier.FULL, window=50),
    _attention_case("mixed", _BATCHES["mixed"], (4, 2, 32), "fast", Tier.FULL, window=7),
    _attention_case("long decode", [(5000, 1)], (8, 2, 128), "fast", Tier.FULL),
    *(
        Case(
            "fusion",
            f"norm, projections, rope, cache write and attention, {tokens} tokens, {precision}",
            partial(_layer_inputs, tokens),
            partial(_layer, precision),
            _layer_reference,
            limit=1e-3 if precision == "fast" else 1e-10,  # softmax magnifies rounded scores
            launches=7,
            tier=Tier.DEFAULT if precision == "fast" else Tier.FULL,
        )
        for tokens in (1, 70)
        for precision in ("fast", "exact")
    ),
]
