"""The Jinja dialect that transformers gives chat templates, in a sandbox.

A template comes from a stranger's file. It cannot reach Python or change its arguments, and the
usual ways of running for ever or filling memory are cut short.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from anygpu.llm._errors import ModelError, printable

RENDER_SECONDS = 10.0
LONGEST_TEXT = 32 << 20
_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class Template:
    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters.update(tojson=_to_json, _steps=_steps, _bounded=_bounded)
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        try:
            tree = environment.parse(source.removeprefix("\ufeff"))
            constants = (node.value for node in tree.find_all(nodes.Const))
            self.literals = frozenset(value for value in constants if isinstance(value, str))
            _add_limits(tree)
            tree.set_environment(environment)
            self._compiled = environment.from_string(tree)
        except (TemplateError, RecursionError, SyntaxError) as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            reason = printable(error, 300)
            raise ModelError(f"the model's chat template is invalid{line}: {reason}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        _deadline.set(time.thread_time() + RENDER_SECONDS)
        pieces, length = [], 0
        try:
            for piece in self._compiled.generate(variables):
                pieces.append(piece)
                _check_size(length := length + len(piece))
        except Exception as error:  # a template can raise whatever an expression can
            reason = printable(str(error) or type(error).__name__, 300)
            raise ModelError(f"the chat template rejected this conversation: {reason}") from None
        return "".join(pieces)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sized) and isinstance(times, int):
                    _check_size(len(items) * times)
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits > 4096:
                raise TemplateError("it computes a number that is too large")
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _bounded(super().call(context, function, *args, **kwargs))


def _add_limits(tree: nodes.Template) -> None:
    def through(name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

    for loop in list(tree.find_all(nodes.For)):
        loop.iter = through("_steps", loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = through("_bounded", assignment.node)


def _steps(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _check_size(length: int) -> None:
    if length > LONGEST_TEXT:
        raise TemplateError(f"the text is over the limit of {LONGEST_TEXT:,} characters")


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TemplateError(f"it ran for more than {RENDER_SECONDS:g} s")


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
