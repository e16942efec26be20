"""Runs a kernel's Python source at compile time.

Python itself evaluates each expression, where run-time values emit IR through their operators.
Only statements are interpreted: a condition known now is resolved, and any other becomes IR.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar, cast

from anygpu._errors import KernelError
from anygpu.lang import _flow, _source
from anygpu.lang import _ir as ir
from anygpu.lang._builder import Place, builder
from anygpu.lang._builtins import BUILTINS
from anygpu.lang._flow import Carried
from anygpu.lang._loops import Counter, EarlyResult, Loop, check_loop_limit, leave_loop
from anygpu.lang._scope import Contents, Scope, changed_in_place, uses
from anygpu.lang._types import Element, VectorType
from anygpu.lang._values import Vector, coerce

F = TypeVar("F", bound=Callable[..., Any])

_RETURN_WHILE_UNROLLING = "in an unrolled loop, a helper's `return` needs a compile-time condition"
_AUGMENTED = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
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


@dataclass
class _Exit:
    """Why a block stopped early: "return", "break" or "continue" now, or "left" at run time."""

    kind: str
    value: Any = None


class _Call:
    """One execution of a function's body."""

    def __init__(self, function: Helper, scope: Scope, is_kernel: bool) -> None:
        self.function = function
        self.scope = scope
        self.is_kernel = is_kernel
        self.parameters = set(scope)  # those that still name what the caller gave
        self.arguments = list(scope.values())
        self.loops: list[Loop] = []
        self.is_users = _source.is_users(function.filename)
        self.early: EarlyResult | None = None

    def evaluate(self, node: ast.expr) -> Any:
        return eval(_source.code_of(node, self.function.filename), self.scope)

    def run(self, statements: list[ast.stmt]) -> _Exit | None:
        for position, node in enumerate(statements):
            try:
                if self.is_users:
                    builder().place = self.place_of(node)
                if not (self.is_kernel or self.early) and _source.has_return(node):
                    if isinstance(node, ast.If):
                        return self.returning_if(node, statements[position + 1 :])
                    if not self.loops and self.is_run_time_loop(node):
                        return self.returning_loop(node, statements[position + 1 :])
                handler = getattr(self, f"on_{type(node).__name__}", None)
                if handler is None:
                    word = type(node).__name__.lower()
                    raise KernelError(f"`{word}` is not part of the kernel language")
                if exit := handler(node):
                    return cast(_Exit, exit)
            except Exception as error:
                raise self.locate(error, node) from error.__cause__
        return None

    def place_of(self, node: ast.stmt) -> Place:
        return Place(self.function.filename, node.lineno, self.function.definition.name)

    def locate(self, error: Exception, node: ast.stmt) -> KernelError:
        """Quote the line, once for each function on the way out."""
        if getattr(error, "located_by", None) is self:
            return cast(KernelError, error)
        text = str(error) if isinstance(error, KernelError) else f"{type(error).__name__}: {error}"
        if not isinstance(error, KernelError) and "Scalar" in text:
            text += "; a Scalar is a run-time number, for the functions of anygpu.lang"
        located = KernelError(text + self.place_of(node).quoted())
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
        function = _Nested(node, self.function.filename, self.scope)
        for decorator in reversed(node.decorator_list):
            function = self.evaluate(decorator)(function)
        self.scope[node.name] = function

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
            if isinstance(current, list) and self.is_users:  # Python would extend it in place
                self.take_over(target, current)
            self.assign(target, combine(current, self.evaluate(node.value)))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
            self.parameters.discard(target.id)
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
        self.take_over(target.value, owner)
        items = list(owner)
        items[index] = value
        self.assign(target.value, _flow.rebuild(owner, items))

    def take_over(self, holder: ast.expr, items: Any) -> None:
        """Before a list or vector is replaced, where Python would change it in place."""
        root = holder
        while isinstance(root, ast.Subscript):
            root = root.value
        if isinstance(root, ast.Name):
            is_given = self.is_users and isinstance(items, list) and uses(items, self.arguments)
            if is_given or root.id in self.parameters or root.id not in self.scope:
                raise KernelError(f"`{root.id}` belongs to the caller; copy it and return the copy")
            if self.is_users:
                self.scope.withdraw_aliases(root.id, items, holder.lineno)

    def contents(self, *block: ast.stmt) -> Contents:
        return self.scope.contents(list(block)) if self.is_users else {}

    def withdraw_changed(
        self, contents: Contents, node: ast.stmt, block: list[ast.stmt], *copies: dict[str, Any]
    ) -> None:
        """A run-time block is traced once, so an `append` in it happens once, whatever runs."""
        for name in changed_in_place(contents, block):
            reason = (
                f"is changed in place under the run-time test at line {node.lineno}; "
                "give it a fixed length and set its items, or use `private`"
            )
            if uses(contents[name][0], self.arguments) or not isinstance(node, ast.If):
                raise KernelError(f"`{name}` {reason}")
            self.scope.withdraw(name, reason)
            for names in copies:
                names.pop(name, None)

    def on_Return(self, node: ast.Return) -> _Exit:
        value = self.evaluate(node.value) if node.value else None
        if not self.is_kernel:
            if self.early:
                self.early.write(value)
                leave_loop()
                return _Exit("left")
            if any(loop.carried is not None for loop in self.loops):
                raise KernelError(_RETURN_WHILE_UNROLLING)
            return _Exit("return", value)
        if value is not None:
            raise KernelError("a kernel returns nothing; write its result to a buffer")
        check_loop_limit()
        builder().emit(ir.Return())
        return _Exit("left")

    def returning_if(self, node: ast.If, rest: list[ast.stmt]) -> _Exit | None:
        """Helpers are inlined, so what follows an early return moves into the other branch."""
        condition = _flow.condition_of(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.run((node.body if condition else node.orelse) + rest)
        if self.loops:
            raise KernelError(_RETURN_WHILE_UNROLLING)
        before, contents = dict(self.scope), self.contents(node, *rest)

        def finish(branch: list[ast.stmt]) -> Any:
            self.scope.restore(before)
            self.withdraw_changed(contents, node, [] if branch is node.body else node.body + rest)
            exit = self.run(branch + rest)
            return exit.value if exit else None

        value = _flow.choose(condition, lambda: finish(node.body), lambda: finish(node.orelse))
        self.withdraw_changed(contents, node, [node, *rest])
        return _Exit("return", value)

    def is_run_time_loop(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.For):
            return isinstance(node.iter, ast.Call) and self.evaluate(node.iter.func) is range
        return isinstance(node, ast.While)

    def returning_loop(self, node: ast.stmt, rest: list[ast.stmt]) -> _Exit:
        """As `returning_if`."""
        early = self.early = EarlyResult()
        always_returns = self.run([node]) is not None
        self.early = None

        def finish() -> Any:
            exit = self.run(rest)
            return exit.value if exit else None

        return _Exit(
            "return", _flow.choose(always_returns or early.is_set.read(), early.read, finish)
        )

    def on_If(self, node: ast.If) -> _Exit | None:
        condition = _flow.condition_of(self.evaluate(node.test))
        if isinstance(condition, bool):
            return self.run(node.body if condition else node.orelse)
        branch = ir.If(condition.operand, [], [])
        builder().emit(branch)
        before, contents, ends = dict(self.scope), self.contents(node), list[Any]()
        known = set(before)
        for block, statements in ((branch.then, node.body), (branch.otherwise, node.orelse)):
            self.scope.restore(before)
            with builder().inside(block):
                if self.run(statements) is None:
                    ends.append((block, dict(self.scope)))
            self.withdraw_changed(contents, node, statements, before, *(names for _, names in ends))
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
                reason = f"is set in only one branch at line {node.lineno}"
                self.scope.withdraw(name, self.scope.reasons[name] if name in known else reason)
            elif first[name] is not second[name] or name not in before:
                try:
                    self.scope[name] = _flow.merge(first[name], second[name], join)
                except KernelError as error:
                    self.scope.withdraw(name, f"has no one value after line {node.lineno}: {error}")
            else:
                self.scope[name] = first[name]
        for name in known - first.keys() - second.keys():  # both branches withdrew it
            self.scope.pop(name, None)
        return None

    def on_For(self, node: ast.For) -> _Exit | None:
        if node.orelse:
            raise KernelError("loops have no `else`")
        call = node.iter
        if isinstance(call, ast.Call) and self.is_run_time_loop(node):
            if call.keywords or ast.Starred in map(type, call.args):
                raise KernelError("`range` takes its bounds one by one, with no `*` and no keyword")
            self.counted_loop(node, *map(self.evaluate, call.args))
            return None
        self.loops.append(Loop(builder().block))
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

        def advance() -> None:
            if last:
                last.write(self.scope[name])
            counter.advance()

        earlier, last = self.scope.get(name), None
        if self.is_users and self.outlives(name, node):
            if all(type(n) is int for n in (start, stop, step)) and range(start, stop, step):
                last = Carried(name, counter.first)
            elif type(earlier) is int or getattr(earlier, "type", None) is counter.first.type:
                last = Carried(name, coerce(earlier, counter.first.type))
        self.scope.pop(name, None)
        self.loop(node, test, advance)
        if last:
            self.scope[name] = last.read()

    def outlives(self, counter: str, node: ast.For) -> bool:
        """Whether a counter, which the loop's body leaves alone, may be read after the loop."""
        is_set = any(counter in _source.assigned_names(inner)[0] for inner in node.body)
        return not is_set and _source.is_read_outside_its_loops(counter, self.function.definition)

    def on_While(self, node: ast.While) -> _Exit | None:
        if node.orelse:
            raise KernelError("loops have no `else`")
        has_exit = self.loop(node, lambda: self.evaluate(node.test), lambda: None)
        return _Exit("left") if self.early and not (has_exit or self.loops) else None

    def loop(
        self, node: ast.For | ast.While, test: Callable[[], Any], advance: Callable[[], None]
    ) -> bool:
        """Returns whether the loop can end other than by `return`."""
        whole, by_item = _source.assigned_names(node)
        lists = [name for name in by_item if isinstance(self.scope.get(name), list | Vector)]
        names = whole + [name for name in lists if name not in whole]

        def withdraw_aliases() -> None:
            """Each name has variables of its own, so no sharing outlasts a turn."""
            for name in lists * self.is_users:
                self.scope.withdraw_aliases(name, self.scope.get(name), node.lineno)

        withdraw_aliases()
        carried = [
            Carried(name, self.scope[name])
            for name in names
            if name in self.scope and _flow.can_vary(self.scope[name])
        ]

        def reload() -> None:
            for name in names:
                self.scope.withdraw(name, f"gets no number before the loop at line {node.lineno}")
            self.scope.update({value.name: value.read() for value in carried})

        statement = ir.Loop([], may_be_endless=isinstance(node, ast.While) and self.is_users)
        loop = Loop(statement.body, withdraw_aliases, carried)
        if self.is_users:
            builder().first_loop = builder().first_loop or self.place_of(node)
        builder().emit(statement)
        self.loops.append(loop)
        with builder().inside(statement.body):
            reload()
            contents = self.contents(node)
            finished = _flow.negate(test())
            loop.has_exit = finished is not False
            if finished is True:
                leave_loop()
            else:
                _flow.when(finished, leave_loop)
                advance()  # here, so that a divergent `continue` leaves a counter uniform
                if self.run(node.body) is None:
                    self.end_turn()
        self.loops.pop()
        self.withdraw_changed(contents, node, node.body if isinstance(node, ast.For) else [node])
        reload()
        if self.early and self.loops and _source.has_return(node):
            _flow.when(self.early.is_set.read(), leave_loop)
        return loop.has_exit

    def end_turn(self) -> None:
        self.loops[-1].before_next_turn()
        for value in self.loops[-1].carried or ():
            value.write(self.scope[value.name])

    def jump(self, kind: str) -> _Exit:
        loop = self.loops[-1]
        if loop.carried is None:
            if builder().block is not loop.block:
                raise KernelError(f"`{kind}` in an unrolled loop needs a compile-time condition")
            return _Exit(kind)
        self.end_turn()
        loop.has_exit |= kind == "break"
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

    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Scope:
        bound = self.signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        cells = zip(
            self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True
        )
        closure = {name: cell.cell_contents for name, cell in cells}
        scope = Scope(closure, self.function.__globals__, BUILTINS)
        scope.update(bound.arguments)
        return scope

    def trace(self, scope: Scope, is_kernel: bool) -> Any:
        call = _Call(self, scope, is_kernel)
        exit = builder().run(call.is_users, call.run, self.definition.body)
        if is_kernel and exit is None:
            check_loop_limit()
        return exit.value if exit else None


class _Nested(Helper):
    def __init__(self, definition: ast.FunctionDef, filename: str, outer: Scope) -> None:
        self.definition = definition
        self.filename = filename
        self.outer = outer

    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Scope:
        names = [parameter.arg for parameter in self.definition.args.args]
        scope = Scope(self.outer)
        scope.update(zip(names, arguments, strict=False), **keywords)
        if len(arguments) + len(keywords) != len(names) or set(scope) != set(names):
            raise KernelError(f"{self.definition.name} takes ({', '.join(names)})")
        return scope


def helper(function: F) -> F:
    """Let a function that kernels call use `if`, `for` and `while` on run-time values."""
    return function if isinstance(function, Helper) else cast(F, Helper(function))
