"""A repeated eager call skips its planning, and gives what the first call would have."""

import gc
import weakref

import numpy as np
import pytest
from random_arrays import assert_same, some_dtype, some_shape, twins

import anygpu as ag
from anygpu._ops import launch_cache
from anygpu._ops.map import elementwise

pytestmark = pytest.mark.default_float32


@pytest.fixture
def plans(monkeypatch):
    """Each elementwise launch that had to be planned."""
    seen, plan = [], elementwise._command
    monkeypatch.setattr(launch_cache, "_known", {})
    monkeypatch.setattr(elementwise, "_command", lambda output: seen.append(1) or plan(output))
    return seen


@pytest.mark.parametrize("seed", range(8))
def test_new_values_and_numbers_reach_the_kernel(device, plans, seed):
    random = np.random.default_rng(seed)
    shape, dtype = some_shape(random, (1, 3, 8, 36), 3), some_dtype(random, device, "iufc")
    for number in range(5):
        planned = len(plans)
        a, x = twins(np.random.default_rng(seed), shape, dtype, device)
        x += number
        a += np.array(number, dtype)
        chosen = ag.where(x == 4, number + 1, x * 2)
        assert_same(chosen, np.where(a == 4, number + 1, a * 2), dtype)
    assert len(plans) == planned


def test_calls_that_differ_only_in_aliasing_are_told_apart(device, plans):
    for _ in range(3):
        x, y, out = (ag.asarray([n, n + 1.0, n + 2], device=device) for n in (1, 10, 0))
        assert (x * x).tolist() == [1, 4, 9]
        assert (x * y).tolist() == [10, 22, 36]
        assert ag.add(x[:2], y[:2], out=out[1:]).tolist() == [11, 13]
        assert ag.add(x[:2], y[:2], out=x[1:]).tolist() == [11, 13]
        assert ag.negative(y, out=out) is out


def test_numbers_that_do_not_fit_are_handled_as_in_a_first_call(plans):
    x, whole = ag.ones(2, device="cpu"), ag.ones(2, ag.int32, device="cpu")
    for _ in range(3):
        assert ((x * 2.0).tolist(), (whole + 1).tolist()) == ([2, 2], [2, 2])
        whole.fill(1.5)
    assert (x * 1e300).tolist() == [np.inf, np.inf]
    with pytest.raises(OverflowError):
        whole + 2**31


def test_a_function_of_several_launches(device, plans):
    @launch_cache.launch_cached
    def picked(x, rows, scale=1.0):
        return ag.take(x * scale, rows)[::-1]

    for first in range(4):
        x, rows = (
            ag.arange(5.0, device=device),
            ag.asarray([first, 4], dtype=ag.int32, device=device),
        )
        assert picked(x, rows, scale=2.0).tolist() == [8, 2 * first]
        assert picked(x, rows).tolist() == [4, first]
    with pytest.raises(IndexError):
        picked(x, rows + 1).tolist()


def test_a_function_that_reads_or_uploads_is_run_each_time(plans):
    offsets = iter(range(100))
    reading = launch_cache.launch_cached(lambda x: x * x[0].item())
    uploading = launch_cache.launch_cached(lambda x: x + ag.asarray([next(offsets)], device="cpu"))
    for value in range(4):
        x = ag.full(1, float(value), device="cpu")
        assert reading(x).item() == value**2
    assert len({uploading(x).item() for _ in range(5)}) == 5


def test_nothing_keeps_an_operand_alive(plans):
    gc.disable()
    try:
        for _ in range(3):
            x = ag.ones(1000, device="cpu")
            used, alive = x.device._pool.used - 4096, weakref.ref(x)
            x = x * 2 + x
            device = x.device
            del x
            assert (alive(), device._pool.used) == (None, used)
    finally:
        gc.enable()
