"""A kernel sees the Python values that its code reads as they are at each call."""

import collections
import functools
import math
import types

import numpy as np
import pytest
from fake_gpu import fake_gpu

import anygpu as ag
from anygpu.lang import Buffer, Const, f32

PROGRAM = """
from types import SimpleNamespace
import numpy as np
import anygpu as ag
from anygpu.lang import Buffer, Const, f32, helper

step, offset, settings, table = 0.5, 0.0, SimpleNamespace(scale=1), np.zeros(1)

@helper
def scaled(x):
    return x * settings.scale

def shifted(x):
    return x + offset

@ag.kernel
def fill(out: Buffer[f32], last: Const[object]):
    out[0] = last(scaled(step + table[0]))

def run(out):
    fill(out, shifted, groups=1, workgroup=1)
"""


@pytest.mark.parametrize("wrap", [lambda function: function, ag.jit], ids=["eager", "jit"])
def test_a_change_compiles_again_and_nothing_else_does(tmp_path, wrap):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    exec(compile(PROGRAM, path, "exec"), names := {})
    device, driver = fake_gpu()
    out, run = ag.zeros(1, dtype=ag.float32, device=device), wrap(names["run"])
    for change, wanted in [
        ("pass", 0.5),
        ("step = 1.5", 1.5),
        ("step = 2.5", 2.5),
        ("step = 3.5", 3.5),
        ("settings.scale = 2", 7),
        ("table[0] = 1", 9),
        ("offset = 10.0", 19),
        ("def scaled(x): return -x", 5.5),
    ]:
        exec(change, names)
        run(out)
        assert out.item() == wanted
        driver.calls.clear()
        run(out)
        assert not driver.arguments_of("load")


@ag.kernel
def first_of(out: Buffer[f32], values: Const[tuple]):
    out[0] = math.copysign(1 + isinstance(values[0][0], int), values[0][0])


def test_constants_that_are_equal_but_not_alike():
    out = ag.zeros(1, dtype=ag.float32, device="cpu")
    for value, wanted in [(0.0, 1), (-0.0, -1), (0, 2), (np.float32(0), 1), (-np.float32(0), -1)]:
        first_of(out, ((value,),), groups=1, workgroup=1)
        assert out.item() == wanted


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1


class Filter:
    @functools.cached_property
    def gain(self):
        return 3.0


@ag.kernel
def under_a_test(out: Buffer[f32], make: Const[object], use: Const[object]):
    state = make()
    if out[0] > 0:
        use(state)
    out[1] = use(state)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (Slotted, Slotted.add),
        (types.SimpleNamespace, lambda state: setattr(state, "seen", True)),
        (collections.deque, lambda state: state.append(1)),
    ],
)
def test_an_object_may_not_change_under_a_run_time_test(make, use):
    with pytest.raises(ag.KernelError, match="`state` is changed in place"):
        under_a_test(ag.zeros(2, dtype=ag.float32, device="cpu"), make, use, threads=1)


def test_a_cached_property_is_no_change():
    out = ag.zeros(2, dtype=ag.float32, device="cpu")
    under_a_test(out, Filter, lambda state: state.gain, groups=1, workgroup=1)
    assert out.tolist() == [0, 3]
