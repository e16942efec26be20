"""Finds sums of two products with a common factor, which a driver must be kept from factoring.

Mesa turns `q * a + (q * b + x)` into `q * (a + b) + x` wherever it is not told to be exact. That
undoes the range reductions of `sin` and `exp`, whose `a` and `b` are pieces of one constant.
"""

from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op, Type


class Products:
    def __init__(self) -> None:
        self._factors: dict[ir.Operand, set[ir.Operand]] = {}

    def note(self, statement: ir.Compute) -> bool:
        """Takes each statement in turn. Returns whether its last operand shares a factor."""
        op, result, operands = statement.op, statement.result, statement.operands
        if result.type is not Type.F32 and result.type is not Type.F64:
            return False
        if op in (Op.MUL, Op.FMA):
            self._factors[result] = {each for each in operands[:2] if type(each) is ir.Value}
        elif op is Op.NEG and operands[0] in self._factors:
            self._factors[result] = self._factors[operands[0]]
        if op not in (Op.ADD, Op.SUB, Op.FMA):
            return False
        first = self._factors.get(result if op is Op.FMA else operands[0], set())
        return not first.isdisjoint(self._factors.get(operands[-1], ()))
