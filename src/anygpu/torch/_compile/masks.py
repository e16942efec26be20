"""Attention masks that are the same in every call, and that the kernel can do without."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

_NAMES = ("attn_mask", "dropout_p", "is_causal")


def _visible(mask: Tensor) -> Tensor | None:
    """None for a mask that adds anything but zero and minus infinity."""
    distinct = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    if mask.dtype == torch.bool:
        return distinct
    return distinct == 0 if ((distinct == 0) | distinct.isneginf()).all() else None


def _is_causal(visible: Tensor) -> bool:
    square = visible.ndim > 1 and visible.shape[-1] == visible.shape[-2] > 1
    return square and torch.equal(visible, torch.ones_like(visible).tril())


def without_plain_mask(node: Node, known: Callable[[Node], Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of `scaled_dot_product_attention`, less a mask that is causal or hides nothing.

    `known` gives a node's tensor if it has one on the host, and else its array.
    """
    operands, keywords = node.args[:3], dict(zip(_NAMES, node.args[3:], strict=False))
    keywords |= node.kwargs
    source = keywords.get("attn_mask")
    mask = known(source) if isinstance(source, Node) else None
    visible = _visible(mask) if isinstance(mask, Tensor) else None
    if visible is not None:
        if visible.all():
            keywords["attn_mask"] = None
        elif _is_causal(visible):
            keywords |= {"attn_mask": None, "is_causal": True}
    return operands, keywords
