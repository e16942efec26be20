"""Finds the loads that walk through a buffer at a constant pace, and so can be prefetched."""

from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op


def paces(loop: ir.Loop) -> dict[int, int]:
    """How far the index of each such load (keyed by identity) moves in a turn of the loop.

    This only steers hints, so it need not be right about strange loops.
    """
    statements = list(ir.walk(loop.body))
    counters = _counters(statements)
    steps: dict[ir.Operand, int | None] = {}  # what is absent comes from outside the loop
    found = {}
    for statement in statements:
        step = None
        if isinstance(statement, ir.Read):
            step = counters.get(statement.variable, 0)
        elif isinstance(statement, ir.Compute):
            step = _step(statement, [steps.get(operand, 0) for operand in statement.operands])
        elif isinstance(statement, ir.Load):
            pace = steps.get(statement.index, 0)
            step = 0 if pace == 0 else None
            if pace is not None and pace > 0:
                found[id(statement)] = pace
        steps.update(dict.fromkeys(ir.results(statement), step))
    return found


def _counters(statements: list[ir.Statement]) -> dict[ir.Variable, int | None]:
    """The constant that is added to each written variable, or None if it changes otherwise."""
    origins: dict[ir.Operand, tuple[ir.Variable, int]] = {}
    counters: dict[ir.Variable, int | None] = {}
    for statement in statements:
        match statement:
            case ir.Read(result, variable):
                origins[result] = variable, 0
            case ir.Compute(result, Op.ADD, (a, ir.Constant(int(added)))) if a in origins:
                origins[result] = origins[a][0], origins[a][1] + added
            case ir.Write(variable, value):
                origin, added = origins.get(value, (None, 0))
                counters[variable] = added if origin is variable else None
    return counters


def _step(statement: ir.Compute, steps: list[int | None]) -> int | None:
    if all(step == 0 for step in steps):
        return 0
    a, b, last = steps[0], steps[-1], statement.operands[-1]
    if a is None or b is None:
        return None
    match statement.op, last:
        case Op.BITCAST | Op.CONVERT, _:
            return a
        case Op.ADD, _:
            return a + b
        case Op.SUB, _:
            return a - b
        case Op.MUL, ir.Constant(int(factor)):
            return a * factor
        case Op.SHIFT_LEFT, ir.Constant(int(count)):
            return a << count
        case Op.SHIFT_RIGHT, ir.Constant(int(count)):
            return a >> count or None
    return None
