"""Reductions and matmul equal NumPy's over random shapes, strides and dtypes."""

import numpy as np
import pytest
from fake_gpu import fake_gpu
from random_arrays import assert_same, exact, some_dtype, some_shape, twins

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.dtypes import is_float

pytestmark = [
    pytest.mark.filterwarnings("ignore:(invalid value|Mean of empty|overflow)"),
    pytest.mark.default_float32,
]
NAMES = ["sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin"]


@pytest.fixture(scope="module")
def large_gpu():
    """Takes the tilings and splits of a card with many multiprocessors."""
    return fake_gpu(compute_units=132)[0]


@pytest.fixture
def place(device, large_gpu, seed):
    return large_gpu if device.name == "cpu" and seed % 2 else device


@pytest.mark.parametrize("seed", range(54))
def test_reductions(place, seed):
    random, name = np.random.default_rng(seed), NAMES[seed % len(NAMES)]
    shape = some_shape(random, (1, 2, 3, 4, 7, 16, 33, 100, 600, 5000))
    dtype = some_dtype(random, place)
    a, x = twins(random, shape, dtype, place, special=True, high=2 if name == "prod" else 50)
    if name == "prod" and is_float(dtype):
        a, x = np.where(a == -2, 1, a), ag.where(x == -2, 1, x)  # keeps products finite
    axis = tuple(np.flatnonzero(random.random(len(shape)) < 0.5).tolist())
    if name.startswith("arg"):
        axis = axis[0] if axis else None
    options = {"axis": axis, "keepdims": bool(random.integers(2))}
    wanted = getattr(np, name)(exact(a), **options)
    for call in (getattr(ag, name), ag.jit(getattr(ag, name))):
        result = call(x, **options)
        if name == "mean":
            limit = {dtypes.float16: 1e-3, dtypes.bfloat16: 8e-3}.get(dtype, 3e-7)  # one rounding
            np.testing.assert_allclose(exact(np.asarray(result)), wanted, rtol=limit)
        else:
            assert_same(result, wanted)


def test_dtypes_of_results():
    for dtype in (
        dtypes.bool_,
        dtypes.int8,
        dtypes.uint16,
        dtypes.int64,
        dtypes.float16,
        dtypes.float64,
    ):
        x = ag.empty((0, 2), dtype=dtype, device="cpu")
        for name in set(NAMES) - {"mean"}:
            assert getattr(x, name)(1).dtype == getattr(np.empty((0, 2), dtype), name)(1).dtype
        assert x.mean(1).dtype == (dtype if is_float(dtype) else dtypes.float32)


def test_reductions_of_nothing(device):
    a, x = np.empty((0, 2), np.float32), ag.empty((0, 2), device=device)
    for name in ("sum", "prod", "mean", "any", "all"):
        assert_same(getattr(x, name)(0), getattr(a, name)(0))
    assert_same(x.T @ x, np.zeros((2, 2)))


def test_zeros_of_either_sign_tie(device):
    x = ag.asarray([[-1.0, -0.0, 0.0], [1.0, 0.0, -0.0]], device=device)
    assert (x.argmax(1).tolist(), x.argmin(1).tolist()) == ([1, 0], [0, 1])


def test_a_long_sum_keeps_its_digits(device):
    x = ag.broadcast_to(ag.asarray(0.1, device=device), (30_000_000,))
    assert float(x.sum()) == pytest.approx(3e6, rel=1e-5)


@pytest.mark.parametrize("units", [1, 2, 16, 64, 132])
def test_the_best_logit_takes_two_launches_on_any_device(units):
    logits = np.random.default_rng(0).standard_normal(262_144, np.float32)
    logits[[70_001, 70_002, 120_000]] = 9
    for registers in (0, 32):
        device, _ = fake_gpu(compute_units=units, simd_registers=registers)
        best = ag.jit(ag.argmax)
        for length in (128_256, 151_936, 262_144):
            assert int(best(ag.asarray(logits[:length], device=device))) == 70_001
            assert len(best._last_plan.commands) == 2


@pytest.mark.parametrize("seed", range(30))
def test_matmul(place, seed):
    random = np.random.default_rng(seed)
    m, n = random.choice([1, 2, 9, 16, 33, 64, 130], 2).tolist()
    k = int(random.choice([1, 3, 16, 50, 128, 2500]))
    batch = some_shape(random, (1, 2, 3), 2)
    dtype = some_dtype(random, place)

    def factor(shape):
        own = tuple(n if random.random() < 0.6 else 1 for n in batch)[random.integers(3) :]
        whole = (k,) if random.random() < 0.1 else (*own, *shape)
        return twins(random, whole, dtype, place, special=True)

    (a, x), (b, y) = factor((m, k)), factor((k, n))
    for call in (ag.matmul, ag.jit(ag.matmul)):
        assert_same(call(x, y), exact(a) @ exact(b), dtype)


def test_f32_factors_are_not_rounded(device):
    a = np.full((40, 40), 1 + 2**-20, np.float32)
    x = ag.asarray(a, device=device)
    assert_same(x @ ag.asarray(np.eye(40, dtype=np.float32), device=device), a)
