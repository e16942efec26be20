"""What the emitters of WGSL and OpenCL C share: control flow, names and index arithmetic."""

import abc
import re
from typing import ClassVar, NamedTuple

from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op, Type

INFIX = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.DIV: "/",
    Op.REM: "%",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHIFT_LEFT: "<<",
    Op.SHIFT_RIGHT: ">>",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
}
UNSIGNED = {4: Type.U32, 8: Type.U64}  # by size

_MOST_TERMS = 4
_LARGEST_DISPLACEMENT = 1 << 22


def entry_name(kernel: ir.Kernel) -> str:
    """A name that vendors' profilers can show, and that is no word of either language."""
    return "kernel_" + re.sub(r"[^A-Za-z0-9]+", "_", kernel.name)[:40]


def scalar_type(holder: ir.Operand | ir.Variable) -> Type:
    assert isinstance(holder.type, Type), "neither language has matrix tiles"
    return holder.type


class _Sum(NamedTuple):
    """An I32 as a constant plus multiples of values, modulo 2**32."""

    terms: tuple[tuple[ir.Value, int], ...]
    constant: int


class SourceWriter(abc.ABC):
    """Writes a kernel's body, one statement to a line. A subclass knows the language."""

    LOOP: ClassVar[str]

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.functions: dict[str, str] = {}  # the helpers that were used, by name
        self._indent = "  "
        self._sums: dict[ir.Value, _Sum] = {}

    @abc.abstractmethod
    def literal(self, constant: ir.Constant) -> str: ...

    @abc.abstractmethod
    def bitcast(self, text: str, to: Type) -> str: ...

    @abc.abstractmethod
    def declaration(self, name: str, kind: Type, count: int = 1) -> str:
        """What stands left of the `=` that gives an immutable name a number, or a vector."""

    @abc.abstractmethod
    def compute(self, statement: ir.Compute) -> str: ...

    @abc.abstractmethod
    def dot(self, left: str, right: str, addend: str) -> str: ...

    @abc.abstractmethod
    def function(self, name: str, routine: ir.Routine, body: str) -> str:
        """The definition, given the statements that compute the results. Several make a vector."""

    @abc.abstractmethod
    def access(self, statement: ir.Statement) -> None:
        """Write a statement that touches memory, or a barrier."""

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def text(self, operand: ir.Operand) -> str:
        return self.literal(operand) if isinstance(operand, ir.Constant) else str(operand)

    def define(self, value: ir.Value, text: str) -> None:
        self.line(f"{self.declaration(str(value), scalar_type(value))} = {text};")

    def fresh_name(self) -> str:
        return f"t{len(self.lines)}"

    def temporary(self, kind: Type, text: str) -> str:
        name = self.fresh_name()
        self.line(f"{self.declaration(name, kind)} = {text};")
        return name

    def call(self, name: str, definition: str, *arguments: str) -> str:
        self.functions.setdefault(name, definition)
        return f"{name}({', '.join(arguments)})"

    def block(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Compute():
                    self.define(statement.result, self.compute(statement))
                    self._note_sum(statement)
                case ir.Call():
                    self._apply(statement)
                case ir.Read():
                    self.define(statement.result, str(statement.variable))
                case ir.Write():
                    self.line(f"{statement.variable} = {self.text(statement.value)};")
                case ir.Dot():
                    total = self.text(statement.addend)
                    for a, b in zip(statement.left, statement.right, strict=True):
                        total = self.temporary(
                            Type.I32, self.dot(self.text(a), self.text(b), total)
                        )
                    self.define(statement.result, total)
                case ir.If():
                    self._nested(f"if ({self.text(statement.condition)})", statement.then)
                    if statement.otherwise:
                        self._nested("else", statement.otherwise)
                case ir.Loop():
                    self._nested(self.LOOP, statement.body)
                case ir.Break() | ir.Continue() | ir.Return():
                    self.line(f"{type(statement).__name__.lower()};")
                case _:
                    self.access(statement)

    def _apply(self, call: ir.Call) -> None:
        routine, results = call.routine, call.results
        name = f"routine_{routine.name}"
        if name not in self.functions:
            outer, self.lines, self._indent = (self.lines, self._indent), [], "  "
            self.block(list(routine.body))
            self.functions[name] = self.function(name, routine, "\n".join(self.lines))
            self.lines, self._indent = outer
        given = self.fresh_name()
        declared = self.declaration(given, scalar_type(results[0]), len(results))
        self.line(f"{declared} = {name}({', '.join(map(self.text, call.operands))});")
        for result, component in zip(results, "xyzw", strict=False):
            self.define(result, f"{given}.{component}" if len(results) > 1 else given)

    def _nested(self, header: str, block: ir.Block) -> None:
        self.line(header + " {")
        self._indent += "  "
        self.block(block)
        self._indent = self._indent[:-2]
        self.line("}")

    def _sum(self, operand: ir.Operand) -> _Sum:
        if isinstance(operand, ir.Constant):
            return _Sum((), int(operand.value))
        return self._sums.get(operand) or _Sum(((operand, 1),), 0)

    def _note_sum(self, statement: ir.Compute) -> None:
        op = statement.op
        if statement.result.type is not Type.I32 or op not in (Op.ADD, Op.MUL, Op.SHIFT_LEFT):
            return
        left, right = map(self._sum, statement.operands)
        if op is Op.MUL and not left.terms:
            left, right = right, left
        if op is Op.ADD:
            found = _Sum(left.terms + right.terms, left.constant + right.constant)
        elif right.terms:
            return
        else:
            factor = right.constant if op is Op.MUL else 1 << right.constant
            terms = tuple((value, times * factor % 2**32) for value, times in left.terms)
            found = _Sum(terms, left.constant * factor)
        if 0 < found.constant < _LARGEST_DISPLACEMENT and 0 < len(found.terms) <= _MOST_TERMS:
            self._sums[statement.result] = found

    def displaced(self, index: ir.Operand) -> tuple[str, int]:
        """An index as an I32 expression, which may be negative, plus a constant that is not.

        Integers wrap, so a compiler cannot move the constant into the load instruction by itself,
        and would spend a register and some arithmetic on each address of an unrolled loop.
        """
        if isinstance(index, ir.Constant) or index not in self._sums:
            return self.text(index), 0
        terms, constant = self._sums[index]
        products = [
            self.bitcast(str(value), Type.U32) + (f" * {times}u" if times != 1 else "")
            for value, times in terms
        ]
        return self.bitcast(" + ".join(products), Type.I32), constant
