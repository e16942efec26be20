"""Reads a function's source, and prepares its expressions for Python to evaluate."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from anygpu._errors import KernelError


def file_lines(function: Callable[..., Any]) -> list[str]:
    """Its file as it is now. By the time that a kernel compiles, the file may have been edited."""
    filename = function.__code__.co_filename
    linecache.checkcache(filename)
    return linecache.getlines(filename, function.__globals__)


def parse(function: Callable[..., Any], source: list[str]) -> ast.FunctionDef:
    """The function's definition, with the line numbers of its file."""
    first = function.__code__.co_firstlineno
    if first > len(source):
        raise KernelError(
            f"the source of {function.__name__} cannot be found; "
            "define kernels in a file or a notebook"
        )
    lines = inspect.getblock(source[first - 1 :])
    indented = lines[0][0].isspace()
    tree: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    definition = tree.body[0] if indented else tree
    if not isinstance(definition, ast.FunctionDef):
        raise KernelError("kernels and helpers are written with `def`")
    return ast.increment_lineno(definition, first - 1 - indented)


def _call(name: str, first: ast.expr, *lazy: ast.expr) -> ast.Call:
    nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    return ast.Call(
        ast.Name(name, ast.Load()), [first, *(ast.Lambda(nothing, e) for e in lazy)], []
    )


def _chain(name: str, parts: list[ast.expr]) -> ast.expr:
    return parts[0] if len(parts) == 1 else _call(name, parts[0], _chain(name, parts[1:]))


class _LogicAsCalls(ast.NodeTransformer):
    """Python cannot overload `and`, `or`, `not` and `if`, so they become calls."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        return _chain("__both__" if isinstance(node.op, ast.And) else "__either__", node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("__negate__", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _call("__choose__", node.test, node.body, node.orelse)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        links = zip(sides, node.ops, sides[1:], strict=False)
        return _chain("__both__", [ast.Compare(a, [op], [b]) for a, op, b in links])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        raise KernelError("`:=` is not part of the kernel language")


def code_of(node: ast.expr, filename: str) -> CodeType:
    code: CodeType | None = node.__dict__.get("code")
    if code is None:
        body = ast.copy_location(_LogicAsCalls().visit(node), node)
        code = compile(ast.fix_missing_locations(ast.Expression(body)), filename, "eval")
        node.__dict__["code"] = code
    return code


def _statements(node: ast.stmt) -> Iterator[ast.stmt]:
    yield node
    if isinstance(node, ast.If | ast.For | ast.While):
        for child in node.body + node.orelse:
            yield from _statements(child)


def has_return(node: ast.stmt) -> bool:
    return any(isinstance(statement, ast.Return) for statement in _statements(node))


def assigned_names(node: ast.stmt) -> tuple[list[str], list[str]]:
    """The names that a statement binds, and those whose items it sets, in source order."""
    whole: dict[str, None] = {}
    items: dict[str, None] = {}

    def note(target: ast.expr, names: dict[str, None]) -> None:
        if isinstance(target, ast.Name):
            names[target.id] = None
        elif isinstance(target, ast.Subscript):
            note(target.value, items)
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                note(part, names)

    for statement in _statements(node):
        if isinstance(statement, ast.Assign):
            for target in statement.targets:
                note(target, whole)
        elif isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For):
            note(statement.target, whole)
    return list(whole), [name for name in items if name not in whole]
