"""How PyTorch lowers a graph for us: to core ATen, except for what we run as one operator."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.nn import functional

from anygpu.torch._aten import OPERATORS

aten = torch.ops.aten

_OURS = {operator for operator, mapping in OPERATORS.items() if not mapping.eager_only}


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    _: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """One factor and one addend for each channel, which a convolution can then take over."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(var.to(wide) + eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    scale, shift = (each.view(-1, *[1] * (x.ndim - 2)) for each in (scale, shift))
    return (x * scale + shift).to(x.dtype), x.new_empty(0), x.new_empty(0)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` calls in inference. Any mask that is not zero hides a key."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (
        torch.unflatten(functional.linear(*p), -1, (heads, -1)).transpose(1, 2) for p in parts
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask) == 0
    mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
    weights = None
    if need_weights:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        weights = weights.mean(1) if average_attn_weights else weights
    return functional.linear(mixed, out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    projections, (gelu, norm_first, eps), norms = rest[:4], rest[4:7], (rest[7:9], rest[9:11])
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments: Any = x, x, x, width, heads, *projections, mask, False, False, mask_type
        return _multi_head_attention(*arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *rest[11:13])
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *rest[13:15])

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


@functools.cache
def decompositions() -> dict[Any, Any]:
    table = dict(torch.export.default_decompositions().materialize())
    table |= get_decompositions([aten._native_batch_norm_legit.no_stats, aten.round.decimals])
    table |= {
        aten._native_batch_norm_legit_no_training.default: _batch_norm,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
    return {operator: function for operator, function in table.items() if operator not in _OURS}


def keeping_ours_whole() -> AbstractContextManager[Any]:
    """The dispatcher itself breaks up composite operators, whatever the table says.

    `torch.export` turns that off for those that are not in the table; so does this.
    """
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    kept = [operator for operator in _OURS if operator.has_kernel_for_dispatch_key(composite)]
    return _override_composite_implicit_decomp(dict.fromkeys(kept, _special_op_to_preserve_cia))


@contextmanager
def without_onednn() -> Iterator[None]:
    """Or an LSTM would be lowered to one operator of that library, rather than to products."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)
