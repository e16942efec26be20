"""A backend as another package would write it. It interprets enough of the IR for arithmetic."""

import itertools
import operator
import time

import numpy as np

from anygpu.backend import Adapter, Capabilities, DeviceError, Kind, ir

DTYPES = {ir.Type.BOOL: "?", ir.Type.I32: "i4", ir.Type.U32: "u4", ir.Type.F32: "f4"}
FUNCTIONS = {
    ir.Op.ADD: operator.add,
    ir.Op.MUL: operator.mul,
    ir.Op.DIV: operator.floordiv,  # of unsigned integers
    ir.Op.REM: operator.mod,
    ir.Op.AND: operator.and_,
    ir.Op.SHIFT_RIGHT: operator.rshift,
    ir.Op.LESS: operator.lt,
    ir.Op.BITCAST: lambda x: x,  # every result is viewed as its type
}
INDICES = (ir.Op.LOCAL_INDEX, ir.Op.GROUP_X, ir.Op.GROUP_Y, ir.Op.GROUP_Z)


def adapters():
    return [Adapter("Interpreter", "example 1", Kind.SOFTWARE, lambda options: Interpreter())]


def view(span):
    return span.allocation[span.offset : span.offset + span.size]


def run(block, values, buffers):
    def value(operand):
        if isinstance(operand, ir.Constant):
            return np.array(operand.value, DTYPES[operand.type])[()]
        return values[operand]

    for statement in block:
        match statement:
            case ir.Compute(result, op, ()) if op in INDICES:
                values[result] = np.int32(values[op])
            case ir.Compute(result, op, operands) if op in FUNCTIONS:
                values[result] = FUNCTIONS[op](*map(value, operands)).view(DTYPES[result.type])
            case ir.Load(results, memory, element, index):
                found = buffers[memory].view(DTYPES[element])[value(index) :]
                values.update(zip(results, found, strict=False))
            case ir.Store(memory, element, index, operands):
                place = buffers[memory].view(DTYPES[element])[value(index) :]
                place[: len(operands)] = [*map(value, operands)]
            case ir.If(condition, then, otherwise):
                run(then if value(condition) else otherwise, values, buffers)
            case _:
                raise DeviceError(f"this example does not interpret {statement}")


class Interpreter:
    capabilities = Capabilities()
    identity = "interpreter"

    def translate(self, kernel):
        return b""  # nothing to compile: the program is the IR itself

    def load(self, kernel, code):
        return kernel

    def allocate(self, size):
        return np.empty(size, np.uint8)

    def upload(self, span, data):
        view(span)[:] = data

    def copy(self, destination, source):
        view(destination)[:] = view(source)

    def download(self, spans):
        copies = [view(span).copy() for span in spans]
        return lambda: copies

    def dispatch(self, launch):
        kernel = launch.program
        buffers = dict(zip(kernel.buffers, map(view, launch.spans), strict=True))
        words = zip(kernel.scalars, np.frombuffer(launch.scalars, np.uint32), strict=True)
        scalars = {scalar: word.view(DTYPES[scalar.type]) for scalar, word in words}
        for place in itertools.product(*map(range, (kernel.workgroup, *launch.groups))):
            run(kernel.body, scalars | dict(zip(INDICES, place, strict=True)), buffers)

    def record(self, launches):
        return list(launches)

    def replay(self, recording):
        for launch in recording:
            self.dispatch(launch)

    def measure(self, launches):
        times = []
        for launch in launches:
            start = time.perf_counter()
            self.dispatch(launch)
            times.append((start, time.perf_counter() - start))
        return times

    def _nothing(self, *arguments):
        """Nothing is ever queued, and Python frees the memory."""

    free = discard = flush = synchronize = _nothing
