"""From a function of single values to one of arrays, with broadcasting and dtype promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Output, Term
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import KINDS, DType, kind_of
from anygpu._core.layout import Shape, broadcast_shapes
from anygpu._ops.launch_cache import cached_call
from anygpu._ops.map import elementwise
from anygpu._ops.map.creation import as_term, has_dtype, result_dtype
from anygpu._ops.operands import beside, first_operand
from anygpu._runtime.devices import Device

Operand: TypeAlias = Array | complex
Gives: TypeAlias = DType | Callable[[DType], DType] | None


class Unary(Protocol):
    def __call__(self, x: Operand, /, out: Array | None = None) -> Array: ...


class Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, /, out: Array | None = None) -> Array: ...


def operands_of(name: str, values: Sequence[Any]) -> tuple[list[Any], Device]:
    """Arrays and numbers, and the device that they are for."""
    device = next((value.device for value in values if isinstance(value, Array)), None)
    if device is None:
        # Numbers stay numbers if they can, so that they take the dtype of the other operands.
        at = next((i for i, value in enumerate(values) if not np.isscalar(value)), 0)
        values = [*values[:at], first_operand(name, values[at]), *values[at + 1 :]]
        device = values[at].device
    first = next(value for value in values if isinstance(value, Array))
    return [_operand(name, first, value) for value in values], device


def _operand(name: str, first: Array, value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype not in dtypes.ELEMENT:
        value = value.item()
    if isinstance(value, Array | np.generic | int | float | complex):
        return value
    return beside(name, first, value)


def operand_dtype(operands: Sequence[Any], takes: str) -> DType:
    """The one to which all are converted; `takes` is as in `compute`."""
    dtype = result_dtype(operands)
    if dtypes.is_inexact(dtype):
        return dtype
    if "D" in takes:
        return dtypes.inexact(dtype)
    if "F" in takes:
        own = [x.dtype for x in operands if has_dtype(x) and x.dtype != dtypes.bool_] or [dtype]
        return dtypes.promote_all(map(dtypes.least_float, own))
    return dtype


def compute(
    name: str,
    function: Callable[..., Any],
    *values: Any,
    takes: str = "bif",
    gives: Gives = None,
    out: Array | None = None,
) -> Array:
    """Apply a function of the kernel language to operands promoted to one dtype.

    `takes` lists the kinds allowed: bool, integer, float, and complex, which the function gets as
    `Complex`. "F" is float, and makes the narrowest floats of bools and integers, as NumPy's `sqrt`
    does; "D" makes the default float of them, as its `divide` does. `gives` is the result's dtype,
    or a function from the operands' dtype to it.
    """
    call = name, function, values, takes, gives, out
    return cached_call((function, takes, gives), (*values, out), _compute, *call)


def _of_numbers(name: str, values: Sequence[Any]) -> complex | None:
    """NumPy's answer to a call such as `sqrt(2 * pi)`, in which no device takes part."""
    if not all(isinstance(value, int | float | complex | np.number | np.bool_) for value in values):
        return None
    function = getattr(np, name, None)
    if not isinstance(function, np.ufunc) or function.nin != len(values):
        return None
    with np.errstate(all="ignore"):
        return cast(complex, np.asarray(function(*values)).item())


def _compute(
    name: str,
    function: Callable[..., Any],
    values: Sequence[Any],
    takes: str,
    gives: Gives,
    out: Array | None,
) -> Array:
    if out is None and (number := _of_numbers(name, values)) is not None:
        return cast(Array, number)
    operands, device = operands_of(name, values)
    dtype = operand_dtype(operands, takes)
    if kind_of(dtype) not in takes.lower().replace("d", "f"):
        raise TypeError(f"{name} does not take {dtype}")
    shape = broadcast_shapes(name, [value.shape for value in operands if isinstance(value, Array)])
    parts = tuple(as_term(value, shape, dtype, device) for value in operands)
    given = dtype if gives is None else gives(dtype) if callable(gives) else gives
    return finish(name, Call(function, parts, given), shape, device, out)


def finish(name: str, term: Term, shape: Shape, device: Device, out: Array | None) -> Array:
    if out is None:
        return elementwise.evaluate(name, term, shape, device)
    if not isinstance(out, Array):
        raise TypeError(f"{name}: out is an anygpu array, not {type(out).__name__}")
    if out.shape != shape:
        trailing = zip(reversed(shape), reversed(out.shape), strict=False)
        if len(shape) > out.ndim or any(own not in (1, wanted) for own, wanted in trailing):
            raise ValueError(f"{name}: a result of shape {shape} does not fit in {out.shape}")
        term = terms.viewed(term, lambda layout: layout.broadcast(out.shape))
    dtype = terms.dtype_of(term)
    if KINDS.index(kind_of(dtype)) > KINDS.index(kind_of(out.dtype)):
        raise TypeError(f"{name}: a result of {dtype} does not fit in {out.dtype}")
    elementwise.write(name, Output(out, term))
    return out


def unary(
    name: str, function: Callable[[Any], Any], takes: str, doc: str, gives: Gives = None
) -> Unary:
    def apply(x: Operand, /, out: Array | None = None) -> Array:
        return cached_call(apply, (x, out), _compute, name, function, (x,), takes, gives, out)

    apply.__name__, apply.__qualname__, apply.__doc__ = name, name, doc
    apply.__module__ = "anygpu"  # where pickle finds it
    return apply


def binary(
    name: str, function: Callable[..., Any], takes: str, doc: str, gives: Gives = None
) -> Binary:
    def apply(x1: Operand, x2: Operand, /, out: Array | None = None) -> Array:
        return cached_call(
            apply, (x1, x2, out), _compute, name, function, (x1, x2), takes, gives, out
        )

    apply.__name__, apply.__qualname__, apply.__doc__ = name, name, doc
    apply.__module__ = "anygpu"
    return apply
