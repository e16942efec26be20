"""Prologues and epilogues: an elementwise expression, evaluated inside any operator's kernel.

A kernel sees its operand as rows and columns. A `Reader` computes the values at a place, and a
`Writer` finishes the kernel's results and stores them. Both handle any strides.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Input, Number, Output, Result, Term
from anygpu._core.array import Array
from anygpu._core.complexes import Complex, ComplexElement
from anygpu._core.dtypes import ELEMENT, float32
from anygpu._core.layout import Shape, merge_axes
from anygpu.lang import Buffer, Const, Vector, bitcast, checked_index, helper, i32, struct, u32, u64
from anygpu.lang._types import ELEMENTS, Element

WIDEST = 4  # elements that a reader or writer moves at once
_GENERAL_AXES = 4


def _unravel(index: int, inner_extents: Sequence[int]) -> list[int]:
    coordinates = []
    for extent in reversed(inner_extents):
        rest = i32(u32(index) // u32(extent))
        coordinates.append(i32(u32(index) % u32(extent)))
        index = rest
    return [index, *reversed(coordinates)]


@struct
class Strided:
    """An array's place in memory. Zeros are None, so that they cost no parameter."""

    data: Buffer[Any]
    origin: i32 | None
    strides: tuple[i32 | None, ...]
    contiguous: Const[bool]  # along the last axis, whose stride is then left out
    aligned: Const[int]  # how many elements one access may move

    def index(self, coordinates: Sequence[int]) -> int:
        total = coordinates[-1] if self.contiguous else 0
        for coordinate, stride in zip(coordinates, self.strides, strict=False):
            if stride is not None:
                total += coordinate * stride
        return total if self.origin is None else total + self.origin

    def _runs(self, coordinates: Sequence[int], count: int) -> list[tuple[int, int]]:
        start, run = self.index(coordinates), min(count, self.aligned)
        step = 1 if self.contiguous else self.strides[-1]
        return [(start if step is None else start + i * step, run) for i in range(0, count, run)]

    def load(self, coordinates: Sequence[int], count: int) -> list[Any]:
        if not self.contiguous and self.strides[-1] is None:
            return self._read(self.index(coordinates), 1) * count
        runs = self._runs(coordinates, count)
        return [value for start, run in runs for value in self._read(start, run)]

    def store(self, coordinates: Sequence[int], values: Sequence[Any]) -> None:
        for part, (start, run) in enumerate(self._runs(coordinates, len(values))):
            self._write(start, values[part * run : (part + 1) * run])

    def _read(self, start: int, count: int) -> list[Any]:
        element: Any = self.data.element
        if not isinstance(element, ComplexElement):
            return list(self.data.load(start, count))
        parts = self.data.view(cast(Any, element.part)).load(2 * start, 2 * count)
        return [Complex(parts[2 * i], parts[2 * i + 1]) for i in range(count)]

    def _write(self, start: int, values: Sequence[Any]) -> None:
        element: Any = self.data.element
        if isinstance(element, ComplexElement):
            parts = [part for value in values for part in element(value)]
            self.data.view(cast(Any, element.part)).store(2 * start, parts)
        else:
            self.data.store(start, values)


def as_buffer(array: Array | None) -> Any:
    """For a struct's field, which holds an array on the host and a `Buffer` in the kernel."""
    return array


def strided(array: Array, strides: Sequence[int] | None = None) -> Strided:
    """`strides` replaces the array's own where its axes have been merged."""
    *outer, last = array._layout.strides if strides is None else strides
    low, offset = array._layout.bounds[0], array._layout.offset
    contiguous = last == 1
    kept = tuple(stride or None for stride in (outer if contiguous else [*outer, last]))
    aligned = math.gcd(16 // array.dtype.itemsize, low, offset, *outer) if contiguous else 1
    return Strided(as_buffer(array), offset - low or None, kept, contiguous, aligned)


class Loaded(NamedTuple):
    """Stands in for a `Strided` whose needed elements are already in registers."""

    values: list[Any]

    def load(self, coordinates: Sequence[int], count: int) -> list[Any]:
        return self.values


@struct
class Formula:
    """A term, compiled: each step is a leaf, or a function of earlier steps."""

    words: tuple[u32, ...]  # first, where the launch cache expects them
    steps: Const[tuple[tuple[Any, ...], ...]]
    arrays: tuple[Strided, ...]
    row_extents: tuple[i32, ...]  # all but the outermost
    column_extents: Const[tuple[int, ...]]  # likewise; compiled in, to keep division cheap
    width: Const[int]  # this many neighbouring columns never straddle an axis

    def evaluate(
        self, row: int, column: int, count: int, results: Sequence[Any], partners: Sequence[Any]
    ) -> list[Any]:
        rows = _unravel(row, self.row_extents)
        done: list[list[Any]] = []
        for kind, what, detail, element in self.steps:
            if kind == "call":
                items = zip(*(done[operand] for operand in detail), strict=True)
                values = [element(what(*item)) for item in items]
            elif kind == "number":
                values = [self._number(what, element)] * count
            elif kind == "result":
                values = [element(v) for v in (partners if detail else results)[what]]
            else:
                values = self._input(what, detail, rows, column, count)
                if detail and count > 1:
                    values = [values[i ^ 1] for i in range(count)]
            done.append(values)
        return done[-1]

    def _input(
        self, which: int, swapped: bool, rows: list[int], column: int, count: int
    ) -> list[Any]:
        start = column ^ 1 if swapped and count == 1 else column
        return self.arrays[which].load(rows + _unravel(start, self.column_extents), count)

    def preloaded(self, row: int, column: int, count: int = 1) -> Formula:
        rows = _unravel(row, self.row_extents)
        inputs = [(which, swapped) for kind, which, swapped, _ in self.steps if kind == "input"]
        arrays: Any = [Loaded(self._input(*step, rows, column, count)) for step in inputs]
        return replace(self, arrays=arrays)

    def _number(self, first: int, element: Element | ComplexElement) -> Any:
        if isinstance(element, ComplexElement):
            second = first + element.stored.size // 4
            return Complex(self._number(first, element.part), self._number(second, element.part))
        word: Any = self.words[first]
        if element.loaded.size == 8:
            word = u64(word) | u64(self.words[first + 1]) << 32
        if element.name == "boolean":
            return word != 0
        return bitcast(word, _LOADED[element])


_LOADED: dict[Element, Any] = {
    element: next(e for e in ELEMENTS.values() if e.stored is element.loaded)
    for element in ELEMENTS.values()
    if element.name != "boolean"
}


@struct
class Reader:
    formula: Formula

    def load(self, row: int, column: int, count: int = 1) -> Vector[Any]:
        """`count` neighbouring values, a power of two that divides `column`."""
        run = min(count, self.formula.width)
        parts = (self.formula.evaluate(row, column + i, run, (), ()) for i in range(0, count, run))
        return Vector(value for part in parts for value in part)


@struct
class Writer:
    formula: Formula
    destination: Strided
    rows: Strided | None
    slot_extents: tuple[i32, ...]  # with `rows`: the axes that they count through
    # With `rows`, where several of the kernel's rows make one of those: how many, and how long.
    folded: tuple[i32, ...] = ()

    @property
    def needs_partners(self) -> bool:
        """Whether storing a single column also takes the results of column ^ 1."""
        return any(kind == "result" and swapped for kind, _, swapped, _ in self.formula.steps)

    def preloaded(self, row: int, column: int, count: int = 1) -> Writer:
        """A writer for this one place, whose loads start now and so cost no wait at the end."""
        if count > self.formula.width:
            return self
        row, column = self._unfolded(row, column)
        rows: Any = self.rows and Loaded(self.rows.load([row], 1))
        return replace(self, formula=self.formula.preloaded(row, column, count), rows=rows)

    def _unfolded(self, row: int, column: int) -> tuple[int, int]:
        if not self.folded:
            return row, column
        row, within = _unravel(row, self.folded[:1])
        return row, column + within * self.folded[1]

    def store(
        self, row: int, column: int, *results: Vector[Any], partners: Sequence[Any] = ()
    ) -> None:
        """Finish and write neighbouring columns. Each result is a vector of their values."""
        self.store_run(row, column, len(results[0]), results, partners)

    @helper
    def store_run(
        self, row: int, column: int, count: int, results: Sequence[Any], partners: Sequence[Any]
    ) -> None:
        row, column = self._unfolded(row, column)
        what = (row, column, count, results, partners)
        if self.rows is None:
            self._store_at(_unravel(row, self.formula.row_extents), *what)
        else:
            slot = checked_index(self.rows.load([row], 1)[0], math.prod(self.slot_extents), -1)
            if slot >= 0:
                self._store_at(_unravel(slot, self.slot_extents[1:]), *what)

    def _store_at(
        self,
        rows: list[int],
        row: int,
        column: int,
        count: int,
        results: Sequence[Any],
        partners: Sequence[Any],
    ) -> None:
        formula = self.formula
        run = min(count, formula.width)
        for first in range(0, count, run):
            own = [[result[first + i] for i in range(run)] for result in results]
            other = [[r[(first + i) ^ 1] for i in range(run)] for r in results if count > 1]
            values = formula.evaluate(row, column + first, run, own, other or partners)
            self.destination.store(rows + _unravel(column + first, formula.column_extents), values)


def row_axes(shape: Shape, rows: int) -> int | None:
    """How many leading axes make up `rows` rows, if some do."""
    return next((k for k in range(len(shape) + 1) if math.prod(shape[:k]) == rows), None)


def number_bytes(number: Number) -> bytes:
    """As it goes among a kernel's parameters, in whole words."""
    element = ELEMENT[number.dtype]
    with np.errstate(over="ignore"):
        value = np.array([number.value], number.dtype)
    if element.stored.size < 4:
        value = value.astype(float32 if element.loaded.is_float else np.int32)
    return value.tobytes()


def _merged(shape: Shape, strides: list[Shape]) -> tuple[list[int], list[list[int]]]:
    extents, merged = merge_axes(shape, strides)
    return (extents, merged) if extents else ([1], [[0] for _ in strides])


def _steps(term: Term) -> tuple[tuple[int, ...], tuple[tuple[Any, ...], ...], list[Array]]:
    """A formula's words and steps, and the arrays that it reads."""
    steps: dict[tuple[Any, ...], int] = {}
    numbered: dict[Term, int] = {}
    arrays: dict[Hashable, Array] = {}
    words: list[int] = []
    for node in terms.nodes(term):
        step: tuple[Any, ...]
        if isinstance(node, Call):
            operands = tuple(numbered[operand] for operand in node.operands)
            step = ("call", node.function, operands, ELEMENT[node.dtype])
        elif isinstance(node, Input):
            arrays.setdefault(key := (node.array._identity(), node.swapped), node.array)
            step = ("input", list(arrays).index(key), node.swapped, None)
        elif isinstance(node, Result):
            step = ("result", node.index, node.swapped, ELEMENT[node.dtype])
        else:
            step = ("number", len(words), None, ELEMENT[node.dtype])
            words += memoryview(number_bytes(node)).cast("I")
        numbered[node] = steps.setdefault(step, len(steps))
    return tuple(words), tuple(steps), list(arrays.values())


def _compile(
    term: Term, shape: Shape, split: int, extra: Sequence[Shape] = ()
) -> tuple[Formula, list[tuple[list[int], list[int]]]]:
    """The formula, and the row and column strides that `extra` arrays have in its axes."""
    words, steps, arrays = _steps(term)
    strides = [array._layout.strides for array in arrays] + list(extra)
    row_extents, by_row = _merged(shape[:split], [s[:split] for s in strides])
    column_extents, by_column = _merged(shape[split:], [s[split:] for s in strides])
    placed = list(zip(by_row, by_column, strict=True))
    formula = Formula(
        words,
        steps,
        tuple(strided(a, r + c) for a, (r, c) in zip(arrays, placed, strict=False)),
        tuple(row_extents[1:]),
        tuple(column_extents[1:]),
        math.gcd(WIDEST, *column_extents[1:][-1:]),
    )
    return formula, placed[len(arrays) :]


def reader(term: Term, shape: Shape, split: int) -> Reader:
    """For a term of this shape, whose first `split` axes are the kernel's rows."""
    return Reader(_compile(term, shape, split)[0])


def general_writer(output: Output) -> Writer | None:
    """One whose kernel serves any shape and strides, if they merge to four axes or fewer.

    Each element is a row of one column.
    """
    words, steps, arrays = _steps(output.term)
    arrays.append(output.array)
    extents, merged = merge_axes(output.shape, [array._layout.strides for array in arrays])
    spare = _GENERAL_AXES - len(extents)
    if spare < 0:
        return None
    *inputs, destination = (
        Strided(
            as_buffer(a),
            a._layout.offset - a._layout.bounds[0],
            (*[0] * spare, *strides, None),
            False,
            1,
        )
        for a, strides in zip(arrays, merged, strict=True)
    )
    formula = Formula(words, steps, tuple(inputs), (*[1] * spare, *extents)[1:], (), 1)
    return Writer(formula, destination, None, ())


def writer(output: Output, split: int) -> Writer:
    array, rows = output.array, output.rows
    strides = array._layout.strides
    if rows is None:
        formula, ((by_row, by_column),) = _compile(output.term, output.shape, split, [strides])
        return Writer(formula, strided(array, by_row + by_column), None, ())
    axes = output.row_axes
    formula, ((_, by_column),) = _compile(output.term, output.shape, 1, [(0, *strides[axes:])])
    destination = strided(array, [*strides[:axes], *by_column])
    folded = math.prod(output.shape[1:split]), math.prod(output.shape[split:])
    return Writer(formula, destination, strided(rows), array.shape[:axes], folded * (split > 1))
