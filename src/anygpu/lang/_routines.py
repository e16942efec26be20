"""Arithmetic that is compiled once for a kernel and called, because inlining it would be slow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anygpu.lang import _ir as ir
from anygpu.lang._builder import Builder, builder
from anygpu.lang._target import Target
from anygpu.lang._values import Scalar, as_scalar


def trace(name: str, function: Callable[..., Any], types: Sequence[ir.Type]) -> ir.Routine:
    """`function` takes numbers of these types, does not branch, and gives a number or a tuple."""
    tracer = Builder(name, Target(), (1, 1, 1), checked=False)
    with tracer.activate():
        parameters = tuple(tracer.value(kind) for kind in types)
        given = function(*map(Scalar, parameters))
        items = given if isinstance(given, tuple) else (given,)
        results = tuple(as_scalar(item).operand for item in items)
    needed, body = set(results), []
    for statement in reversed(tracer.block):
        assert isinstance(statement, ir.Compute), "a routine holds only arithmetic"
        if statement.result in needed:
            needed.update(statement.operands)
            body.append(statement)
    return ir.Routine(name, parameters, tuple(reversed(body)), results)


def call(routine: ir.Routine, arguments: Sequence[Scalar]) -> tuple[Scalar, ...]:
    tracer, operands = builder(), [item.operand for item in arguments]
    if tracer.target.calls:
        return tuple(map(Scalar, tracer.call(routine, *operands)))
    own: dict[ir.Operand, ir.Operand] = dict(zip(routine.parameters, operands, strict=True))
    for statement in routine.body:
        given = (own.get(operand, operand) for operand in statement.operands)
        own[statement.result] = tracer.compute(statement.op, statement.result.type, *given)
    return tuple(Scalar(own.get(result, result)) for result in routine.results)


class Outlined:
    """A function, each use of which is an `ir.Call`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._routines: dict[tuple[ir.Type, ...], ir.Routine] = {}

    def traced(self, *types: ir.Type) -> ir.Routine:
        if types not in self._routines:
            name = "_".join([self._function.__name__.strip("_"), *map(str, types)])
            self._routines.setdefault(types, trace(name, self._function, types))
        return self._routines[types]

    def __call__(self, *arguments: Any) -> Any:
        results = call(self.traced(*(item.type for item in arguments)), arguments)
        return results if len(results) > 1 else results[0]


def routine(function: Callable[..., Any]) -> Outlined:
    return Outlined(function)
