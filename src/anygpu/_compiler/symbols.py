"""Python numbers that change from call to call, and so are parameters of a trace."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu._core.array import Array
from anygpu._core.dtypes import DType
from anygpu._core.layout import Layout
from anygpu._core.operator import is_tracing
from anygpu._runtime.devices import Device
from anygpu._runtime.storage import Storage

_PARAMETER_BYTES = 16  # which holds any dtype, at an offset that any kernel can take
_MOST_PARAMETERS = 256
_SCALARS = (int, float, complex, np.number, np.bool_)


class ValueNeeded(BaseException):
    """Ends a trace that needs a symbol's value. No `except Exception` may stop it."""


class _Parameters:
    """The numbers that kernels on one device read, each in the dtype that it meets there."""

    def __init__(self, device: Device) -> None:
        self.storage = Storage(device, _PARAMETER_BYTES * _MOST_PARAMETERS)
        self.places: dict[tuple[int, DType], int] = {}
        self.uploaded = b""

    def packed(self, values: Sequence[Any]) -> bytes:
        with np.errstate(over="ignore"):
            words = [np.array(values[index], dtype).tobytes() for index, dtype in self.places]
        return b"".join([word.ljust(_PARAMETER_BYTES, b"\0") for word in words])


class Tape:
    """The host arithmetic on symbols, which each call does again with its own numbers."""

    def __init__(self) -> None:
        self.needed: set[int] = set()  # the positions of numbers that cannot be symbols
        self.thread: int | None = threading.get_ident()  # None once the trace is over
        self._values: list[Any] = []
        self._inputs: list[tuple[int, int]] = []
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []
        self._parameters: dict[Device, _Parameters] = {}

    def _note(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def symbol(self, position: int, value: Any) -> Symbol:
        index = self._note(value)
        self._inputs.append((index, position))
        return Symbol(self, index, value, frozenset([position]))

    def step(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A symbol for the result; or a truth value, which each later call must repeat."""
        if self.thread != threading.get_ident():
            return function(*map(_plain, operands))
        own = [x for x in operands if type(x) is Symbol and x.tape is self]
        try:
            value = function(*map(_plain, operands))
        except Exception:  # the function may catch it, and take a path that depends on the values
            self.needed.update(*(x.sources for x in own))
            raise ValueNeeded from None
        indices = [x.index if any(x is y for y in own) else self._note(_plain(x)) for x in operands]
        index = self._note(value)
        self._steps.append((index, function, indices))
        if isinstance(value, bool | np.bool_):
            return value
        return Symbol(self, index, value, frozenset().union(*(x.sources for x in own)))

    def parameter(self, symbol: Symbol, dtype: DType, device: Device) -> Array | None:
        found = self._parameters.get(device) or _Parameters(device)
        if len(found.places) == _MOST_PARAMETERS:
            return None
        self._parameters[device] = found
        place = found.places.setdefault((symbol.index, dtype), len(found.places))
        try:
            found.packed(self._values)
        except (ArithmeticError, ValueError):  # it does not fit in an integer type
            return None
        return Array(
            found.storage, dtype, Layout((), (), place * _PARAMETER_BYTES // dtype.itemsize)
        )

    def load(self, numbers: Sequence[Any]) -> list[Any] | None:
        """Put the parameters on their devices, and give every symbol's value. None if these
        numbers take the function down another path."""
        traced, values = self._values, self._values.copy()
        for index, position in self._inputs:
            values[index] = numbers[position]
        try:
            for index, function, operands in self._steps:
                value = values[index] = function(*[values[i] for i in operands])
                kind = type(traced[index])
                if type(value) is not kind or (kind in (bool, np.bool_) and value != traced[index]):
                    return None
            packed = [(each, each.packed(values)) for each in self._parameters.values()]
        except (ArithmeticError, ValueError):
            return None  # the function raises it, or handles it, when it is traced again
        for each, data in packed:
            if data != each.uploaded:
                each.storage.device._upload(each.storage.span, np.frombuffer(data, np.uint8))
                each.uploaded = data
        return values


def _plain(value: Any) -> Any:
    return value.traced_value if type(value) is Symbol else value


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if other is None or type(other).__module__.startswith(("anygpu._core", "anygpu._ops")):
            return NotImplemented  # an array takes the symbol as it is
        own = self if isinstance(other, _SCALARS) else self.value()
        operands = (other, own) if reflected else (own, other)
        return self.tape.step(function, *operands) if own is self else function(*operands)

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


def _symbolic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: self.tape.step(function, self, *others)


def _concrete(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others, **keywords: function(self.value(), *others, **keywords)


class Symbol:
    """Stands for a number while a function is traced, and passes for one with `isinstance`.

    It is no subclass of float, whose value C code such as `math.sin` would read unnoticed.
    """

    __slots__ = ("index", "sources", "tape", "traced_value")

    def __init__(self, tape: Tape, index: int, value: Any, sources: frozenset[int]) -> None:
        self.tape, self.index, self.traced_value, self.sources = tape, index, value, sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.traced_value)

    def value(self) -> Any:
        if self.tape.thread == threading.get_ident():
            self.tape.needed |= self.sources
            raise ValueNeeded
        return self.traced_value

    def operand(self, dtype: DType, device: Device) -> Any:
        """As an array of no dimensions, which kernels read; failing that, its value."""
        fits = dtype.kind == "c" or not isinstance(self.traced_value, complex | np.complexfloating)
        usable = fits and is_tracing() and self.tape.thread == threading.get_ident()
        found = self.tape.parameter(self, dtype, device) if usable else None
        return self.value() if found is None else found

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.traced_value, name)
        if name == "item":
            return lambda: self.tape.step(operator.methodcaller("item"), self)
        if name in ("real", "imag"):
            return self.tape.step(operator.attrgetter(name), self)
        return found if name in ("dtype", "shape", "ndim", "size") else getattr(self.value(), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(isinstance(x, Array) for x in inputs):
            return NotImplemented
        inputs = tuple(x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs)
        is_plain_call = method == "__call__" and not keywords and ufunc.nout == 1
        if is_plain_call and all(isinstance(x, _SCALARS) for x in inputs):
            return self.tape.step(ufunc, *inputs)
        values = [x.value() if type(x) is Symbol else x for x in inputs]
        return getattr(ufunc, method)(*values, **keywords)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __neg__, __pos__ = _symbolic(operator.neg), _symbolic(operator.pos)
    __abs__, __round__, __bool__ = _symbolic(abs), _symbolic(round), _symbolic(bool)
    __float__, __int__, __complex__ = _concrete(float), _concrete(int), _concrete(complex)
    __index__, __hash__ = _concrete(operator.index), _concrete(hash)
    __repr__, __str__, __format__ = _concrete(repr), _concrete(str), _concrete(format)
    __array__ = _concrete(np.asarray)
    __reduce_ex__ = _concrete(lambda value, protocol: (type(value), (value,)))
