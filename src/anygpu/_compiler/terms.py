"""Elementwise expressions, as operators hold them before they are compiled into a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from anygpu._core.array import Array
from anygpu._core.dtypes import DType
from anygpu._core.layout import Layout, Shape
from anygpu._runtime.storage import Storage


@dataclass(frozen=True, eq=False, slots=True)
class Input:
    """An array in the expression's shape. `swapped` exchanges each pair along the last axis."""

    array: Array
    swapped: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Number:
    """A launch parameter, so that a new value compiles nothing."""

    value: complex
    dtype: DType


@dataclass(frozen=True, eq=False, slots=True)
class Result:
    """In an epilogue, one of the values that the kernel has just computed."""

    index: int
    dtype: DType
    swapped: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """A function of the kernel language. Its value is rounded to `dtype`, fused or not."""

    function: Callable[..., Any]
    operands: tuple[Term, ...]
    dtype: DType


Term: TypeAlias = Input | Number | Result | Call


def identity(value: Any) -> Any:
    return value


def dtype_of(term: Term) -> DType:
    return term.array.dtype if isinstance(term, Input) else term.dtype


def number(value: complex, dtype: DType) -> Number:
    """An integer that `dtype` cannot hold raises OverflowError."""
    return Number(np.array(value, dtype).item() if dtype.kind in "iub" else value, dtype)


def _is_nonzero(value: Any) -> Any:
    return value != 0.0


def converted(term: Term, dtype: DType) -> Term:
    own = dtype_of(term)
    if own == dtype:
        return term
    if own.kind != "c" or dtype.kind == "c":
        return Call(identity, (term,), dtype)
    if dtype.kind != "b":
        raise TypeError(f"{own} would lose its imaginary part as {dtype}; take `.real` first")
    return Call(_is_nonzero, (term,), dtype)


def nodes(term: Term) -> list[Term]:
    """Each distinct part once, operands before their calls."""
    order: dict[Term, None] = {}
    _visit(term, order)
    return list(order)


def _visit(node: Term, order: dict[Term, None]) -> None:
    # A closure that called itself would hold the arrays' memory until the next garbage collection.
    if node not in order:
        for operand in node.operands if isinstance(node, Call) else ():
            _visit(operand, order)
        order[node] = None


def inputs(term: Term) -> Iterator[Input]:
    return (node for node in nodes(term) if isinstance(node, Input))


def substituted(term: Term, change: Callable[[Input | Result], Term | None]) -> Term | None:
    """The expression with each input and result replaced; None if `change` refuses one."""
    done: dict[Term, Term] = {}
    for node in nodes(term):
        if isinstance(node, Call):
            done[node] = Call(node.function, tuple(done[o] for o in node.operands), node.dtype)
        elif isinstance(node, Number):
            done[node] = node
        elif (new := change(node)) is None:
            return None
        else:
            done[node] = new
    return done[term]


def relaid(term: Term, change: Callable[[Layout], Layout | None]) -> Term | None:
    """The expression with every input seen through another view; None if `change` refuses one."""

    def view(leaf: Input | Result) -> Term | None:
        if isinstance(leaf, Result):
            return leaf
        layout = change(leaf.array._layout)
        return None if layout is None else replace(leaf, array=leaf.array._view(layout))

    return substituted(term, view)


def viewed(term: Term, change: Callable[[Layout], Layout]) -> Term:
    """As `relaid`, for a change that always works."""
    changed = relaid(term, change)
    assert changed is not None
    return changed


def indexed(term: Term, key: Any) -> Term:
    return viewed(term, lambda layout: layout.indexed(key))


def has_swaps(term: Term) -> bool:
    return any(getattr(node, "swapped", False) for node in nodes(term))


def reshaped(term: Term, shape: Shape) -> Term | None:
    if has_swaps(term) and (not shape or shape[-1] % 2):
        return None
    return relaid(term, lambda layout: layout.reshaped(shape))


@dataclass(frozen=True, eq=False)
class Output:
    """Where a kernel's values go: `term` is computed, and written to `array`.

    With `rows`, the first axis of the term's shape goes to those rows of `array`. They count
    through its first `row_axes` axes, as the slots of a paged cache do.
    """

    array: Array
    term: Term
    rows: Array | None = None
    row_axes: int = 1

    @staticmethod
    def plain(array: Array) -> Output:
        return Output(array, Result(0, array.dtype))

    @property
    def shape(self) -> Shape:
        if self.rows is None:
            return self.array.shape
        return (self.rows.size, *self.array.shape[self.row_axes :])

    @property
    def fills_storage(self) -> bool:
        """Whether the storage is exactly these values, in order."""
        array = self.array
        return self.rows is None and array._layout.is_dense and array.nbytes == array._storage.size

    def reads(self) -> list[Storage]:
        indices = [] if self.rows is None else [self.rows._storage]
        return [leaf.array._storage for leaf in inputs(self.term)] + indices

    def buffer_count(self) -> int:
        return buffer_count(self.term) + (1 if self.rows is None else 3)


def storages(term: Term) -> list[Storage]:
    """One for each buffer that a kernel needs to compute the term."""
    views = {(leaf.array._identity(), leaf.swapped): leaf.array for leaf in inputs(term)}
    return [array._storage for array in views.values()]


def buffer_count(term: Term) -> int:
    return len(storages(term))
