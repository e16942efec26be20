"""Runs many cases, in this process or in several."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Any

from anygpu._checks.case import Case, all_cases
from anygpu._checks.runner import Outcome, run_case
from anygpu._errors import DeviceError, DeviceLostError
from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device

_NEIGHBOURS = 4  # cases that go to one process together, since they tend to share kernels


def run_cases(cases: list[Case], device: Device, jobs: int = 1) -> Iterator[Outcome]:
    """One outcome for each case, in order. Most of the time is compiling, which jobs share out."""
    device.synchronize()  # a device that cannot open is one error, not one for each case
    pending = (run_case(c, device) for c in cases) if jobs == 1 else _in_jobs(cases, device, jobs)
    done = 0
    try:
        for outcome in pending:
            done += 1
            yield outcome
    except DeviceLostError as error:
        yield Outcome(cases[done], "failed", str(error), math.inf)
        yield from (Outcome(case, "skipped", "the device was lost") for case in cases[done + 1 :])


def _in_jobs(cases: list[Case], device: Device, jobs: int) -> Iterator[Outcome]:
    pool = ProcessPoolExecutor(jobs, get_context("spawn"))
    run = functools.partial(_run_named, device.name)
    try:
        results = pool.map(run, [case.name for case in cases], chunksize=_NEIGHBOURS)
        for case, (fields, verdicts) in zip(cases, results, strict=True):
            device._verdicts.update(verdicts)
            yield Outcome(case, *fields)
    except BrokenProcessPool:
        raise DeviceError(f"{device} ended a process; one job at a time shows where") from None
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _by_name() -> dict[str, Case]:
    return {case.name: case for case in all_cases()}


def _run_named(device: str, name: str) -> tuple[tuple[Any, ...], dict[str, str]]:
    outcome = run_case(_by_name()[name], get_device(device))
    return (outcome.status, outcome.detail, outcome.nmse), get_device(device)._verdicts
