"""The gradients of the experts' products and biases."""

from __future__ import annotations

from typing import Any

from anygpu._autodiff.primitive import primitive
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._numpy.joining import stack, tile
from anygpu._ops.index.tallies import fold_into
from anygpu._ops.map.arithmetic import where
from anygpu._ops.map.creation import zeros
from anygpu.nn._experts import operator
from anygpu.quant._packed_array import PackedArray


def _product_gradients(
    gradient: Array, _: Array, x: Array, weight: Array | PackedArray, ids: Array, *rest: Any
) -> tuple[Any, ...]:
    rows = x[:, None] if x.ndim == 2 else x
    (tokens, slots), (own, width) = ids.shape, rows.shape[1:]

    def of_x() -> Array:
        matrices = weight.dequantize() if isinstance(weight, PackedArray) else weight
        each = matmul_id(gradient, matrices.mT.copy(), ids)
        return each.reshape(tokens, slots // own, own, width).sum(1).reshape(x.shape)

    def of_weight() -> Array:
        inputs = tile(rows, (slots // own, 1)).reshape(ids.size, width)
        seeds = gradient.reshape(ids.size, gradient.shape[-1])
        chosen = (where(ids.reshape(-1, 1) == at, seeds, 0) for at in range(weight.shape[0]))
        return stack([seeds.T @ inputs for seeds in chosen])

    return of_x, of_weight


def _bias_gradients(
    gradient: Array, _: Array, x: Array, bias: Array, ids: Array
) -> tuple[Any, ...]:
    def of_bias() -> Array:
        totals = zeros(bias.shape, dtypes.widened(bias.dtype), device=bias.device)
        keys = ids.reshape(-1).astype(dtypes.int32, copy=False)
        fold_into(totals, "sum", keys, gradient.reshape(ids.size, bias.shape[1]))
        return totals

    return gradient, of_bias


matmul_id = primitive(_product_gradients)(operator.matmul_id)
add_id = primitive(_bias_gradients)(operator.add_id)
