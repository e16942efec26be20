"""Every case of `anygpu._checks`. ANYGPU_TEST_FULL=1 runs all of them, every way, everywhere."""

import os

import pytest

from anygpu._checks import Tier, all_cases, run_case
from anygpu._runtime.discovery import get_device

FULL = bool(os.environ.get("ANYGPU_TEST_FULL"))


def cases_of(tier):
    chosen = [case for case in all_cases() if case.tier is tier]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def check(case, device):
    outcome = run_case(case, device, thorough=FULL)
    if outcome.error is not None:
        raise outcome.error
    if outcome.status == "skipped":
        pytest.skip(f"{device}: {outcome.detail}")
    assert outcome.status == "passed", outcome.detail


@pytest.mark.smoke
@cases_of(Tier.SMOKE)
def test_smoke(case, device):
    check(case, device)


@cases_of(Tier.DEFAULT)
def test_default(case, device):
    check(case, device)


if FULL:

    @cases_of(Tier.FULL)
    def test_full(case, device):
        check(case, device)

elif os.environ.get("ANYGPU_TEST_STRICT"):

    @cases_of(Tier.FULL)
    def test_full_on_the_cpu(case):
        check(case, get_device("cpu"))
