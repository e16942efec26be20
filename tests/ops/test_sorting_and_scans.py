"""Sorting, selection and running sums, over random shapes, strides and dtypes."""

import numpy as np
import pytest
from random_arrays import assert_same, exact, some_dtype, some_shape, twins

import anygpu as ag
from anygpu._checks.cases import sorting as reference
from anygpu._ops.sort import selection

pytestmark = [pytest.mark.many_kernels, pytest.mark.default_float32]

SEEDS = pytest.mark.parametrize("seed", range(8))


def drawn(seed, device):
    random = np.random.default_rng(seed)
    shape = some_shape(random, most_axes=2)
    axis = int(random.integers(len(shape) + 1))
    shape = (*shape[:axis], int(random.choice([0, 1, 2, 7, 33, 100])), *shape[axis:])
    host, ours = twins(random, shape, some_dtype(random, device), device, special=True)
    return random, exact(host), ours, axis


@SEEDS
def test_sorting(device, seed):
    _, host, ours, axis = drawn(seed, device)
    descending = bool(seed % 2)
    wanted = reference.argsort(host, axis, descending)
    assert_same(ag.argsort(ours, axis, descending=descending), wanted)
    values = ag.sort(ours, axis, descending=descending)
    assert_same(values, np.take_along_axis(host, wanted, axis), ours.dtype)


@SEEDS
def test_running_sums(device, seed):
    _, host, ours, axis = drawn(100 + seed, device)
    with np.errstate(invalid="ignore"):
        assert_same(ag.cumsum(ours, axis), np.cumsum(host, axis))


def test_lengths_around_every_boundary(device):
    random = np.random.default_rng(0)
    for length in (2**bits + off for bits in range(7, 15) for off in (-1, 0, 1)):
        host = random.integers(-999, 999, (2, length)).astype(np.float32)
        ours = ag.asarray(host, device=device)
        assert_same(ag.argsort(ours), np.argsort(host, kind="stable"))
        assert_same(ag.cumsum(ours, 1), np.cumsum(host, 1))
        for k in (1, 100, length - 1):
            assert_same(ag.topk(ours, k).indices, reference.topk(host, k)[1])


@pytest.mark.parametrize("length", [8, 3000])
@pytest.mark.parametrize("descending", [False, True])
def test_zeros_keep_their_order_and_their_signs(device, length, descending):
    host = np.random.default_rng(0).choice(np.float32([0.0, -0.0]), length)
    result = ag.sort(ag.asarray(host, device=device), descending=descending)
    assert np.asarray(result).tobytes() == host.tobytes()


def test_topk_of_equal_values_takes_the_first(device):
    values, indices = ag.topk(ag.full(30_000, -np.inf, device=device), 700, sorted=False)
    assert_same(values, np.full(700, -np.inf))
    assert sorted(indices.tolist()) == list(range(700))


def test_topk_sorts_when_k_is_too_large_for_a_workgroup(device, monkeypatch):
    monkeypatch.setattr(selection, "_LONGEST_SPAN", 1024)
    host = np.random.default_rng(0).standard_normal((2, 2000), np.float32)
    for k in (10, 64, 65, 1999):
        assert_same(ag.topk(ag.asarray(host, device=device), k).indices, reference.topk(host, k)[1])


def test_topk_of_nothing(device):
    assert ag.topk(ag.ones((3, 5), device=device), 0).values.shape == (3, 0)
    assert ag.topk(ag.ones((0, 5), device=device), 2).indices.shape == (0, 2)


def test_a_long_float_sum_does_not_stall(device):
    """Added one at a time in float32, tenths drift by a part in a hundred."""
    for shape in ((2_000_000, 1), (200_000, 16)):
        sums = np.asarray(ag.cumsum(ag.full(shape, 0.1, device=device), 0))
        wanted = np.arange(1, shape[0] + 1) * float(np.float32(0.1))
        np.testing.assert_allclose(sums[:, -1], wanted, rtol=2e-5)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ag.sort(x, 2), IndexError, "sort: axis 2"),
        (lambda x: ag.argsort({1, 2}), TypeError, "argsort takes anygpu arrays, not set"),
        (lambda x: ag.topk(x, 6), ValueError, r"topk: k is 6.*\(3, 5\)"),
        (lambda x: ag.topk(x, -1), ValueError, "topk: k is -1"),
        (lambda x: ag.topk(x, 1.5), ValueError, "topk: k is 1.5"),
        (lambda x: ag.cumsum(x, -3), IndexError, "cumsum: axis -3"),
    ],
)
def test_refusals(device, call, error, text):
    with pytest.raises(error, match=text):
        call(ag.ones((3, 5), device=device))
