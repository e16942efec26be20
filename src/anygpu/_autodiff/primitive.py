"""Gives a function of arrays its gradient, whatever kernels it launches."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from anygpu._autodiff.adjoints import fitted
from anygpu._autodiff.tape import Gradients, Tape
from anygpu._core import dtypes, pytree
from anygpu._core.array import Array
from anygpu._core.operator import current_tapes, recording

F = TypeVar("F", bound=Callable[..., Any])


def is_inexact_array(value: Any) -> bool:
    return isinstance(value, Array) and dtypes.is_inexact(value.dtype)


def wants_gradient(tape: Tape, value: Any) -> bool:
    return is_inexact_array(value) and tape.is_active(value._storage)


def has_gradient(*values: Any) -> bool:
    """Whether one is an array that is being differentiated. An operator with a plain definition
    can then use that, and needs no rule."""
    return any(wants_gradient(tape, value) for tape in current_tapes() for value in values)


def primitive(rule: Callable[..., Sequence[Any]], in_place: bool = False) -> Callable[[F], F]:
    """`rule(gradient, result, *arguments)` gives the gradients of the leading arguments.

    Each is None, an array that broadcasts like the argument, or a function that is called for one
    only if it is wanted. Of several results, those that are not used have the gradient None.
    With `in_place` the result is the first argument, whose values the rule may not read.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            tapes = current_tapes()
            if not tapes:
                return function(*arguments, **keywords)
            bound = _signature(function).bind(*arguments, **keywords)
            bound.apply_defaults()
            with recording(tapes[:-1]):
                noted = _Call(tapes[-1], rule, list(bound.arguments.values()), in_place)
                if not in_place:
                    return noted.finish(call(*arguments, **keywords))
                tapes[-1].protect(*arguments[0]._binding()[:3])
                noted.finish(arguments[0])
                return call(*arguments, **keywords)

        return cast(F, call)

    return decorate


_signature = functools.cache(inspect.signature)


class _Call:
    def __init__(
        self, tape: Tape, rule: Callable[..., Sequence[Any]], arguments: list[Any], in_place: bool
    ) -> None:
        self._tape, self._rule, self._arguments, self._in_place = tape, rule, arguments, in_place
        self._wanted = [wants_gradient(tape, argument) for argument in arguments]
        self._saved = {
            at: tape.save(argument)
            for at, argument in enumerate(arguments)
            if isinstance(argument, Array) and any(self._wanted) and at >= in_place
        }

    def finish(self, result: Any) -> Any:
        leaves, self._structure = pytree.flatten(result)
        given = {x._storage for x in self._arguments if isinstance(x, Array)}
        for leaf in leaves:
            if leaf._storage not in given:
                self._tape.protect(leaf._storage)  # its writes were hidden from the tape
        if not any(self._wanted):
            return result
        if not self._in_place:
            leaves = [x.copy() if x._storage in given or x._layout.repeats else x for x in leaves]
        self._results = [None if self._in_place else self._tape.save(x) for x in leaves]
        self._inexact = [at for at, leaf in enumerate(leaves) if is_inexact_array(leaf)]
        self._tape.note([leaves[at] for at in self._inexact], self._pullback, self._in_place)
        return pytree.unflatten(self._structure, leaves)

    def _pullback(self, gradients: list[Array | None]) -> Gradients:
        given = dict(zip(self._inexact, gradients, strict=True))
        gradient = pytree.unflatten(self._structure, map(given.get, range(len(self._results))))
        result = pytree.unflatten(self._structure, (s and s.array for s in self._results))
        arguments = [
            self._saved[at].array if at in self._saved else argument
            for at, argument in enumerate(self._arguments)
        ]
        return self._matched(self._rule(gradient, result, *arguments))

    def _matched(self, found: Sequence[Any]) -> Iterator[tuple[Array, Array]]:
        for at, (argument, is_wanted) in enumerate(zip(self._arguments, self._wanted, strict=True)):
            if is_wanted and (own := found[at]) is not None:
                yield argument, fitted(own() if callable(own) else own, argument)
