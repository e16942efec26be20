"""Pytrees: arrays in nested tuples, lists, dicts, dataclasses and classes that you register."""

from anygpu._core.pytree import flatten as tree_flatten
from anygpu._core.pytree import (
    register_pytree_node,
    register_pytree_node_class,
    tree_leaves,
    tree_map,
)
from anygpu._core.pytree import unflatten as tree_unflatten

__all__ = [
    "register_pytree_node",
    "register_pytree_node_class",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]
