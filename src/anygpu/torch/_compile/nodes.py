"""What PyTorch recorded about the nodes of a graph."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from anygpu.torch._aten.memory_order import Order, order_of


def example(value: Any) -> Any:
    """For a node, a tensor without values, a size or a tuple of them. Anything else stays."""
    return value.meta.get("val") if isinstance(value, Node) else value


def example_tensors(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


def traced_order(node: Node) -> Order:
    """How PyTorch would lay the result out."""
    return order_of([s if isinstance(s, int) else s.node.hint for s in example(node).stride()])


def operator_name(node: Node) -> str:
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def is_pure(node: Node) -> bool:
    """Whether it may be computed once for all calls. Others' operators may do anything."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        seeded = torch.Tag.nondeterministic_seeded in target.tags
        return target.namespace in ("aten", "prims") and not seeded and bool(node.users)
    return not isinstance(target, torch._ops.HigherOrderOperator)
