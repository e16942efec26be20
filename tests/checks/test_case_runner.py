"""The runner of operator cases notices each kind of fault, and `anygpu check` reports it."""

import json

import numpy as np
import pytest

import anygpu as ag
from anygpu import _checks
from anygpu._checks import Built, Case, run_case
from anygpu._core.compare import nmse
from anygpu._core.layout import Layout
from anygpu._core.operator import is_tracing
from anygpu._runtime.discovery import get_device
from anygpu.cli import run_command


def doubling(call, **options):
    return Case("double", "planted", lambda d: [d.normal(3, 7)], call, lambda x: 2 * x, **options)


def shifted(x, offset):
    return x._view(x._layout._replace(offset=x._layout.offset + offset))


def leaves_a_gap(x):
    out = ag.empty(x.shape, device=x.device)
    out[:2] = x[:2] * 2
    return out


def writes_outside(offset):
    def call(x):
        out = x * 2
        shifted(out, offset)[...] = out.copy()
        out[...] = x * 2
        return out

    return call


def changes_its_input(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (doubling(lambda x: x * 2.001), "NMSE 2.5e-07, over 1e-12"),
        (doubling(leaves_a_gap), r"at (2, 0) it is nan"),
        (doubling(lambda x: x * 2 + shifted(x, 1) * 0), "at (2, 6) it is nan"),
        (doubling(writes_outside(1)), "wrote after an array of 84 bytes"),
        (doubling(writes_outside(-1)), "wrote before an array of 84 bytes"),
        (doubling(changes_its_input), "input 0 has NMSE"),
        (doubling(lambda x: x._view(Layout.dense(x.shape)) * 2), "eager, offset inputs"),
        (doubling(lambda x: x * (3 if is_tracing() else 2)), "under jit"),
        (doubling(lambda x: x * 2, launches=0), "took 1 launches, not 0"),
        (doubling(lambda x: x * 2, dtype=ag.float16), "gave float32, not float16"),
        (doubling(lambda x: (x * 2)[None]), "shape (1, 3, 7), not (3, 7)"),
        (doubling(lambda x: x.astype(ag.int32)), "is int32"),
        (doubling(lambda x: x @ x), "ValueError: matmul"),
    ],
)
def test_a_planted_fault_fails(case, message):
    outcome = run_case(case, get_device("cpu"), thorough=True)
    assert outcome.status == "failed"
    assert message in outcome.detail


def test_built_inputs_and_needs():
    def inputs(d):
        values = d.normal(5)
        return [Built(values * 2, lambda device: ag.asarray(values, device=device)), 2]

    case = Case("built", "", inputs, ag.multiply, lambda w, factor: w, needs=("int64",))
    assert run_case(case, get_device("cpu")).status == "passed"
    assert run_case(case, get_device("cpu+floor")).detail == "needs int64"


def test_special_values_must_agree_in_place():
    wanted = np.array([1, np.inf, np.nan])
    assert nmse(np.array([1.5, np.inf, np.nan]), wanted) == 0.25
    for got in ([1, -np.inf, np.nan], [1, np.inf, 0], [np.nan, np.inf, np.nan], [1, 9, np.nan]):
        assert nmse(np.array(got), wanted) == np.inf
    assert nmse(np.array([2**62]), np.array([2**62 + 1])) == np.inf
    assert nmse(np.array([1e-30]), np.zeros(1)) == np.inf


@pytest.fixture
def check(monkeypatch, capsys):
    def run(cases, *arguments):
        monkeypatch.setattr(_checks, "all_cases", lambda tier: cases)
        return run_command(["check", *arguments]), *capsys.readouterr()

    return run


def test_the_command_exits_by_the_result(check):
    right, wrong = doubling(lambda x: x * 2), doubling(leaves_a_gap)
    status, text, _ = check([right], "--device", "cpu")
    assert status == 0 and "1 passed, 0 failed" in text and "llvmlite" in text
    status, text, _ = check([wrong, right], "--device", "cpu")
    assert status == 1 and "FAILED double[planted]: eager" in text and "1 passed, 1 failed" in text
    status, text, _ = check([wrong, right], "--device", "cpu", "--json")
    assert status == 1 and [case["nmse"] for case in json.loads(text)["cases"]] == [None, 0]


def test_an_unknown_device_is_one_line(check):
    status, text, errors = check([], "--device", "abacus")
    assert (status, text) == (1, "")
    assert errors.splitlines()[-1].startswith("anygpu: unknown device 'abacus'")


def test_jobs_give_the_same_report(check):
    cases = [case for case in _checks.all_cases() if case.operator in ("add", "exp", "max")]
    runs = [check(cases, "--device", "cpu", "--json", "--jobs", jobs) for jobs in "12"]
    one, two = (json.loads(text) for _, text, _ in runs)
    assert one["passed"] == len(cases) > 4
    assert one["cases"] == two["cases"]
