"""A repeated eager call skips its planning, and gives what the first call would have."""

import gc
import weakref

import numpy as np
import pytest
from random_arrays import assert_same, some_dtype, some_shape, twins

import anygpu as ag
from anygpu._ops import launch_cache
from anygpu._ops.map import elementwise
from anygpu._ops.sort import sort_rows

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


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_views_that_differ_only_in_their_offset_share_their_launches(device, plans, dtype):
    a = (np.arange(600 * 4) % 7).astype(dtype).reshape(600, 4)
    x = ag.asarray(a, device=device)
    for i in range(1, 600):
        if i == 300:
            planned = len(plans)
        for each in (a, x):
            each[i, ::-1] = each[i - 1] + 1
            each[i] %= 5
    assert len(plans) == planned
    assert x.tolist() == a.tolist()


def test_an_inline_cache_takes_only_calls_like_its_own(plans):
    a = np.arange(1, 5)
    x, y = (ag.asarray(a * n, ag.float32, device="cpu") for n in (1, 2))
    unlike = [
        (lambda: x / x, a / a),
        (lambda: x / y[::-1], a / (2 * a[::-1])),
        (lambda: x / y.astype(ag.int32), a / (2 * a)),
        (lambda: x / 4.0, a / 4),
        (lambda: 4.0 / x, 4 / a),
        (lambda: ag.jit(lambda x, y: x / y)(x, y), a / (2 * a)),
        (lambda: ag.grad(lambda x: (x / y).sum())(x), 1 / (2 * a)),
    ]
    for call, wanted in unlike:
        for _ in range(3):
            assert (x / y).tolist() == [0.5] * 4
        np.testing.assert_allclose(np.asarray(call()), wanted, rtol=1e-6)
    with pytest.raises(ValueError, match="got arrays on"):
        x / y.to_device("cpu+floor")
    with ag.profile() as profile:
        x / y
    assert len(profile.events) == 1
    whole = ag.asarray(a, device="cpu")
    for default in [ag.float32] * 3 + [ag.float64] * 3:
        with ag.set_default_float(default):
            assert (whole / whole).dtype == default


def test_a_repeated_result_of_no_dimensions_is_still_a_scalar(plans):
    x = ag.ones((), device="cpu")
    for _ in range(4):
        total = old = x + x
        total += 1
        assert (total.item(), old.item()) == (3, 2)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex64"])
def test_single_elements_are_stored_as_numpy_stores_them(dtype):
    a = np.zeros((3, 4), dtype)
    x = ag.asarray(a, device="cpu")
    for each in (a, x):
        each[0, 1], each[-1, -1], each[1], each.T[::-1][1][2] = 2.75, True, 3, np.float64(0.5)
        each[0][True] = each[0] + each[0]
    assert x.tolist() == a.tolist()
    assert [each.item() for each in x.reshape(-1)] == a.reshape(-1).tolist()
    with pytest.raises(IndexError):
        x[3, 0] = 1


def test_a_stored_element_is_seen_by_jit_and_grad():
    x = ag.ones(3, device="cpu")
    x[0] = 1.0

    def cleared(y):
        x[1] = 5.0
        z = y * x
        z[0] = 0.0
        return z.sum()

    assert ag.grad(cleared)(ag.ones(3, device="cpu")).tolist() == [0, 5, 1]
    jitted = ag.jit(cleared)
    for _ in range(2):
        x[1] = 1.0
        assert jitted(ag.ones(3, device="cpu")).item() == 6


@pytest.mark.parametrize("name", ["sort", "argsort"])
def test_a_long_sort_is_planned_only_twice(monkeypatch, plans, name):
    planned, passes = [], sort_rows._passes
    monkeypatch.setattr(sort_rows, "_passes", lambda *x: planned.append(1) or passes(*x))
    for seed in range(4):
        values = np.random.default_rng(seed).standard_normal(300_000, np.float32)
        got = getattr(ag, name)(ag.asarray(values, device="cpu"))
        assert np.array_equal(np.asarray(got), getattr(np, name)(values, stable=True))
    assert len(planned) == 2
