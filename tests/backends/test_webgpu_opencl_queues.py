"""What the WebGPU and OpenCL drivers both promise: order, transfers, timing and shortages."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from driver_commands import WORDS, find_device, load_step, open_driver, read_words, zeroed_spans

import anygpu as ag
from anygpu._runtime.backend import Span


@pytest.fixture(scope="module", params=["webgpu", "opencl"])
def driver(request):
    return open_driver(request.param)


@pytest.mark.parametrize("scalars", [1, 1100], ids=["inline", "spilled"])
def test_random_commands_take_effect_in_order(driver, scalars):
    rng = np.random.default_rng(scalars)
    step, spans = load_step(driver, scalars), zeroed_spans(driver, 4) + zeroed_spans(driver, 2)
    model, reads = np.zeros((6, WORDS), "uint32"), []
    recorded = [(0, 1, 5), (4, 0, 6), (2, 2, 7), (3, 4, 8)]
    recording = driver.record([step(spans[a], spans[b], addend) for a, b, addend in recorded])
    for turn in range(1200):
        a, b = rng.permutation(6)[:2]
        # Some stretches have no transfer, so that launches alone fill a submission.
        match 2 if turn % 400 < 150 else rng.choice(6, p=[0.2, 0.2, 0.3, 0.2, 0.08, 0.02]):
            case 0:
                model[a] = data = rng.integers(0, 2**32, WORDS, "uint32")
                driver.upload(spans[a], data.view("uint8"))
                data[:] = 0
            case 1:
                model[a] = model[b]
                driver.copy(spans[a], spans[b])
            case 2:
                model[a] = 3 * model[b] + turn
                driver.dispatch(step(spans[a], spans[b], turn))
            case 3:
                for out, x, addend in recorded:
                    model[out] = 3 * model[x] + addend
                driver.replay(recording)
            case 4:
                reads.append((driver.download([spans[a], spans[b]]), model[[a, b]]))
            case 5:
                driver.synchronize()
    reads.append((driver.download(spans), model))
    for position in rng.permutation(len(reads)):
        wait, expected = reads[position]
        np.testing.assert_array_equal(np.stack(wait()).view("uint32"), expected)
    driver.discard(recording)
    for span in spans[3:5]:
        driver.free(span.allocation)


def test_transfers_larger_than_their_staging(driver):
    size = (70 << 20) + 12
    data = np.arange(size // 4, dtype="uint32").view("uint8")
    allocation = driver.allocate(144 << 20)
    first, second = Span(allocation, 4, size), Span(allocation, (72 << 20) + 8, size)
    driver.upload(first, data)
    driver.copy(second, first)
    wait = driver.download([second])
    driver.upload(second._replace(size=4096), np.zeros(4096, "uint8"))
    assert np.array_equal(wait()[0], data)
    driver.free(allocation)


@pytest.mark.parametrize(("count", "size"), [(300, 4), (24, 700_000)])
def test_many_transfers_wait_their_turn(driver, count, size):
    span, waits = Span(driver.allocate(1 << 20), 0, size), []
    for n in range(count):
        driver.upload(span, np.full(size, n % 251, "uint8"))
        waits.append(driver.download([span]))
    for n in reversed(range(count)):
        assert np.all(waits[n]()[0] == n % 251)
    driver.free(span.allocation)


def test_measure_runs_in_order_and_times_each_launch(driver):
    step, (x,) = load_step(driver), zeroed_spans(driver, 1)
    driver.dispatch(step(x, x, 1))
    starts, durations = np.array(driver.measure([step(x, x, 1)] * 1030)).T
    assert len(starts) == 1030 and starts[0] == 0 and np.all(np.diff(starts) >= 0)
    assert np.all(durations >= 0) and 0 < durations.sum() < 30
    assert np.all(read_words(driver, [x]) == (3**1031 - 1) // 2 % 2**32)
    assert driver.measure([]) == []


def test_the_device_works_after_an_allocation_past_its_limit(driver):
    step, (x,) = load_step(driver), zeroed_spans(driver, 1)
    driver.dispatch(step(x, x, 1))
    with pytest.raises(MemoryError):
        driver.allocate(1 << 50)
    driver.dispatch(step(x, x, 1))
    assert np.all(read_words(driver, [x]) == 4)


@pytest.mark.parametrize("backend", ["webgpu", "opencl"])
def test_threads_on_devices_that_share_a_driver(backend):
    devices = [find_device(backend), find_device(f"{backend}+no-dot")]

    def count(n):
        x = ag.asarray(np.full(500, n, "float32"), device=devices[n % 2])
        for step in range(30):
            x = x + x
            assert np.all(np.asarray(x) == n * 2.0 ** (step + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))


@pytest.mark.parametrize("backend", ["webgpu", "opencl"])
def test_probing_is_quiet_and_work_may_be_running_at_exit(backend):
    name = find_device(backend).name
    script = f"""
import sys, anygpu as ag
x = ag.ones(1 << 20, device="{name}")
for _ in range(70):
    x += x
assert "wgpu" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
