"""Runs a kernel's Python source at compile time.

Python itself evaluates each expression, where run-time values emit IR through their operators.
Only statements are interpreted: a condition known now is resolved, and any other becomes IR.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar, cast

from anygpu._errors import KernelError
from anygpu.lang import _flow, _source
from anygpu.lang import _ir as ir
from anygpu.lang._builder import builder
from anygpu.lang._counting import Counter
from anygpu.lang._flow import Carried, Unavailable
from anygpu.lang._types import ELEMENTS, Element, VectorType
from anygpu.lang._values import Scalar, Vector, convert, each, extreme, natural_type, widenable

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_AUGMENTED = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
}


def _extreme_builtin(op: ir.Op, plain: Callable[..., Any]) -> Callable[..., Any]:
    def pair(a: Any, b: Any) -> Any:
        return extreme(op, a, b) if Scalar in (type(a), type(b)) else plain(a, b)

    def reduce(*values: Any) -> Any:
        items = values[0] if len(values) == 1 else values
        return functools.reduce(functools.partial(each, pair), items)

    return reduce


def _sum(values: Any, start: Any = None) -> Any:
    items = list(values) if start is None else [start, *values]
    return functools.reduce(operator.add, items) if items else 0


def _conversion(plain: type, one: Callable[[Scalar], Scalar]) -> Callable[[Any], Any]:
    return lambda x: each(one, x) if isinstance(x, Scalar | Vector) else plain(x)


@widenable
def _as_float(x: Scalar) -> Scalar:
    return convert(x, ir.Type.F64 if natural_type(x) is ir.Type.F64 else ir.Type.F32)


def _as_int(x: Scalar) -> Scalar:
    if x.type.size == 8:
        return convert(x, ir.Type.I64) if x.type.is_float else x
    return convert(x, ir.Type.I32)


_BUILTINS = vars(builtins) | {
    "min": _extreme_builtin(ir.Op.MIN, min),
    "max": _extreme_builtin(ir.Op.MAX, max),
    "sum": _sum,
    "float": _conversion(float, _as_float),
    "int": _conversion(int, _as_int),
    "bool": _conversion(bool, ELEMENTS["bool"]),
    "__both__": _flow.both,
    "__either__": _flow.either,
    "__negate__": _flow.negate,
    "__choose__": _flow.choose,
}


class _Scope(dict[str, Any]):
    """A call's local names, over those of its surroundings."""

    def __init__(self, *outer: Mapping[str, Any]) -> None:
        self.outer = outer
        self.unavailable: dict[str, Unavailable] = {}

    def __missing__(self, name: str) -> Any:
        if name in self.unavailable:
            raise KernelError(f"`{name}` {self.unavailable[name].reason}")
        for names in self.outer:
            if name in names or isinstance(names, _Scope):
                return names[name]
        raise KernelError(f"name `{name}` is not defined")

    def withdraw(self, name: str, reason: str) -> None:
        self.pop(name, None)
        self.unavailable[name] = Unavailable(reason)

    def restore(self, names: Mapping[str, Any]) -> None:
        self.clear()
        self.update(names)


@dataclass
class _Exit:
    """Why a block stopped early: "return", "break" or "continue" now, or "left" at run time."""

    kind: str
    value: Any = None


@dataclass
class _Loop:
    block: ir.Block  # where its body is emitted
    carried: list[Carried] | None = None  # None if it is unrolled


class _Call:
    """One execution of a function's body."""

    def __init__(self, function: Helper, scope: _Scope, is_kernel: bool) -> None:
        self.function = function
        self.scope = scope
        self.is_kernel = is_kernel
        self.parameters = set(scope)
        self.loops: list[_Loop] = []

    def evaluate(self, node: ast.expr) -> Any:
        return eval(_source.code_of(node, self.function.filename), self.scope)

    def run(self, statements: list[ast.stmt]) -> _Exit | None:
        for position, node in enumerate(statements):
            try:
                if isinstance(node, ast.If) and not self.is_kernel and _source.has_return(node):
                    return self.returning_if(node, statements[position + 1 :])
                handler = getattr(self, f"on_{type(node).__name__}", None)
                if handler is None:
                    word = type(node).__name__.lower()
                    raise KernelError(f"`{word}` is not part of the kernel language")
                if exit := handler(node):
                    return cast(_Exit, exit)
            except Exception as error:
                raise self.locate(error, node) from error.__cause__
        return None

    def locate(self, error: Exception, node: ast.stmt) -> KernelError:
        """Quote the line, once for each function on the way out."""
        if getattr(error, "located_by", None) is self:
            return cast(KernelError, error)
        text = str(error) if isinstance(error, KernelError) else f"{type(error).__name__}: {error}"
        filename = self.function.filename
        line = linecache.getline(filename, node.lineno).strip()
        place = f'File "{filename}", line {node.lineno}, in {self.function.definition.name}'
        located = KernelError(f"{text}\n  {place}\n    {line}")
        located.__dict__["located_by"] = self
        return located

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def on_Assert(self, node: ast.Assert) -> None:
        holds = _flow.condition_of(self.evaluate(node.test))
        if not isinstance(holds, bool):
            raise KernelError("`assert` takes a compile-time condition")
        if not holds:
            raise KernelError(self.evaluate(node.msg) if node.msg else "assertion failed")

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        arguments = node.args
        if arguments.defaults or arguments.vararg or arguments.kwarg or arguments.kwonlyargs:
            raise KernelError("a nested function takes plain parameters only")
        self.scope[node.name] = _Nested(node, self.function.filename, self.scope)

    def on_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            return
        value = self.evaluate(node.value)
        kind = self.evaluate(node.annotation) if isinstance(node.annotation, ast.Name) else None
        self.assign(node.target, kind(value) if isinstance(kind, Element | VectorType) else value)

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        combine = _AUGMENTED[type(node.op)]
        target = node.target
        if isinstance(target, ast.Subscript):
            owner, index = self.evaluate(target.value), self.evaluate(target.slice)
            self.set_item(target, owner, index, combine(owner[index], self.evaluate(node.value)))
        else:
            current = self.scope[target.id] if isinstance(target, ast.Name) else None
            self.assign(target, combine(current, self.evaluate(node.value)))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            items = list(value)
            if len(items) != len(target.elts):
                raise KernelError(f"{len(items)} values cannot fill {len(target.elts)} names")
            for part, item in zip(target.elts, items, strict=True):
                self.assign(part, item)
        elif isinstance(target, ast.Subscript):
            self.set_item(target, self.evaluate(target.value), self.evaluate(target.slice), value)
        else:
            raise KernelError("a kernel assigns only to names and items")

    def set_item(self, target: ast.Subscript, owner: Any, index: Any, value: Any) -> None:
        if hasattr(owner, "store"):
            owner[index] = value
            return
        # Lists and vectors are values: replacing the whole lets branches and loops track it.
        if not isinstance(owner, list | Vector):
            raise KernelError(f"cannot set an item of {type(owner).__name__}")
        holder = target.value
        if isinstance(holder, ast.Name) and (
            holder.id in self.parameters or holder.id not in self.scope
        ):
            raise KernelError(f"`{holder.id}` belongs to the caller; copy it and return the copy")
        items = list(owner)
        items[index] = value
        self.assign(holder, _flow.rebuild(owner, items))

    def on_Return(self, node: ast.Return) -> _Exit:
        value = self.evaluate(node.value) if node.value else None
        if not self.is_kernel:
            if any(loop.carried is not None for loop in self.loops):
                raise KernelError("a helper cannot return from inside a loop; use `break`")
            return _Exit("return", value)
        if value is not None:
            raise KernelError("a kernel returns nothing; write its result to a buffer")
        builder().emit(ir.Return())
        return _Exit("left")

    def returning_if(self, node: ast.If, rest: list[ast.stmt]) -> _Exit | None:
        """Helpers are inlined, so what follows an early return moves into the other branch."""
        condition = _flow.condition_of(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.run((node.body if condition else node.orelse) + rest)
        if self.loops:
            raise KernelError("a helper cannot return from inside a loop; use `break`")
        before = dict(self.scope)

        def finish(branch: list[ast.stmt]) -> Any:
            self.scope.restore(before)
            exit = self.run(branch + rest)
            return exit.value if exit else None

        value = _flow.choose(condition, lambda: finish(node.body), lambda: finish(node.orelse))
        return _Exit("return", value)

    def on_If(self, node: ast.If) -> _Exit | None:
        condition = _flow.condition_of(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.run(node.body if condition else node.orelse)
        branch = ir.If(condition.operand, [], [])
        builder().emit(branch)
        before, ends = dict(self.scope), []
        for block, statements in ((branch.then, node.body), (branch.otherwise, node.orelse)):
            self.scope.restore(before)
            with builder().inside(block):
                if self.run(statements) is None:
                    ends.append((block, dict(self.scope)))
        self.scope.restore(before)
        if not ends:
            return _Exit("left")
        if len(ends) == 1:
            # The other branch left, so this one may as well follow the `if`.
            block, names = ends[0]
            builder().hoist(block)
            block.clear()
            self.scope.restore(names)
            return None
        (_, first), (_, second) = ends
        join = _flow.joiner(branch.then, branch.otherwise)
        for name in first | second:
            if name not in first or name not in second:
                self.scope.withdraw(name, f"is set in only one branch at line {node.lineno}")
            elif first[name] is not second[name] or name not in before:
                try:
                    self.scope[name] = _flow.merge(first[name], second[name], join)
                except KernelError as error:
                    self.scope.withdraw(name, f"has no one value after line {node.lineno}: {error}")
            else:
                self.scope[name] = first[name]
        return None

    def on_For(self, node: ast.For) -> _Exit | None:
        if node.orelse:
            raise KernelError("loops have no `else`")
        call = node.iter
        if isinstance(call, ast.Call) and self.evaluate(call.func) is range:
            self.counted_loop(node, *map(self.evaluate, call.args))
            return None
        self.loops.append(_Loop(builder().block))
        try:
            for item in self.evaluate(call):
                self.assign(node.target, item)
                exit = self.run(node.body)
                if exit and exit.kind != "continue":
                    return None if exit.kind == "break" else exit
        finally:
            self.loops.pop()
        return None

    def counted_loop(self, node: ast.For, first: Any, stop: Any = None, step: Any = 1) -> None:
        start, stop = (0, first) if stop is None else (first, stop)
        if not isinstance(node.target, ast.Name):
            raise KernelError("`range` sets one name")
        name = node.target.id
        counter = Counter(name, start, stop, step)

        def test() -> Any:
            self.scope[name], goes_on = counter.read()
            return goes_on

        self.scope.pop(name, None)
        self.loop(node, test, counter.advance)

    def on_While(self, node: ast.While) -> None:
        if node.orelse:
            raise KernelError("loops have no `else`")
        self.loop(node, lambda: self.evaluate(node.test), lambda: None)

    def loop(
        self, node: ast.For | ast.While, test: Callable[[], Any], advance: Callable[[], None]
    ) -> None:
        whole, by_item = _source.assigned_names(node)
        names = whole + [n for n in by_item if isinstance(self.scope.get(n), list | Vector)]
        carried = [
            Carried(name, self.scope[name])
            for name in names
            if name in self.scope and _flow.can_vary(self.scope[name])
        ]

        def reload() -> None:
            for name in names:
                self.scope.withdraw(name, f"gets no number before the loop at line {node.lineno}")
            self.scope.update({value.name: value.read() for value in carried})

        ours = self.function.filename.startswith(_PACKAGE)
        statement = ir.Loop([], may_be_endless=isinstance(node, ast.While) and not ours)
        builder().emit(statement)
        self.loops.append(_Loop(statement.body, carried))
        with builder().inside(statement.body):
            reload()
            finished = _flow.negate(test())
            if finished is True:
                builder().emit(ir.Break())
            else:
                if finished is not False:
                    builder().emit(ir.If(finished.operand, [ir.Break()], []))
                advance()  # here, so that a divergent `continue` leaves a counter uniform
                if self.run(node.body) is None:
                    self.end_turn()
        self.loops.pop()
        reload()

    def end_turn(self) -> None:
        for value in self.loops[-1].carried or ():
            value.write(self.scope[value.name])

    def jump(self, kind: str) -> _Exit:
        loop = self.loops[-1]
        if loop.carried is None:
            if builder().block is not loop.block:
                raise KernelError(f"`{kind}` in an unrolled loop needs a compile-time condition")
            return _Exit(kind)
        self.end_turn()
        builder().emit(ir.Break() if kind == "break" else ir.Continue())
        return _Exit("left")

    def on_Break(self, node: ast.Break) -> _Exit:
        return self.jump("break")

    def on_Continue(self, node: ast.Continue) -> _Exit:
        return self.jump("continue")


class Helper:
    """A function whose body is traced, in place, wherever a kernel calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.filename = function.__code__.co_filename
        self._lines = _source.file_lines(function)
        functools.update_wrapper(self, function)

    @functools.cached_property
    def definition(self) -> ast.FunctionDef:
        return _source.parse(self.function, self._lines)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        builder()
        return self.trace(self.bind(arguments, keywords), is_kernel=False)

    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Scope:
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        cells = zip(
            self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True
        )
        closure = {name: cell.cell_contents for name, cell in cells}
        scope = _Scope(closure, self.function.__globals__, _BUILTINS)
        scope.update(bound.arguments)
        return scope

    def trace(self, scope: _Scope, is_kernel: bool) -> Any:
        exit = _Call(self, scope, is_kernel).run(self.definition.body)
        return exit.value if exit else None


class _Nested(Helper):
    def __init__(self, definition: ast.FunctionDef, filename: str, outer: _Scope) -> None:
        self.definition = definition
        self.filename = filename
        self.outer = outer

    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Scope:
        names = [parameter.arg for parameter in self.definition.args.args]
        scope = _Scope(self.outer)
        scope.update(zip(names, arguments, strict=False), **keywords)
        if len(arguments) + len(keywords) != len(names) or set(scope) != set(names):
            raise KernelError(f"{self.definition.name} takes ({', '.join(names)})")
        return scope


def helper(function: F) -> F:
    """Let a function that kernels call use `if`, `for` and `while` on run-time values."""
    return cast(F, Helper(function))
