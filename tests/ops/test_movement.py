"""Joining, padding, indexing along an axis and triangles, against NumPy."""

import numpy as np
import pytest
from fake_gpu import fake_gpu
from random_arrays import assert_same, some_dtype, some_shape, twins

import anygpu as ag
from anygpu import linalg, nn

pytestmark = [pytest.mark.many_kernels, pytest.mark.default_float32]

SEEDS = pytest.mark.parametrize("seed", range(8))


def drawn(seed, device, extents=(0, 1, 2, 3, 5, 8, 20), least_axes=1):
    random = np.random.default_rng(seed)
    shape = (*some_shape(random, extents, 2), *random.choice(extents, least_axes).tolist())
    host, ours = twins(random, shape, some_dtype(random, device), device, special=True)
    return random, host, ours, int(random.integers(-len(shape), len(shape)))


@SEEDS
def test_joining(device, seed):
    random, host, ours, axis = drawn(seed, device)
    reps = random.integers(0, 4, random.integers(5)).tolist()
    for call in (
        lambda xp, x: xp.concat([x, x[..., ::-1]], axis=axis),
        lambda xp, x: xp.stack([x, x], axis),
        lambda xp, x: xp.tile(x, reps),
        lambda xp, x: xp.repeat(x, seed % 3, axis),
    ):
        assert_same(call(ag, ours), call(np, host), host.dtype)


@SEEDS
def test_padding_and_rolling(device, seed):
    random, host, ours, axis = drawn(100 + seed, device, (1, 2, 3, 5, 8, 40))
    widths = random.choice([0, 0, 1, 4, 19], (host.ndim, 2)).tolist()
    for mode in ("constant", "wrap", "edge", "reflect"):
        assert_same(ag.pad(ours, widths, mode), np.pad(host, widths, mode), host.dtype)
    shift = int(random.integers(-99, 99))
    assert_same(ag.roll(ours, shift, axis), np.roll(host, shift, axis))


@SEEDS
def test_along_an_axis(device, seed):
    random, host, ours, axis = drawn(200 + seed, device, (1, 2, 3, 8, 20))
    shape = [
        n if i == axis % host.ndim or random.random() < 0.6 else 1 for i, n in enumerate(host.shape)
    ]
    indices = np.argsort(random.random(shape), axis).astype(np.int32) - seed % 2 * shape[axis]
    assert_same(ag.take_along_axis(ours, indices, axis), np.take_along_axis(host, indices, axis))
    ag.put_along_axis(ours, indices, ours, axis)  # as if the values had been copied first
    np.put_along_axis(host, indices, host.copy(), axis)
    assert_same(ours, host)


@SEEDS
def test_triangles(device, seed):
    random, host, ours, _ = drawn(300 + seed, device, least_axes=2)
    k = int(random.choice([-(2**40), -3, 0, 1, 17]))
    near = max(k, -99)
    assert_same(ag.tril(ours, k), np.tril(host, near), host.dtype)
    assert_same(ag.triu(ours, k), np.triu(host, near), host.dtype)


@SEEDS
def test_permuted_copies(device, seed):
    random = np.random.default_rng(seed)
    shape = random.permutation([3, *random.choice([16, 31, 33, 64, 100], 2)]).tolist()
    host = random.integers(0, 99, shape).astype(some_dtype(random, device))
    ours = ag.asarray(host, device=device)
    for axes in ((0, 2, 1), (2, 0, 1), (2, 1, 0)):
        assert_same(ag.permute_dims(ours, axes).copy(), host.transpose(axes), host.dtype)


def test_a_transposed_copy_goes_through_tiles_and_may_overlap(device):
    host = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    ours = ag.asarray(host, device=device)
    with ag.profile() as profile:
        ours[...] = ours.T
    assert any("transpose" in event.kernel for event in profile.events)
    assert_same(ours, host.T)


def test_empty_arrays(device):
    empty = ag.ones((0, 3), device=device)
    assert_same(ag.pad(empty, 1, constant_values=2), np.full((2, 5), 2))
    assert ag.roll(empty, 2, 0).shape == ag.tril(empty).shape == (0, 3)
    assert ag.diag_embed(empty).shape == (0, 3, 3)
    assert linalg.solve_triangular(empty[:, :0], empty, upper=True).shape == (0, 3)


def test_bad_indices_are_reported_and_write_nothing(device):
    x = ag.zeros((2, 4), device=device)
    with pytest.raises(IndexError):
        np.asarray(ag.take_along_axis(x, ag.asarray([[4], [0]], device=device)))
    ag.put_along_axis(x, ag.asarray([[4], [-1]], device=device), 7.0, 1)
    with pytest.raises(IndexError):
        np.asarray(x)
    assert_same(x, [[0, 0, 0, 0], [0, 0, 0, 7]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ag.sort(x),
        lambda x: ag.topk(x, 3).indices,
        lambda x: ag.cumsum(x, 1),
        lambda x: ag.roll(x, 3, 1),
        lambda x: ag.tril(x.reshape(-1, 8, 8)),
        lambda x: ag.take_along_axis(x, [[5, 1]]),
        nn.fwht,
    ],
)
def test_rows_past_one_binding_are_taken_in_batches(call):
    small, _ = fake_gpu(max_binding=8192)
    host = np.random.default_rng(0).integers(-9, 9, (70, 64)).astype(np.float32)
    assert_same(call(ag.asarray(host, device=small)), call(ag.asarray(host, device="cpu")))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ag.concat([]), ValueError, "concat needs at least one"),
        (lambda x: ag.concat([x, x.T]), ValueError, r"concat: shapes \(3, 5\) and \(5, 3\)"),
        (lambda x: ag.concat([x, x.to_device("cpu+floor")]), ValueError, "concat got arrays on"),
        (lambda x: ag.stack([x, x[1:]]), ValueError, "stack: shapes"),
        (lambda x: ag.tile(x, -1), ValueError, "tile: counts.*-1"),
        (lambda x: ag.repeat(x, [1, 2], 0), ValueError, "repeat: 2 counts for axis 0"),
        (lambda x: ag.pad(x, -1), ValueError, "pad: widths.*-1"),
        (lambda x: ag.pad(x, [1, 2, 3]), ValueError, r"pad: widths \[1, 2, 3\]"),
        (lambda x: ag.pad(x, 1, "mode"), ValueError, "pad: mode.*'mode'"),
        (lambda x: ag.pad(x[:0], 1, "wrap"), ValueError, "empty axis"),
        (lambda x: ag.roll(x, (1, 2, 3), (0, 1)), ValueError, "roll: shift"),
        (lambda x: ag.take_along_axis(x, [0]), ValueError, "take_along_axis: indices of shape"),
        (lambda x: ag.take_along_axis(x, x), IndexError, "take_along_axis.*float32"),
        (lambda x: ag.put_along_axis(x, [[0]], x, 1), ValueError, "put_along_axis: values"),
        (lambda x: ag.tril(x[0]), ValueError, r"tril needs two.*\(5,\)"),
        (lambda x: linalg.solve_triangular(x, x, upper=True), ValueError, "solve_triangular: sh"),
    ],
)
def test_refusals(call, error, text):
    with pytest.raises(error, match=text):
        call(ag.ones((3, 5), device="cpu"))
