"""The stub that repeats an eager call. For `x + y` on a CPU it reads much like this:

def stub(v0, v1, v2, checks=True):
    if checks and not (current_trace() is None and ... and v1._layout == layout):
        return NotImplemented
    s0, s1 = v0._storage, v1._storage
    with lock:
        s2 = make_storage()
        kernel(pack(address of s2, of s0, of s1) + scalars)
    return an array in s2
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu._compiler import fused_io, terms
from anygpu._compiler.direct import Stub, add_launches
from anygpu._compiler.terms import Number
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.default_float import default_float
from anygpu._core.dtypes import DType
from anygpu._core.operator import Trace, current_tapes, current_trace, tracing
from anygpu._ops.map.elementwise import Elementwise
from anygpu._runtime import profiler
from anygpu._runtime.launcher import Command
from anygpu._runtime.masking import currently_off
from anygpu._runtime.storage import Storage

_MOST_SCRATCH_BYTES = 1 << 20  # a stub holds all its temporaries at once
_PACKERS: dict[DType, Callable[[Any], bytes]] = {
    dtype: struct.Struct(f"<{code}").pack
    for dtype, code in zip(
        (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64, dtypes.float32, dtypes.float64),
        "iIqQfd",
        strict=True,
    )
}


def _packer(dtype: DType) -> Callable[[Any], bytes]:
    return _PACKERS.get(dtype) or (lambda value: fused_io.number_bytes(terms.number(value, dtype)))


def _numbers_of(trace: Trace, commands: list[Command]) -> list[Number]:
    """They are the first parameters of an elementwise kernel, unless it transposes."""
    only = trace.operators[0] if len(trace.operators) == len(commands) == 1 else None
    if not isinstance(only, Elementwise) or not only.starts_with_numbers(commands[0]):
        return []
    return [node for node in terms.nodes(only.output.term) if isinstance(node, Number)]


def _add_checks(stub: Stub, values: Sequence[Any], firsts: dict[Storage, int]) -> None:
    """All that the launch cache has in a key."""
    c = stub.constant
    tests = [f"{c(current_trace)}() is None", f"not {c(current_tapes)}()"]
    tests += [f"not {c(profiler.active)}", f"{c(currently_off.get)}() == {c(currently_off.get())}"]
    tests.append(f"{c(default_float)}() is {c(default_float())}")
    for i, value in enumerate(values):
        tests.append(f"v{i} is None" if value is None else f"type(v{i}) is {c(type(value))}")
        if type(value) is Array:
            tests += [f"v{i}._layout == {c(value._layout)}", f"v{i}.dtype is {c(value.dtype)}"]
            if (first := firsts[value._storage]) < i:
                tests.append(f"v{i}._storage is v{first}._storage")
            else:
                tests.append(f"v{i}._storage.device is {c(value.device)}")
                tests += [f"v{i}._storage is not v{j}._storage" for j in firsts.values() if j < i]
    stub.add(f"if checks and not ({' and '.join(tests)}):")
    stub.add("return NotImplemented", 1)


def _add_words(stub: Stub, given: dict[int, Any], numbers: list[Number]) -> int:
    """Pack the numbers of a call. Gives how many words they take."""
    packed = [
        f"{stub.constant(_packer(number.dtype))}(v{i}{'.item()' * isinstance(value, np.generic)})"
        for (i, value), number in zip(given.items(), numbers, strict=True)
    ]
    if packed:
        stub.add("try:")
        stub.add(f"words = {' + '.join(packed)}", 1)
        stub.add(f"except {stub.constant((OverflowError, struct.error))}:")
        stub.add("return NotImplemented", 1)
    return sum(len(fused_io.number_bytes(number)) for number in numbers) // 4


def _add_doubts(stub: Stub, commands: list[Command], storages: list[Storage], given: int) -> None:
    written = {storages.index(c.bindings[i].storage) for c in commands for i in c.program.writes}
    reports = any(command.program.reports_errors for command in commands)
    read, changed = (", ".join(f"s{i}" for i in each) for each in (range(given), sorted(written)))
    spread = stub.constant(storages[0].device._errors.spread)
    stub.add(f"if {reports or ' or '.join(f's{i}.doubts' for i in range(given))}:")
    stub.add(f"{spread}([{read}], [{changed}], {reports})", 1)


def _add_result(stub: Stub, result: Array, storage: int, is_scalar: bool) -> None:
    """As `Array.__init__`, in half the time."""
    c = stub.constant
    stub.add(f"result = {c(object.__new__)}({c(Array)})")
    stub.add(f"result._storage, result._is_scalar = s{storage}, {is_scalar}")
    stub.add(f"result._layout, result.dtype = {c(result._layout)}, {c(result.dtype)}")
    stub.add("return result")


def traced_stub(
    call: Callable[[], Any],
    values: Sequence[Any],
    given: list[Storage],
    shifts: bool,
    is_ufunc: bool,
) -> Callable[..., Any] | None:
    """None if the call does more than launch kernels on its own arrays and on new ones.

    A stub that `shifts` also takes views that lie elsewhere in their storages. That of a ufunc can
    check by itself whether it suits some values.
    """
    trace = Trace()
    try:
        with tracing(trace):
            result = call()
            commands = [command for operator in trace.operators for command in operator.prepare()]
    except Exception:  # it reads values, say; a true fault comes again in the eager call
        return None
    arrays = {i: value for i, value in enumerate(values) if type(value) is Array}
    scalars = {i: v for i, v in enumerate(values) if i not in arrays and v is not None}
    numbers = _numbers_of(trace, commands) if scalars else []
    commands = [command for command in commands if 0 not in command.groups]
    used = [binding.storage for command in commands for binding in command.bindings]
    returned = [result._storage] if type(result) is Array else []
    made = [storage for storage in dict.fromkeys(used + returned) if storage not in given]
    same = next((i for i, value in arrays.items() if value is result), None)
    is_view = same is None and any(storage in given for storage in returned)
    if (
        len(numbers) != len(scalars)
        or not (returned or result is None)
        or any(not s.placeholder or s.extent or s.device is not given[0].device for s in made)
        or any(s.device is not given[0].device for s in given)
        or sum(s.size for s in made if s not in returned)
        > max(_MOST_SCRATCH_BYTES, 3 * sum(s.size for s in given), *(3 * s.size for s in returned))
        or (shifts and (is_view or not all(array.size for array in arrays.values())))
    ):
        return None
    firsts = {s: next(i for i, array in arrays.items() if array._storage is s) for s in given}
    stub, storages = Stub(*[f"v{i}" for i in range(len(values))], "checks=True"), [*given, *made]
    if is_ufunc:
        _add_checks(stub, values, firsts)
    words = _add_words(stub, scalars, numbers)
    for at, i in enumerate(firsts.values()):
        stub.add(f"s{at} = v{i}._storage")
        if shifts:
            offset = stub.constant(arrays[i]._layout.offset)
            stub.add(f"d{at} = (v{i}._layout[2] - {offset}) * {arrays[i].itemsize}")
    new, shifted = range(len(given), len(storages)), range(len(given) * shifts)
    add_launches(stub, given[0].device, commands, storages, made=new, shifted=shifted, words=words)
    _add_doubts(stub, commands, storages, len(given))
    if same is not None:
        stub.add(f"return v{same}")
    elif returned:
        _add_result(stub, result, storages.index(result._storage), is_ufunc and not result.ndim)
    return stub.function()
