"""The chain rule through a term, and the table of its functions' derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from anygpu._autodiff.tape import Context, no_gradient
from anygpu._compiler import terms
from anygpu._compiler.terms import Call, Input, Number, Term
from anygpu._core import dtypes
from anygpu._core.array import Array

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[..., Any] | None  # None where the function is flat


class _Rules(NamedTuple):
    of_operands: tuple[Rule, ...]
    reads_operands: bool = True


_rules: dict[Any, _Rules] = {}


def with_gradients(function: F, *rules: Rule) -> F:
    """For each operand, `rule(gradient, *operands)` is array code that gives its gradient."""
    _rules[function] = _Rules(rules)
    return function


def with_slopes(function: F, *slopes: Rule) -> F:
    """For each operand, `slope(*operands)` is array code that gives the partial derivative."""

    def rule(slope: Callable[..., Any]) -> Rule:
        return lambda gradient, *operands: gradient * conjugate(slope(*operands))

    return with_gradients(function, *(slope and rule(slope) for slope in slopes))


def linear(function: F, *rules: Rule) -> F:
    """As `with_gradients`, for rules that take the gradient alone. No operand is then kept."""
    _rules[function] = _Rules(rules, reads_operands=False)
    return function


def flat(function: F) -> F:
    """For a function that is constant between its steps."""
    return linear(function)


def conjugate(value: Any) -> Any:
    is_complex = value.dtype.kind == "c" if isinstance(value, Array) else type(value) is complex
    return value.conjugate() if is_complex else value


def unchanged(gradient: Array) -> Array:
    return gradient


linear(terms.identity, unchanged)


def needed(term: Term) -> list[Array]:
    calls = (node.function for node in terms.nodes(term) if isinstance(node, Call))
    reads = any(function in _rules and _rules[function].reads_operands for function in calls)
    return [leaf.array for leaf in terms.inputs(term)] if reads else []


def restored(term: Term, context: Context) -> Term:
    return terms.changed(term, lambda n: Input(context.value(n.array)) if type(n) is Input else n)


def chain_rule(
    term: Term, gradient: Array, context: Context, evaluate: Callable[[Term], Array]
) -> Iterator[tuple[Array, Array]]:
    """The gradient of each active input. Narrow floats are differentiated in float32."""
    nodes, active = terms.nodes(term), set[Term]()
    for node in nodes:
        if (
            isinstance(node, Input) and node.array._storage in context.active
        ) or not active.isdisjoint(terms.operands(node)):
            active.add(node)

    def value(node: Term) -> Any:
        if isinstance(node, Number):
            return node.value
        own = restored(node, context)
        return _widened(own.array if isinstance(own, Input) else evaluate(own))

    gradients = {term: gradient}
    for node in reversed(nodes):
        if (own := gradients.pop(node, None)) is None:
            continue
        if isinstance(node, Input):
            yield node.array, own
            continue
        if not isinstance(node, Call) or node.function not in _rules:
            raise no_gradient(context.name)
        rules, reads = _rules[node.function]
        arguments = [_widened(own), *map(value, node.operands)] if reads else [own]
        for operand, rule in zip(node.operands, rules, strict=False):
            dtype = terms.dtype_of(operand)
            if rule is not None and operand in active and dtypes.is_inexact(dtype):
                found = rule(*arguments)
                found = found.real if found.dtype.kind == "c" != dtype.kind else found
                gradients[operand] = gradients[operand] + found if operand in gradients else found


def _widened(x: Array) -> Array:
    return x.astype(dtypes.widened(x.dtype), copy=False) if dtypes.is_inexact(x.dtype) else x
