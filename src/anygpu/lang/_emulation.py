"""Rewrites a traced kernel without the 64-bit types that its device lacks.

First each f64 becomes the u64 of its bits. Then, if need be, each 64-bit integer becomes two u32.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from anygpu.lang import _ir as ir
from anygpu.lang import _routines
from anygpu.lang import _soft_float as soft
from anygpu.lang import _word_pairs as pairs
from anygpu.lang._builder import builder
from anygpu.lang._floats import DOUBLE
from anygpu.lang._flow import negate
from anygpu.lang._ir import Op, Type
from anygpu.lang._types import u32, u64
from anygpu.lang._values import Scalar, as_scalar, compute, convert, literal, select
from anygpu.lang._word_pairs import Pair

_BITWISE = {Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor}


def emulate_wide_types() -> bool:
    """Rewrite the kernel that is being built, if its target needs that. Returns whether it did."""
    target, kernel = builder().target, builder().kernel
    passes: list[_Pass] = [] if target.float64 and target.int64 else [_FloatsAsBits()]
    if not target.int64:
        passes.append(_IntegersAsPairs())
    changed = False
    for each in passes:
        if each.is_needed(kernel):
            each.rewrite(kernel)
            changed = True
    return changed


class _Pass(abc.ABC):
    """Holds each number of the types `REPLACED` in `COUNT` numbers of the type `HELD`."""

    REPLACED: ClassVar[tuple[Type, ...]]
    HELD: ClassVar[Type]
    COUNT: ClassVar[int]

    def __init__(self) -> None:
        self._values: dict[ir.Operand, tuple[Scalar, ...]] = {}  # what stands for each old one
        self._variables: dict[ir.Variable, list[ir.Variable]] = {}

    @abc.abstractmethod
    def constant(self, value: float) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def compute(self, op: Op, result: Type, source: Type, operands: list[Any]) -> Any:
        """`source` is the last operand's type. A number in several parts is a `Pair`."""

    def routine(self, routine: ir.Routine) -> ir.Routine:
        return routine

    def is_needed(self, kernel: ir.Kernel) -> bool:
        return any(map(self._touches, ir.walk(kernel.body)))

    def _touches(self, statement: ir.Statement) -> bool:
        numbers = (*ir.results(statement), *ir.operands(statement))
        return any(number.type in self.REPLACED for number in numbers)

    def rewrite(self, kernel: ir.Kernel) -> None:
        for array in kernel.arrays:
            if array.element in self.REPLACED:
                array.element, array.length = self.HELD, array.length * self.COUNT
        for variable in [old for old in kernel.variables if old.type in self.REPLACED]:
            self._variables[variable] = [builder().variable(self.HELD) for _ in range(self.COUNT)]
        builder().forget()
        self._block(kernel.body)

    def inline(self, routine: ir.Routine, *arguments: Scalar) -> tuple[Scalar, ...]:
        """Emit a routine's body, rewritten, in the kernel or routine that is being built."""
        self._define(routine.parameters, arguments)
        for statement in routine.body:
            if self._touches(statement):
                self._statement(statement)
            else:
                assert isinstance(statement.result.type, Type)
                operands = self._all(statement.operands)
                found = compute(statement.op, statement.result.type, *operands)
                self._values[statement.result] = (found,)
        return tuple(self._all(routine.results))

    def _block(self, block: ir.Block) -> None:
        statements = block[:]
        block.clear()
        with builder().inside(block):
            for statement in statements:
                self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        if not self._touches(statement):
            builder().emit(self._updated(statement))
            for block in ir.blocks(statement):
                self._block(block)
            return
        emit = builder().emit
        match statement:
            case ir.Compute(result, op, operands):
                assert isinstance(result.type, Type) and isinstance(operands[-1].type, Type)
                given = [p[0] if len(p) == 1 else Pair(*p) for p in map(self._parts, operands)]
                found = self.compute(op, result.type, operands[-1].type, given)
                self._values[result] = found if isinstance(found, Pair) else (as_scalar(found),)
            case ir.Call(results, routine, operands):
                self._define(results, _routines.call(self.routine(routine), self._all(operands)))
            case ir.Load(results, memory, _, index):
                emit(ir.Load(self._fresh(results), memory, self.HELD, self._index(index)))
            case ir.Store(memory, _, index, values):
                parts = tuple(part.operand for part in self._all(values))
                emit(ir.Store(memory, self.HELD, self._index(index), parts))
            case ir.Read(result, variable):
                for value, cell in zip(
                    self._fresh([result]), self._variables[variable], strict=True
                ):
                    emit(ir.Read(value, cell))
            case ir.Write(variable, value):
                for part, cell in zip(self._parts(value), self._variables[variable], strict=True):
                    emit(ir.Write(cell, part.operand))
            case _:
                raise AssertionError(f"{type(statement).__name__} takes no 64-bit number")

    def _updated(self, statement: ir.Statement) -> ir.Statement:
        """With new operands where the old ones came of wide numbers, as a comparison does."""
        if not any(operand in self._values for operand in ir.operands(statement)):
            return statement

        def update(field: Any) -> Any:
            if isinstance(field, tuple):
                return tuple(map(update, field))
            is_old = isinstance(field, ir.Value) and field in self._values
            return self._values[field][0].operand if is_old else field

        fields = dataclasses.fields(statement)
        return type(statement)(*(update(getattr(statement, field.name)) for field in fields))

    def _parts(self, operand: ir.Operand) -> tuple[Scalar, ...]:
        if isinstance(operand, ir.Value):
            return self._values.get(operand) or (Scalar(operand),)
        if operand.type in self.REPLACED:
            return self.constant(operand.value)
        return (literal(operand.value, operand.type),)

    def _all(self, operands: Iterable[ir.Operand]) -> list[Scalar]:
        return [part for operand in operands for part in self._parts(operand)]

    def _define(self, values: Iterable[ir.Value], parts: Sequence[Scalar]) -> None:
        remaining = iter(parts)
        for value in values:
            count = self.COUNT if value.type in self.REPLACED else 1
            self._values[value] = tuple(next(remaining) for _ in range(count))

    def _fresh(self, values: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
        parts = tuple(builder().value(self.HELD) for _ in range(self.COUNT * len(values)))
        self._define(values, [Scalar(part) for part in parts])
        return parts

    def _index(self, index: ir.Operand) -> ir.Operand:
        position: Any = self._parts(index)[0]
        return as_scalar(position * self.COUNT).operand


class _FloatsAsBits(_Pass):
    REPLACED = (Type.F64,)
    HELD = Type.U64
    COUNT = 1

    def constant(self, value: float) -> tuple[Any, ...]:
        return (u64(DOUBLE.encode(value)),)

    def compute(self, op: Op, result: Type, source: Type, operands: list[Any]) -> Any:
        a, b = operands[0], operands[-1]
        match op:
            case Op.ADD:
                return soft.add(a, b)
            case Op.SUB:
                return soft.add(a, b ^ soft.SIGN)
            case Op.MUL:
                return soft.multiply(a, b)
            case Op.FMA:
                return soft.add(soft.multiply(a, operands[1]), b)
            case Op.DIV:
                return soft.divide(a, b)
            case Op.SQRT:
                return soft.square_root(a)
            case Op.RSQRT:
                return soft.divide(u64(soft.ONE), soft.square_root(a))
            case Op.NEG:
                return a ^ soft.SIGN
            case Op.ABS:
                return a & soft.SIZE
            case Op.EQUAL:
                return soft.equal(a, b)
            case Op.NOT_EQUAL:
                return negate(soft.equal(a, b))
            case Op.LESS:
                return soft.less(a, b)
            case Op.LESS_EQUAL:
                return soft.less_equal(a, b)
            case Op.MIN:
                return select(soft.less(a, b), a, b)
            case Op.MAX:
                return select(soft.less(b, a), a, b)
            case Op.SELECT:
                return select(*operands)
            case Op.TRUNC:
                return soft.trunc(a)
            case Op.FLOOR:
                return soft.floor(a)
            case Op.CEIL:
                return soft.floor(a ^ soft.SIGN) ^ soft.SIGN
            case Op.ROUND_EVEN:
                return soft.round_even(a)
            case Op.BITCAST:
                return convert(a, Type.U64 if result is Type.F64 else result)
            case Op.CONVERT if result is Type.F64:
                return soft.from_single(a) if source.is_float else soft.from_integer(a)
            case Op.CONVERT:
                return soft.to_single(a) if result.is_float else convert(soft.to_integer(a), result)
        raise AssertionError(f"the IR has no {op.name} of {source}")


class _IntegersAsPairs(_Pass):
    REPLACED = (Type.I64, Type.U64)
    HELD = Type.U32
    COUNT = 2

    def constant(self, value: float) -> tuple[Any, ...]:
        return u32(int(value)), u32(int(value) >> 32)

    def routine(self, routine: ir.Routine) -> ir.Routine:
        return _on_pairs(routine)

    def compute(self, op: Op, result: Type, source: Type, operands: list[Any]) -> Any:
        a, b, signed = operands[0], operands[-1], source.is_signed
        match op:
            case Op.ADD:
                return pairs.add(a, b)
            case Op.SUB:
                return pairs.subtract(a, b)
            case Op.NEG:
                return pairs.subtract(pairs.extended(u32(0)), a)
            case Op.MUL:
                return pairs.multiply(a, b)
            case Op.DIV | Op.REM:
                return pairs.divide(a, b)[op is Op.REM]
            case Op.AND | Op.OR | Op.XOR:
                return Pair(*map(_BITWISE[op], a, b))
            case Op.NOT:
                return Pair(~a.low, ~a.high)
            case Op.SHIFT_LEFT:
                return pairs.shift_left(a, b.low)
            case Op.SHIFT_RIGHT:
                return pairs.shift_right(a, b.low, signed)
            case Op.EQUAL:
                return pairs.difference(a, b) == 0
            case Op.NOT_EQUAL:
                return pairs.difference(a, b) != 0
            case Op.LESS:
                return pairs.less(a, b, signed)
            case Op.LESS_EQUAL:
                return negate(pairs.less(b, a, signed))
            case Op.MIN:
                return pairs.chosen(pairs.less(a, b, signed), a, b)
            case Op.MAX:
                return pairs.chosen(pairs.less(a, b, signed), b, a)
            case Op.SELECT:
                return pairs.chosen(*operands)
            case Op.BITCAST | Op.CONVERT if source.size == result.size:
                return a
            case Op.CONVERT if source.size == 4:
                return pairs.from_single(a) if source.is_float else pairs.extended(a)
            case Op.CONVERT if result.is_float:
                return _routines.call(_on_pairs(soft.integer_to_single.traced(source)), a)[0]
            case Op.CONVERT:
                return convert(a.low, result)
        raise AssertionError(f"the IR has no {op.name} of {source}")


@functools.cache
def _on_pairs(routine: ir.Routine) -> ir.Routine:
    """The routine with two u32 for each 64-bit parameter and result."""
    rewriter = _IntegersAsPairs()
    types: list[Any] = []
    for parameter in routine.parameters:
        types += [Type.U32] * 2 if parameter.type in rewriter.REPLACED else [parameter.type]
    return _routines.trace(routine.name, functools.partial(rewriter.inline, routine), types)
