"""`x[mask]` within a trace, where the number of selected elements is not known.

Elementwise work is done on all of `x`, and `y[mask] = ...` keeps the selected results.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from anygpu._compiler.outcome import Untraceable
from anygpu._compiler.terms import Call, Input, Number, Term
from anygpu._core.array import Array
from anygpu._core.operator import Operator, current_trace
from anygpu._ops.map.elementwise import Elementwise

_LOOK_BACK, _DEEPEST = 64, 6  # how far the making of a mask is followed


def _version(array: Array, later: Sequence[Operator]) -> Hashable:
    """Names the values that it had before the `later` operators, which end the trace."""
    trace, storage = current_trace(), array._storage
    assert trace is not None
    since = sum(list(each.writes()).count(storage) for each in later)
    return array._identity(), trace.write_counts[storage] - since


def _formula(array: Array, recent: Sequence[Operator], end: int, depth: int) -> Hashable:
    """How the values that it had at `recent[end]` were computed."""
    at = next((i for i in reversed(range(end)) if array._storage in recent[i].writes()), None)
    maker = None if at is None or depth > _DEEPEST else recent[at]
    if at is None or not isinstance(maker, Elementwise) or not maker.output.fills_storage:
        return _version(array, recent[end:])

    def of(term: Term) -> Hashable:
        if isinstance(term, Call):
            return term.function, term.dtype, *map(of, term.operands)
        if isinstance(term, Input):
            return term.swapped, _formula(term.array, recent, at, depth + 1)
        return (repr(term.value), term.dtype) if isinstance(term, Number) else term

    return array.dtype, array._layout, maker.output.shape, of(maker.output.term)


@dataclass(frozen=True)
class Mask:
    """Two masks are known to be equal if they are one array, or if one formula made both."""

    axis: int
    trailing: int  # how many axes follow those of the mask
    version: Hashable
    formula: Hashable

    @staticmethod
    def of(mask: Array, axis: int, trailing: int) -> Mask:
        trace = current_trace()
        assert trace is not None
        recent = trace.operators[-_LOOK_BACK:]
        return Mask(axis, trailing, _version(mask, ()), _formula(mask, recent, len(recent), 0))

    def matches(self, other: Mask) -> bool:
        is_equal = self.version == other.version or self.formula == other.formula
        return is_equal and (self.axis, self.trailing) == (other.axis, other.trailing)


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "indexing with a mask gives a shape that depends on the values, which `jit` cannot trace, "
        "except in `y[mask] = f(x[mask])` with one mask and an elementwise `f`; choose with "
        "`where`, or call it outside"
    )


def on_selected(function: Callable[..., Any], *operands: Any) -> Selected:
    """An elementwise function, of which one operand or more are `Selected`."""
    first = next(x for x in operands if type(x) is Selected)
    for x in operands:
        if type(x) is Selected:
            if not x.mask.matches(first.mask):
                refuse()
        elif not isinstance(x, int | float | complex | np.generic):
            # It must not reach the selected axis, whose length nobody knows.
            reach = (x.shape if isinstance(x, Array) else np.shape(x))[
                : -first.mask.trailing or None
            ]
            if reach not in ((), (1,)):
                refuse()
    values = function(*[x.values if type(x) is Selected else x for x in operands])
    return replace(first, values=values)


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    function, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    return (
        lambda self, other: on_selected(function, self, other),
        lambda self, other: on_selected(function, other, self),
        lambda self, other: on_selected(in_place, self, other),
    )


def _method(function: Callable[..., Any]) -> Any:
    return lambda self, *others: on_selected(function, self, *others)


@dataclass(frozen=True, eq=False)
class Selected(Untraceable):
    mask: Mask
    values: Array  # of the selected elements, and of all others

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def device(self) -> Any:
        return self.values.device

    def astype(self, dtype: Any) -> Selected:
        return replace(self, values=self.values.astype(dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or ufunc.signature or ufunc.nout != 1:
            refuse()
        return on_selected(ufunc, *inputs)

    refuse = __getattr__ = __getitem__ = __setitem__ = __len__ = __iter__ = refuse
    __bool__ = __float__ = __int__ = __array__ = __array_function__ = __matmul__ = refuse
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __lt__, __le__, __eq__ = _method(operator.lt), _method(operator.le), _method(operator.eq)
    __gt__, __ge__, __ne__ = _method(operator.gt), _method(operator.ge), _method(operator.ne)
    __neg__, __pos__ = _method(operator.neg), _method(operator.pos)
    __abs__, __invert__ = _method(abs), _method(operator.invert)
