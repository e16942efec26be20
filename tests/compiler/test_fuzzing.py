"""Random programs agree with NumPy, and would not if the compiler had a fault."""

import os

import pytest
from fuzzing import Program

from anygpu._compiler import scratch
from anygpu._ops.map import elementwise

FULL = bool(os.environ.get("ANYGPU_TEST_FULL"))


@pytest.mark.parametrize("seed", range(100 if FULL else 2))
def test_on_every_device(device, seed):
    assert Program(seed).report(device) is None


@pytest.mark.parametrize("seed", range(100, 1000 if FULL else 116))
def test_on_the_cpu(seed):
    assert Program(seed).report("cpu") is None


def forget_overlaps(monkeypatch):
    monkeypatch.setattr(elementwise, "overlaps", lambda *_: False)


def free_temporaries_early(monkeypatch):
    slots = scratch._slots
    monkeypatch.setattr(
        scratch,
        "_slots",
        lambda found, phases: slots(found, {s: [at, at - 1] for s, (at, _) in phases.items()}),
    )


@pytest.mark.parametrize("plant", [forget_overlaps, free_temporaries_early])
def test_a_planted_fault_is_found(plant, monkeypatch):
    plant(monkeypatch)
    reports = (Program(seed).report("cpu", shrink=False) for seed in range(100, 116))
    assert any("differs" in report for report in reports if report)
