"""Pytrees: nested containers, taken apart into their leaves and put together again."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Container(NamedTuple):
    """How one class is split into children and hashable static data, and rebuilt from those."""

    split: Callable[[Any], tuple[Iterable[Any], Hashable]]
    build: Callable[[Any, Sequence[Any]], Any]


class Structure(NamedTuple):
    """A tree without its leaves. The `kind` of a leaf is None."""

    kind: type | None
    static: Hashable
    children: tuple[Structure, ...]

    def __str__(self) -> str:
        if self.kind is None:
            return "*"
        static = "" if self.static is None else f"[{self.static}]"
        return f"{self.kind.__name__}{static}({', '.join(map(str, self.children))})"


LEAF = Structure(None, None, ())


def _sequence(build: Callable[[Sequence[Any]], Any]) -> Container:
    return Container(lambda node: (node, None), lambda _, items: build(items))


def _mapping(kind: Any) -> Container:
    return Container(
        lambda node: (node.values(), tuple(node)),
        lambda keys, items: kind(zip(keys, items, strict=True)),
    )


def _dataclass(kind: Any) -> Container:
    """Rebuilt without `__init__`, so that `__post_init__` does not act on the values twice."""
    fields = dataclasses.fields(kind)
    static = {field.name for field in fields if field.metadata.get("static")}

    def split(node: Any) -> tuple[Iterable[Any], Hashable]:
        values = {f.name: getattr(node, f.name) for f in fields if hasattr(node, f.name)}
        values.update(getattr(node, "__dict__", ()))
        fixed = tuple((name, values.pop(name)) for name in list(values) if name in static)
        return values.values(), (tuple(values), fixed)

    def build(data: Any, items: Sequence[Any]) -> Any:
        node = object.__new__(kind)
        for name, value in (*zip(data[0], items, strict=True), *data[1]):
            object.__setattr__(node, name, value)
        return node

    return Container(split, build)


_containers: dict[type, Container | None] = {
    type(None): Container(lambda _: ((), None), lambda _, items: None),
    tuple: _sequence(tuple),
    list: _sequence(list),
    dict: _mapping(dict),
    OrderedDict: _mapping(OrderedDict),
    defaultdict: Container(
        lambda node: (node.values(), (node.default_factory, tuple(node))),
        lambda data, items: defaultdict(data[0], zip(data[1], items, strict=True)),
    ),
}


def container(kind: type) -> Container | None:
    """How instances of `kind` are taken apart, or None if they are leaves."""
    if kind not in _containers:
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            _containers[kind] = _sequence(kind._make)
        else:
            _containers[kind] = _dataclass(kind) if dataclasses.is_dataclass(kind) else None
    return _containers[kind]


def register_pytree_node(
    nodetype: type[T],
    flatten_func: Callable[[T], tuple[Iterable[Any], Hashable]],
    unflatten_func: Callable[[Any, Sequence[Any]], T],
) -> None:
    """Make a class a container: `flatten_func(node)` gives its children and hashable static data,
    and `unflatten_func(static, children)` builds it again."""
    if not isinstance(nodetype, type):
        raise TypeError(f"register_pytree_node takes a class, not {type(nodetype).__name__}")
    if nodetype.__module__ in ("builtins", "collections") and container(nodetype):
        raise ValueError(f"{nodetype.__name__} is a container already")
    _containers[nodetype] = Container(flatten_func, unflatten_func)


def register_pytree_node_class(cls: type[T]) -> type[T]:
    """Register a class that has `tree_flatten(self)` and the class method
    `tree_unflatten(static, children)`. A decorator."""
    methods: Any = cls
    register_pytree_node(cls, methods.tree_flatten, methods.tree_unflatten)
    return cls


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` in order, and its hashable structure. None has no leaves."""
    leaves: list[Any] = []

    def visit(node: Any) -> Structure:
        found = container(type(node))
        if found is None or (is_leaf is not None and is_leaf(node)):
            leaves.append(node)
            return LEAF
        children, static = found.split(node)
        return Structure(type(node), static, tuple([visit(child) for child in children]))

    return leaves, visit(tree)


def _leaf_count(structure: Structure) -> int:
    return 1 if structure.kind is None else sum(map(_leaf_count, structure.children))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure.kind is None:
        return next(leaves)
    found = _containers[structure.kind]
    assert found is not None
    return found.build(structure.static, [_build(child, leaves) for child in structure.children])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree of that structure with these leaves."""
    items = list(leaves)
    if len(items) != _leaf_count(structure):
        raise ValueError(f"{structure} has {_leaf_count(structure)} leaves, not {len(items)}")
    return _build(structure, iter(items))


def flatten_like(structure: Structure, tree: Any) -> list[Any]:
    """What `tree` has in the places of the leaves of `structure`. Dicts are matched by key."""
    if structure.kind is None:
        return [tree]
    found = _containers[structure.kind]
    assert found is not None
    if type(tree) is structure.kind:
        items, static = found.split(tree)
        keys: Any = structure.static
        if type(tree) is dict and tree.keys() == set(keys):
            items, static = [tree[key] for key in keys], keys
        children = list(items)
        if static == structure.static and len(children) == len(structure.children):
            pairs = zip(structure.children, children, strict=True)
            return [leaf for part, child in pairs for leaf in flatten_like(part, child)]
    raise ValueError(f"the trees differ in structure: {structure} and {flatten(tree)[1]}")


def tree_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of `tree`, in order."""
    return flatten(tree, is_leaf)[0]


def tree_map(
    f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A tree like `tree`, of `f` applied to each leaf and to its counterparts in `rest`."""
    leaves, structure = flatten(tree, is_leaf)
    others = [flatten_like(structure, other) for other in rest]
    return _build(structure, iter([f(*group) for group in zip(leaves, *others, strict=True)]))
