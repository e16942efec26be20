"""How much work one submission may hold, from a time measured on the device.

A watchdog resets a GPU that spends about two seconds on one. So every device starts with
submissions that the slowest can finish, and is timed when larger work first comes.
"""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from anygpu._runtime import cache
from anygpu._runtime.backend import Driver
from anygpu._runtime.hazards import Hazards
from anygpu._runtime.launcher import Kernel
from anygpu._runtime.storage import Storage
from anygpu.lang import Buffer, f32, fma, local_id, unroll
from anygpu.lang._arguments import Binding
from anygpu.lang._types import ELEMENTS

if TYPE_CHECKING:
    from anygpu._runtime.devices import Device

FIRST_WORK = 2e9  # operations; a hundredth of what the slowest GPUs do in two seconds
_THREADS, _CHAINS, _TURNS, _UNROLLED = 128, 8, 64, 8
_ROW = 256  # workgroups
_ROW_WORK = 2.0 * _ROW * _THREADS * _CHAINS * _TURNS * _UNROLLED
_MOST_ROWS = 4096
_LONG_ENOUGH = 2e-3  # seconds, against which the host's part is small
_OVER_FIRST = 1.5  # times the first trial's time, so that waiting is at most two thirds of the last
_REPEATS = 3


class _Word(NamedTuple):
    storage: Storage

    def _binding(self) -> Binding:
        return Binding(self.storage, 0, 4, ELEMENTS["float32"])


@Kernel
def _multiply_add(out: Buffer[f32], factor: f32) -> None:
    sums = [f32(local_id() + chain) for chain in unroll(_CHAINS)]
    for _turn in range(_TURNS):
        for _ in unroll(_UNROLLED):
            sums = [fma(value, factor, factor) for value in sums]
    if sum(sums) < 0.0:  # never, but the compiler cannot know that
        out[0] = 0.0


def _seconds(driver: Driver, word: _Word, rows: int) -> float:
    command = _multiply_add(word, 0.5, groups=(_ROW, rows), workgroup=_THREADS, work=0)
    launches = command.launches({}, Hazards())
    started = perf_counter()
    for launch in launches:
        driver.dispatch(launch._replace(barrier=True))
    driver.synchronize()
    return perf_counter() - started


def measured_work(device: Device, driver: Driver) -> float:
    """Trials grow until one is long enough, fourfold only while short. The caller holds the device.

    A busy machine can only make the device seem slower, so the best rate ever seen is kept.
    """
    adapter, word, rows = device.adapter, _Word(Storage(device, 16)), 1
    entry = ("peak rate", adapter.description, adapter.driver)
    known = rate = float(cache.load(*entry) or 0)
    _seconds(driver, word, rows)  # which compiles, and waits for earlier work
    enough = 0.0
    while True:
        seconds = min(_seconds(driver, word, rows) for _ in range(_REPEATS))
        rate = max(rate, rows * _ROW_WORK / seconds)
        # The first time may be all waiting, behind the work of another program.
        enough = enough or max(_LONG_ENOUGH, _OVER_FIRST * seconds)
        if seconds >= enough or rows >= _MOST_ROWS:
            break
        rows = min(rows * (4 if 4 * seconds < _LONG_ENOUGH else 2), _MOST_ROWS)
    if rate > known:
        cache.store(repr(rate).encode(), *entry)
    return rate * device.capabilities.profile.submission_seconds
