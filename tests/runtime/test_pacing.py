"""Submissions start short, and then follow the device's measured speed."""

import numpy as np
import pytest
from fake_gpu import fake_gpu

import anygpu as ag
from anygpu._runtime import pacing
from anygpu._runtime.dry_run import dry_twin
from anygpu._runtime.launcher import Kernel
from anygpu._runtime.profiles import Profile
from anygpu.lang import Buffer, f32, local_id


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))


@Kernel
def _ones(out: Buffer[f32]) -> None:
    out[local_id()] = 1.0


def timed_gpu(monkeypatch, flops, version=None, wait=2e-5, **profile):
    """Its clock runs as if it did so many operations a second. Also gives each trial's time."""
    device, driver = fake_gpu(version=version, profile=Profile(**profile))
    device._is_timed = False
    trials, dispatch = [], driver.real.dispatch

    def timed(launch):
        if launch.groups[0] == pacing._ROW and len(launch.spans) == 1:
            trials.append(launch.groups[1] * pacing._ROW_WORK / flops + wait)
        else:
            dispatch(launch)

    driver.real.dispatch = timed
    monkeypatch.setattr(pacing, "perf_counter", lambda: sum(trials))
    return device, driver, trials


@pytest.mark.parametrize("flops", [3e10, 4e11, 2e12, 6e13])
def test_a_submission_takes_the_time_that_the_profile_allows(monkeypatch, flops):
    device, _, trials = timed_gpu(monkeypatch, flops, submission_seconds=0.004)
    assert device._submission_for(pacing.FIRST_WORK) == pacing.FIRST_WORK and not trials
    assert device._submission_for(1e15) / flops == pytest.approx(0.004, rel=0.02)
    # The slowest needs one trial past the first, to tell its slowness from waiting.
    assert max(trials) < max(0.01, 2 * trials[0]) and sum(trials) < max(0.04, 10 * trials[0])
    count = len(trials)
    device._submission_for(1e16)
    assert len(trials) == count


@pytest.mark.parametrize("wrap", [lambda function: function, ag.jit], ids=["eager", "jit"])
def test_the_first_long_work_is_cut_by_the_measured_speed(monkeypatch, wrap):
    monkeypatch.setattr("anygpu._runtime.devices.FIRST_WORK", 1e6)

    def submissions(flops):
        device, driver, _ = timed_gpu(monkeypatch, flops)
        x = ag.asarray(np.ones((256, 256), np.float32), device=device)
        assert np.all(np.asarray(wrap(lambda x: (x + 1) @ x)(x)) == 512)
        return sum(call[0] == "flush" for call in driver.calls)

    assert submissions(100 * 2 * 256**3 / 4) >= submissions(1e13) + 3


def test_a_long_run_of_small_launches_is_timed_too(monkeypatch):
    device, _, trials = timed_gpu(monkeypatch, 1e13)
    x = ag.zeros(8, dtype=ag.float32, device=device)
    command = _ones(x, groups=1, workgroup=8, work=pacing.FIRST_WORK / 20)
    for count in (5, 60):
        assert not trials
        for _ in range(count):
            device._run(command)
    assert trials and x.tolist() == [1] * 8


def test_a_gpu_that_is_busy_for_once_keeps_its_submissions(monkeypatch):
    idle, busy = (timed_gpu(monkeypatch, f, "1")[0]._submission_for(1e15) for f in (4e12, 1e12))
    assert busy == idle


@pytest.mark.parametrize("flops", [4e11, 2e12, 6e13])
@pytest.mark.parametrize("wait", [1e-3, 3e-3, 2e-2])
def test_waiting_behind_another_program_is_not_taken_for_slowness(monkeypatch, flops, wait):
    device, _, trials = timed_gpu(monkeypatch, flops, wait=wait, submission_seconds=0.01)
    assert 0.01 / 3.1 < device._submission_for(1e15) / flops < 0.01
    assert max(trials) < 3 * wait + 0.005


def test_a_dry_run_times_nothing(monkeypatch):
    twin, driver = dry_twin(timed_gpu(monkeypatch, 1e12)[0])
    twin._submission_for(1e15)
    assert not driver.launched


def test_the_trial_runs_on_every_backend(device):
    with device._locked as driver:
        assert 0 < pacing.measured_work(device, driver) < 1e13
