"""Attention as one operator, where PyTorch would build it from products and a softmax."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from anygpu.torch._aten import OPERATORS
from anygpu.torch._device.fusing import Fused
from anygpu.torch._device.kernels import COMPOSITES, kernel
from anygpu.torch._device.mapped import Mapped
from anygpu.torch._device.tensors import is_ours

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_MOST_SCORES = 32 << 20  # that the backward pass holds at once


def _laid_out(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    """Tokens before heads, as the kernel writes them and the next layer wants them."""
    batch, heads, count, _ = q.shape  # type: ignore[assignment]
    return q.new_empty(batch, count, heads, v.shape[-1]).transpose(1, 2)


def _gradients(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """The weights are computed again, so the forward pass keeps nothing of their size."""
    sharing = q.shape[1] // k.shape[1]
    keys, values = (x.repeat_interleave(sharing, 1) if sharing > 1 else x for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ keys.mT.to(wide) * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch.ops.aten._safe_softmax(scores, -1)
    of_weights = gradient @ values.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
    of_scores, weights = of_scores.to(q.dtype), weights.to(q.dtype)
    shared = of_scores.mT @ q, weights.mT @ gradient
    summed = (x.unflatten(1, (-1, sharing)).sum(2) if sharing > 1 else x for x in shared)
    return of_scores @ keys, *summed


_fused_gradients = Fused(_gradients)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[5:7]


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, mask = context.saved_tensors
    # A graph that is being traced, for `torch.compile` or a second derivative, must see each step.
    plain = type(gradient) is Tensor and not torch._is_functional_tensor(gradient)
    step = len(q)
    if plain:
        step = max(1, _MOST_SCORES // (q.shape[1] * q.shape[2] * k.shape[2]))
    function = _fused_gradients if plain and not torch.is_grad_enabled() else _gradients
    if not plain or step >= len(q):
        return *function(gradient, q, k, v, mask, *context.options), *[None] * 5
    masks = [None] * len(q) if mask is None else mask.expand(len(q), -1, -1, -1).split(step)
    parts = zip(*(x.split(step) for x in (gradient, q, k, v)), masks, strict=False)
    found = [function(*part, *context.options) for part in parts]
    return *map(torch.cat, zip(*found, strict=True)), *[None] * 5


def define(library: torch.library.Library) -> None:
    library.define(  # type: ignore[no-untyped-call]
        "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout, bool causal, "
        "float scale, bool grouped) -> Tensor"
    )
    ours = torch.ops.anygpu.attention.default
    torch.library.register_fake(ours, _laid_out, lib=library)
    torch.library.register_autograd(ours, _backward, setup_context=_keep, lib=library)
    library.impl(ours, Mapped(ours, OPERATORS[_ATTENTION]), "PrivateUse1")  # type: ignore[no-untyped-call]


def _is_usual(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    """Other calls go to PyTorch's definition, which also words the errors."""
    if not all(x.ndim == 4 and x.numel() and x.dtype == q.dtype and is_ours(x) for x in (q, k, v)):
        return False
    heads = q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1]
    fit = k.shape[:3] == v.shape[:3] and (len(q), q.shape[3]) == (len(k), k.shape[3]) and heads
    if mask is None or not fit:
        return fit and q.is_floating_point()
    scores = zip(reversed(mask.shape), (k.shape[2], *reversed(q.shape[:3])), strict=False)
    plain = mask.dtype in (torch.bool, q.dtype) and not mask.requires_grad and is_ours(mask)
    return plain and 2 <= mask.ndim <= 4 and all(n in (1, m) for n, m in scores)


@kernel("scaled_dot_product_attention", COMPOSITES)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    given = q, k, v, attn_mask, dropout_p, is_causal
    if (
        (is_causal and attn_mask is not None)
        or not _is_usual(q, k, v, attn_mask, enable_gqa)
        or OPERATORS[_ATTENTION].refuses([q.dtype], given, {})
    ):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return _ATTENTION._op_dk(composite, *given, scale=scale, enable_gqa=enable_gqa)
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    return torch.ops.anygpu.attention(*given, factor, enable_gqa)
