"""Creation, views and inspection equal NumPy's."""

import numpy as np
import pytest
from random_arrays import assert_same, some_dtype, some_shape, twins

import anygpu as ag


@pytest.mark.many_kernels
@pytest.mark.parametrize(
    "make",
    [
        lambda xp, **k: xp.arange(7, -8, -4, dtype=np.int8, **k),
        lambda xp, **k: xp.arange(3, 3, dtype=np.int32, **k),
        lambda xp, **k: xp.arange(-70_000, 140_001, 3, dtype=np.int32, **k),
        lambda xp, **k: xp.arange(2**32 - 70_001, 2**32, dtype=np.uint32, **k),
        lambda xp, **k: xp.arange(-1, 1, 2**-16, dtype=np.float32, **k),
        lambda xp, **k: xp.linspace(0, 1j, 5, dtype=np.complex64, **k),
        lambda xp, **k: xp.linspace(-5, 5, 7, dtype=np.int32, **k),
        lambda xp, **k: xp.linspace(-8, 8, 2**17 + 1, dtype=np.float32, **k),
        lambda xp, **k: xp.linspace(2, 3, 4, False, dtype=np.float16, **k),
        lambda xp, **k: xp.eye(3, 5, -1, dtype=bool, **k),
        lambda xp, **k: xp.eye(4, 2, 3, dtype=np.float32, **k),
        lambda xp, **k: xp.full((2, 3), [1, 2, 3], np.int16, **k),
        lambda xp, **k: xp.ones_like(xp.zeros((0, 2), np.uint8, **k)),
        lambda xp, **k: xp.full_like(xp.empty((), np.float32, **k), 2.5),
    ],
)
def test_creation(device, make):
    wanted = make(np)
    assert_same(make(ag, device=device), wanted, wanted.dtype)
    assert_same(ag.jit(lambda: make(ag, device=device))(), wanted, wanted.dtype)


def test_a_long_range_of_fractions_is_rounded_once(device):
    got = np.asarray(ag.arange(-1000, 1000, 0.01, device=device))
    np.testing.assert_allclose(got, -1000 + 0.01 * np.arange(200_000), rtol=2**-23, atol=1e-12)


def test_lists_of_arrays_are_joined_on_their_device(device):
    x = ag.arange(2.0, device=device)
    nested = ag.jit(lambda x: ag.asarray([[x[1], 7], x]))(x)
    assert (nested.tolist(), nested.dtype, nested.device) == ([[1, 7], [0, 1]], ag.float64, device)


SHAPINGS = [
    lambda xp, x: xp.flip(x),
    lambda xp, x: xp.flip(xp.atleast_2d(x), (0, -1)),
    lambda xp, x: xp.squeeze(xp.expand_dims(x, (0, -1))),
    lambda xp, x: xp.moveaxis(x[None, ..., None], (0, -1), (-1, 0)),
    lambda xp, x: xp.swapaxes(xp.atleast_2d(x), 0, -1).transpose(),
    lambda xp, x: xp.ravel(x),
    lambda xp, x: xp.array_split(xp.atleast_1d(x), 3, -1)[1],
    lambda xp, x: xp.split(xp.atleast_1d(x), [1, -1])[1],
    lambda xp, x: xp.unstack(xp.stack([x, x], -1), axis=-1)[1],
    lambda xp, x: xp.broadcast_arrays(x, xp.stack([x, x]))[0],
    lambda xp, x: xp.hstack([xp.vstack([x, x])] * 2),
    lambda xp, x: xp.column_stack([xp.atleast_1d(x)] * 2),
    lambda xp, x: xp.meshgrid(x.flatten()[:3], x.flatten()[:2], x.flatten()[:4])[0],
    lambda xp, x: x.reshape(*[1] * 7, *x.shape).T.copy(),
]


@pytest.mark.many_kernels
@pytest.mark.parametrize("seed", range(3 * len(SHAPINGS)))
def test_shaping(device, seed):
    random, shaping = np.random.default_rng(seed), SHAPINGS[seed % len(SHAPINGS)]
    a, x = twins(
        random, some_shape(random, (0, 1, 2, 3, 5)), some_dtype(random, device, "bfc"), device, True
    )
    for call in (shaping, ag.jit(shaping)):
        assert_same(call(ag, x), shaping(np, a), a.dtype)


def test_ten_dimensions_that_do_not_merge(device):
    values = np.arange(2**10, dtype=np.int32).reshape([2] * 10)
    x = ag.asarray(values, device=device)
    assert_same(x.T + x, values.T + values)
    assert_same((x.T - x)[0, 1, 1].sum(axis=(1, 4)), (values.T - values)[0, 1, 1].sum(axis=(1, 4)))


def test_counts_may_be_an_array(device):
    x = ag.arange(3, device=device)
    assert ag.repeat(x, x).tolist() == [1, 2, 2]


def test_limits_and_kinds():
    assert (ag.finfo(ag.complex64).eps, ag.finfo(ag.bfloat16).eps) == (2**-23, 2**-7)
    assert ag.iinfo(ag.zeros(1, ag.uint8, device="cpu")).max == 255
    assert ag.isdtype(ag.bfloat16, "real floating")
    assert not ag.isdtype(ag.bool, ("numeric", ag.int8))
    info = ag.__array_namespace_info__()
    assert list(info.dtypes(device="cpu+floor", kind="real floating")) == ["float32", "float64"]
    assert info.default_dtypes(device="cpu+floor")["indexing"] == ag.int64
    assert info.default_device() in info.devices()


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: ag.arange(0, 5, 0), ValueError, "in steps of 0"),
        (lambda x: ag.arange(1e18, device="cpu"), MemoryError, "more than cpu can hold"),
        (lambda x: ag.arange(200, dtype=ag.int8), OverflowError, "199 out of bounds for int8"),
        (lambda x: ag.linspace(0, 1, -1), ValueError, "num cannot be -1"),
        (lambda x: ag.zeros(2**60, device="cpu"), MemoryError, "cannot hold one array"),
        (lambda x: ag.jit(ag.copy)(ag.broadcast_to(x, (2**50, 2, 3))), MemoryError, "cannot hold"),
        (lambda x: ag.zeros([1] * 65), ValueError, "at most 64 axes"),
        (lambda x: ag.asarray([x, x[0]]), ValueError, "different shapes"),
        (lambda x: ag.asarray(["a"]), TypeError, "no dtype <U1"),
        (lambda x: ag.zeros_like({1}), TypeError, "not set"),
        (lambda x: ag.squeeze(x, 0), ValueError, "does not have extent 1"),
        (lambda x: ag.expand_dims(x, 3), IndexError, "axis 3 is out of range"),
        (lambda x: ag.flip(x, (0, -2)), ValueError, "names an axis twice"),
        (lambda x: ag.flip({1}), TypeError, "flip takes anygpu arrays"),
        (lambda x: ag.split(x, 2, 1), ValueError, "3 entries make no 2 equal parts"),
        (lambda x: ag.reshape(x.T, -1, copy=False), ValueError, "only as a copy"),
        (lambda x: x.T.view(ag.int8), ValueError, "must be contiguous"),
        (lambda x: x.view(ag.int64), ValueError, "whole, aligned int64"),
        (lambda x: ag.isdtype(x.dtype, "float"), ValueError, "not 'float'"),
        (lambda x: ag.finfo(ag.int8), ValueError, "floating dtype, not int8"),
        (lambda x: x.__array_namespace__(api_version="1"), ValueError, "not '1'"),
        (lambda x: range(x[0, 0]), TypeError, "not one integer"),
    ],
)
def test_errors_name_the_cause(action, error, message):
    with pytest.raises(error, match=message):
        action(ag.ones((2, 3), ag.float32, device="cpu"))
