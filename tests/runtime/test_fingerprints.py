"""A later process skips tracing our own kernels, and never takes one kernel for another."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anygpu as ag
from anygpu._runtime import fingerprint as module
from anygpu._runtime.fingerprint import fingerprint
from anygpu.lang import atomic_add, atomic_max, f16, f32
from anygpu.lang._target import Target
from anygpu.quant._formats import FORMATS

COUNTS_TRACES = """
import anygpu as ag
from anygpu._runtime import fingerprint
from anygpu.lang._function import Function

fingerprint._STARTED = float("inf")  # the copy is new, but nobody is editing it
traced, specialize = [], Function.specialize
Function.specialize = lambda *arguments: traced.append(0) or specialize(*arguments)
x = ag.asarray([5.0, 7.0], ag.float32, device="cpu")
print((x + 2).tolist(), (x - 2).tolist(), len(traced))
"""


@pytest.fixture
def stamped(monkeypatch):
    monkeypatch.setattr(module, "_package_stamp", lambda: "stamp")


def test_different_values_have_different_names(stamped):
    values = [
        *(1, 1.0, True, "1", 0.0, -0.0, None, (1,), [1], f16, f32, Target(), Target(int64=True)),
        *(atomic_add, atomic_max, *FORMATS.values()),
    ]
    names = [fingerprint(value) for value in values]
    assert None not in names
    assert len(set(names)) == len(values)


def test_code_and_objects_from_outside_have_no_name(stamped):
    for value in (lambda x: x, ag.jit(abs), object(), Path, [1, (Path(),)], [].append):
        assert fingerprint(value) is None


def test_a_second_process_traces_nothing_until_the_source_changes(tmp_path):
    copy = shutil.copytree(Path(ag.__file__).parent, tmp_path / "anygpu")
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "ANYGPU_CACHE_DIR": f"{tmp_path}/cache"}

    def run():
        command = [sys.executable, "-c", COUNTS_TRACES]
        return subprocess.check_output(command, env=variables, text=True).strip()

    assert run() == "[7.0, 9.0] [3.0, 5.0] 2"
    assert run() == "[7.0, 9.0] [3.0, 5.0] 0"
    with (copy / "lang" / "_math.py").open("a") as file:
        file.write("\n")
    assert run() == "[7.0, 9.0] [3.0, 5.0] 2"
