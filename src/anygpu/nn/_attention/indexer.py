"""The scores by which sparse attention chooses its keys."""

from __future__ import annotations

import math

from anygpu._array import dtypes, elementwise
from anygpu._array.array import Array, allocate
from anygpu._array.creation import as_term
from anygpu._array.matmul import matmul
from anygpu._array.reduction import sum as summed
from anygpu._array.terms import Call, Input, Output, Term
from anygpu.lang import select
from anygpu.nn._attention.options import check_mask, checked_device, decoded, masked, unpacked
from anygpu.nn._checking import check_floats
from anygpu.quant import PackedArray

MOST_PRODUCTS = 16 << 20  # at one time


def _weighted(product: float, weight: float) -> float:
    return select(product < 0.0, 0.0, product) * weight


def lightning_indexer(
    q: Array, k: Array | PackedArray, weights: Array, mask: Array | None = None
) -> Array:
    """`sum(weights[t, h] * relu(q[t, h] @ k[l]) for h in heads) + mask[t, l]`, as float32.

    `q` is (..., queries, heads, d), `k` is (..., keys, d) and `weights` is (..., queries, heads).
    Where a boolean `mask` is False, the score is minus infinity.
    """
    name = "lightning_indexer"
    check_floats(name, q=q, k=unpacked(k), weights=weights)
    if (
        q.ndim < 3
        or weights.shape != q.shape[:-1]
        or k.shape != (*q.shape[:-3], *k.shape[-2:-1], q.shape[-1])
        or len(k.shape) < 2
    ):
        raise ValueError(
            f"{name}: q, k and weights of shapes {q.shape}, {k.shape} and {weights.shape} are not "
            "(..., queries, heads, d), (..., keys, d) and (..., queries, heads)"
        )
    *batch, count, heads, size = q.shape
    length = k.shape[-2]
    mask = check_mask(name, mask, (*batch, count, length))
    device = checked_device(name, q, k, weights, mask)
    result = allocate((*batch, count, length), dtypes.float32, device)
    keys = decoded(k).astype(dtypes.float32, copy=False).mT
    step = max(1, MOST_PRODUCTS // max(1, math.prod(batch) * heads * length))
    for first in range(0, count if result.size else 0, step):
        own, taken = slice(first, first + step), min(step, count - first)
        rows = q[..., own, :, :].astype(dtypes.float32, copy=False)
        shape = (*batch, taken, heads, length)
        products = matmul(rows.reshape(*batch, taken * heads, size), keys).reshape(shape)
        factors = as_term(weights[..., own, :, None], shape, dtypes.float32, device)
        each = Call(_weighted, (Input(products), factors), dtypes.float32)
        scores: Term = Input(summed(elementwise.evaluate(name, each, shape, device), axis=-2))
        if mask is not None:
            scores = masked(scores, mask[..., own, :])
        elementwise.write(name, Output(result[..., own, :], scores))
    return result
