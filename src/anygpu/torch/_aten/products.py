"""Matrix products and attention."""

from __future__ import annotations

import functools
from typing import Any

import anygpu as ag
from anygpu import nn
from anygpu._core.array import Array
from anygpu.nn._attention.options import WIDEST_HEAD
from anygpu.torch._aten.scalars import wrapped
from anygpu.torch._aten.table import Limit, maps

product = functools.partial(maps, rounds=(0, 1), keeps_float16=True, takes_complex=True)
product("mm bmm matmul")(ag.matmul)


@product("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    result = x @ weight.T
    return result if bias is None else result + bias


@product("addmm", rounds=(1, 2))
def addmm(x: Array, mat1: Array, mat2: Array, beta: float = 1, alpha: float = 1) -> Array:
    beta, alpha = wrapped(beta, x.dtype), wrapped(alpha, x.dtype)
    result = mat1 @ mat2 if alpha == 1 else mat1 @ mat2 * alpha
    return result + (x if beta == 1 else x * beta) if beta else result


def _unusual(
    q: Any, k: Any, v: Any, attn_mask: Any = None, dropout_p: Any = 0, *_: Any, **__: Any
) -> Any:
    return dropout_p or max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD or not q.shape[-1]


@product(
    "scaled_dot_product_attention",
    rounds=(0, 1, 2),
    takes_complex=False,
    limit=Limit(f"with dropout, or heads of 0 or over {WIDEST_HEAD} channels", _unusual),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if not enable_gqa:
        batch = ag.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
        q, k, v = (ag.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    return nn.attention(q, k, v, attn_mask, causal=is_causal, scale=scale)
