"""Plain definitions of routing and of the experts. They serve float64 and gradients."""

from __future__ import annotations

import math

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._numpy.elementary import sqrt
from anygpu._numpy.joining import tile
from anygpu._numpy.numeric import clip
from anygpu._ops.index.along_axis import take_along_axis
from anygpu._ops.map.arithmetic import where
from anygpu._ops.sort.sorting import argsort, sort
from anygpu.nn._plain import softmax, softplus, wide
from anygpu.quant._packed_array import PackedArray
from anygpu.special import expit


def _chosen(table: Array, ids: Array) -> Array:
    """An id below -1 goes past the end, so that it raises as any other out of range does."""
    return table[where(ids < -1, len(table), ids.astype(dtypes.int32))]


def matmul_id(rows: Array, weight: Array | PackedArray, ids: Array) -> Array:
    inputs = tile(wide(rows), (ids.shape[1] // rows.shape[1], 1))
    products = (_chosen(wide(weight), ids) @ inputs[..., None])[..., 0]
    return where(ids[..., None] == -1, 0.0, products).astype(rows.dtype, copy=False)


def add_id(x: Array, bias: Array, ids: Array) -> Array:
    added = where(ids[..., None] == -1, 0.0, _chosen(wide(bias), ids))
    return (x + added).astype(x.dtype, copy=False)


def topk_moe(
    logits: Array,
    k: int,
    bias: Array | None,
    gate: str,
    bounds: tuple[float, float] | None,
    groups: int,
    groups_used: int,
) -> tuple[Array, Array]:
    """With `bounds`, the weights are divided by their sum, held within those."""
    gated = scores = wide(logits)
    if gate == "sqrt_softplus":
        gated = sqrt(softplus(scores))
    elif gate != "late_softmax":
        gated = softmax(scores) if gate == "softmax" else expit(scores)
    if bias is not None or groups_used < groups:  # else every gate keeps the logits' order
        scores = gated if bias is None else gated + bias
    if groups_used < groups:
        runs = scores.reshape(*scores.shape[:-1], groups, scores.shape[-1] // groups)
        ranks = argsort(argsort(sort(runs)[..., -2:].sum(-1), descending=True))
        scores = where(ranks[..., None] < groups_used, runs, -math.inf).reshape(scores.shape)
    ids = argsort(scores, descending=True)[..., :k]
    weights = take_along_axis(gated, ids, -1)
    if bounds is not None:
        weights = weights / clip(weights.sum(-1, keepdims=True), *bounds)
    return softmax(weights) if gate == "late_softmax" else weights, ids.astype(dtypes.int32)
