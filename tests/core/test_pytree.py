"""Pytrees are taken apart and rebuilt without loss."""

import dataclasses
from collections import OrderedDict, defaultdict
from typing import NamedTuple

import pytest

from anygpu.tree_util import (
    register_pytree_node,
    register_pytree_node_class,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    weight: int
    name: str = dataclasses.field(default="layer", metadata={"static": True})


@dataclasses.dataclass
class Doubled:
    value: int

    def __post_init__(self):
        self.value *= 2
        self.extra = self.value + 1


@register_pytree_node_class
class Labelled:
    def __init__(self, value, label):
        self.value, self.label = value, label

    def __eq__(self, other):
        return vars(self) == vars(other)

    def tree_flatten(self):
        return (self.value,), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


@pytest.mark.parametrize(
    ("tree", "leaves"),
    [
        (1, [1]),
        (None, []),
        ((1, [2, None, {"b": 3, "a": 4}], ()), [1, 2, 3, 4]),
        (OrderedDict(b=1, a=Point(2, 3)), [1, 2, 3]),
        (defaultdict(list, a=[1]), [1]),
        (Layer(1, "first"), [1]),
        (Doubled(1), [2, 3]),
        ([Labelled((1, 2), "pair")], [1, 2]),
    ],
)
def test_a_tree_is_rebuilt_from_its_leaves(tree, leaves):
    found, structure = tree_flatten(tree)
    assert found == leaves
    rebuilt = tree_unflatten(structure, found)
    assert rebuilt == tree and repr(type(rebuilt)) == repr(type(tree))
    assert {structure: 1}[tree_flatten(rebuilt)[1]] == 1
    assert tree_leaves(tree_map(lambda a, b: a + b, tree, tree)) == [2 * x for x in leaves]


def test_static_data_is_part_of_the_structure():
    assert tree_flatten(Layer(1, "a"))[1] == tree_flatten(Layer(2, "a"))[1]
    assert tree_flatten(Layer(1, "a"))[1] != tree_flatten(Layer(1, "b"))[1]


def test_dicts_are_matched_by_key():
    assert tree_map(lambda a, b: a - b, {"a": 5, "b": 7}, {"b": 1, "a": 2}) == {"a": 3, "b": 6}


def test_is_leaf_stops_the_descent():
    assert tree_map(len, [(1, 2), (3,)], is_leaf=lambda node: type(node) is tuple) == [2, 1]


@pytest.mark.parametrize("other", [[1], (1, {"a": 2}), [1, {"b": 2}], [1, 2]])
def test_trees_that_differ_are_refused(other):
    with pytest.raises(ValueError, match="differ in structure"):
        tree_map(max, [1, {"a": 2}], other)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="has 2 leaves, not 3"):
        tree_unflatten(tree_flatten((1, 2))[1], [1, 2, 3])
    with pytest.raises(ValueError, match="list is a container already"):
        register_pytree_node(list, None, None)
