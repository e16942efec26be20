"""The registers that hold a kernel's values: a scalar base where that is enough, else a vector."""

from anygpu._backends.cpu import _routines as routines
from anygpu._backends.cpu import _subgroup as subgroup
from anygpu._backends.cpu._arithmetic import ELEMENTS, compute
from anygpu._backends.cpu._divergence import Divergence, scalar_type
from anygpu._backends.cpu._shapes import LANES, WORD_TYPES, signed
from anygpu._backends.cpu._text import I32, Kind, Reg, Text, integers, literal
from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op

# Defined by the loops around a kernel's body.
_POSITIONS = {Op.LOCAL_INDEX: "%first", Op.GROUP_X: "%x", Op.GROUP_Y: "%y", Op.GROUP_Z: "%z"}
_ZERO = literal(I32, 0)


def ramp(stride: int) -> Reg:
    return integers(signed(lane * stride) for lane in range(LANES))


class Values:
    def __init__(self, text: Text, analysis: Divergence) -> None:
        self._text = text
        self._analysis = analysis
        self._registers: dict[ir.Value, Reg] = {}
        self._sums: dict[ir.Value, tuple[Reg, int]] = {}

    def define(self, value: ir.Value, register: Reg) -> None:
        self._registers[value] = register

    def stride(self, operand: ir.Operand) -> int | None:
        return self._analysis.shape(operand).stride

    def base(self, operand: ir.Operand) -> Reg:
        """Lane 0 of a regular value."""
        if isinstance(operand, ir.Constant):
            return literal(Kind(ELEMENTS[operand.type]), operand.value)
        return self._registers[operand]

    def vector(self, operand: ir.Operand) -> Reg:
        if isinstance(operand, ir.Constant):
            return literal(Kind(ELEMENTS[operand.type], LANES), operand.value)
        register, stride = self._registers[operand], self.stride(operand)
        if stride is None:
            return register
        repeated = self._text.splat(register, LANES)
        return self._text.binary("add", repeated, ramp(stride)) if stride else repeated

    def as_sum(self, operand: ir.Operand) -> tuple[Reg, int]:
        """A regular integer's base as a register plus a constant.

        Unrolled indices differ only in the constant, which can go into the addressing mode.
        """
        shape = self._analysis.shape(operand)
        if isinstance(operand, ir.Constant) or shape.known == 32:
            return _ZERO, signed(shape.low)
        return self._sums.get(operand) or (self._registers[operand], 0)

    def compute(self, statement: ir.Compute) -> None:
        self._registers[statement.result] = self._compute(statement)

    def call(self, call: ir.Call) -> None:
        held = self.base if self.stride(call.results[0]) == 0 else self.vector
        given = routines.call(self._text, call.routine, [held(item) for item in call.operands])
        self._registers.update(zip(call.results, given, strict=True))

    def _compute(self, statement: ir.Compute) -> Reg:
        text, op, operands = self._text, statement.op, statement.operands
        if op in _POSITIONS:
            return Reg(I32, _POSITIONS[op])
        result, source = scalar_type(statement.result), scalar_type(operands[0])
        regular = self.stride(statement.result) is not None
        if op in subgroup.REDUCTIONS:
            return subgroup.reduce(text, op, result, self.vector(operands[0]))
        if op is Op.SUBGROUP_PREFIX_SUM:
            return subgroup.prefix_sum(text, result, self.vector(operands[0]))
        if op is Op.SUBGROUP_SHUFFLE:
            lanes = self.base(operands[1]) if regular else self.vector(operands[1])
            return subgroup.permute(text, self.vector(operands[0]), lanes)
        if op is Op.SUBGROUP_SHUFFLE_XOR:
            flip = self._analysis.shape(operands[1]).low % LANES
            return text.shuffle(self.vector(operands[0]), (lane ^ flip for lane in range(LANES)))
        if not regular:
            return compute(text, op, result, source, [self.vector(item) for item in operands])
        if result in WORD_TYPES and source in WORD_TYPES:
            parts = self._keep_constant_apart(op, operands)
            if parts is not None:
                self._sums[statement.result] = parts[0], signed(parts[1])
                return text.binary("add", *parts) if parts[1] else parts[0]
        return compute(text, op, result, source, [self.base(item) for item in operands])

    def _keep_constant_apart(
        self, op: Op, operands: tuple[ir.Operand, ...]
    ) -> tuple[Reg, int] | None:
        text = self._text
        (a, a_extra), (b, b_extra) = self.as_sum(operands[0]), self.as_sum(operands[-1])
        match op:
            case Op.BITCAST | Op.CONVERT:
                return a, a_extra
            case Op.ADD:
                total = a if b == _ZERO else b if a == _ZERO else text.binary("add", a, b)
                return total, a_extra + b_extra
            case Op.SUB:
                return a if b == _ZERO else text.binary("sub", a, b), a_extra - b_extra
            case Op.MUL if b == _ZERO:
                return text.binary("mul", a, b_extra), a_extra * b_extra
            case Op.MUL if a == _ZERO:
                return text.binary("mul", b, a_extra), a_extra * b_extra
            case Op.SHIFT_LEFT if b == _ZERO and 0 <= b_extra < 32:
                return text.binary("shl", a, b_extra), a_extra << b_extra
        return None
