"""Views, arithmetic and assignment equal NumPy's over random shapes, strides and dtypes."""

import numpy as np
import pytest
from random_arrays import assert_same, exact, some_dtype, some_shape, twins

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.dtypes import is_float, promote

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero|overflow) enc")
KINDS = {
    **dict.fromkeys(["add", "multiply", "maximum", "minimum", "less", "not_equal"], "biuf"),
    **dict.fromkeys(["subtract", "floor_divide", "remainder"], "iuf"),
    "bitwise_xor": "b",
    "bitwise_and": "i",
}


def floor_divide(a, b):
    """NumPy's, but for infinities, where the Array API standard prefers `floor(a / b)`."""
    return (
        np.where(np.isinf(a) | np.isinf(b), np.floor(a / b), a // b)
        if is_float(a.dtype)
        else a // b
    )


def some_key(random, shape):
    key = []
    for extent in shape[: random.integers(len(shape) + 1)]:
        ends = [None, None, *range(-extent - 1, extent + 2)]
        if extent and random.random() < 0.25:
            key.append(int(random.integers(-extent, extent)))
        else:
            key.append(slice(*random.choice(ends, 2), random.choice([None, 2, -1, -3])))
        key += [None] * (random.random() < 0.15)
    return (*key, ...)


def test_chains_of_views_address_what_numpys_do():
    random = np.random.default_rng(0)
    for _ in range(1000):
        shape = some_shape(random, (0, 1, 2, 3, 4, 6))
        host = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        layout = ag.empty(shape, device="cpu")._layout
        for _ in range(3):
            key = some_key(random, host.shape)
            host, layout = host[key], layout.indexed(key)
            order = random.permutation(host.ndim).tolist()
            host, layout = host.transpose(order), layout.permuted(order)
            cut = random.integers(host.ndim + 1)
            merged = (int(np.prod(host.shape[:cut])), *host.shape[cut:])
            is_view = np.shares_memory(host.reshape(merged), host) or not host.size
            assert (layout.reshaped(merged) is not None) == is_view
            if is_view:
                host, layout = host.reshape(merged), layout.reshaped(merged)
            places = np.tensordot(layout.strides, np.indices(layout.shape), 1) + layout.offset
            np.testing.assert_array_equal(places, host)


@pytest.mark.parametrize("seed", range(33))
def test_arithmetic(device, seed):
    random, name = np.random.default_rng(seed), list(KINDS)[seed % len(KINDS)]
    shape = some_shape(random)
    other = tuple(n if random.random() < 0.7 else 1 for n in shape)[random.integers(2) :]
    first = some_dtype(random, device, KINDS[name])
    second = first if random.random() < 0.5 else some_dtype(random, device, KINDS[name])
    dtype = promote(first, second)
    (a, x), (b, y) = (
        twins(random, s, d, device, True) for s, d in ((shape, first), (other, second))
    )
    reference = floor_divide if name == "floor_divide" else getattr(np, name)
    wanted = reference(exact(a.astype(dtype)), exact(b.astype(dtype)))
    function = getattr(ag, name)
    for call in (function, ag.jit(function)):
        assert_same(call(x, y), wanted, dtypes.bool_ if name in ("less", "not_equal") else dtype)


def test_float_division_at_its_corners(device):
    corners = np.array([0, 1, -1, 0.1, 7, -7, 2.5, 3e9, np.inf, -np.inf, np.nan], np.float32)
    a, b = corners[:, None], corners
    x, y = ag.asarray(a, device=device), ag.asarray(b, device=device)
    np.testing.assert_allclose(x % y, a % b, rtol=1e-6)
    np.testing.assert_allclose(x // y, floor_divide(a, b), rtol=1e-6)
    powers = np.array([0, 1, 2, 3, -1, -2, 0.5, np.inf, -np.inf, np.nan], np.float32)
    np.testing.assert_allclose(x ** ag.asarray(powers, device=device), a**powers, rtol=2e-5)


@pytest.mark.parametrize("seed", range(16))
def test_conversions(device, seed):
    random = np.random.default_rng(seed)
    source, target = some_dtype(random, device), some_dtype(random, device)
    a, x = twins(random, some_shape(random), source, device, is_float(target))
    if is_float(source) and target.kind == "u":
        a, x = abs(a), abs(x)  # otherwise undefined
    assert_same(x.astype(target), a.astype(target), target)


@pytest.mark.parametrize("seed", range(16))
def test_overlapping_updates_act_on_a_copy(device, seed):
    random = np.random.default_rng(seed)
    side = int(random.choice([5, 16, 70]))
    a, x = twins(random, (side, side), some_dtype(random, device, "iuf"), device)
    target, source = [
        (np.s_[1:], lambda x: x[:-1]),
        (np.s_[:, :-1], lambda x: x[:, 1:]),
        (..., lambda x: x.T),
        (..., lambda x: x[::-1, ::-1]),
        (..., lambda x: x[2]),
        (np.s_[1:], lambda x: x[:-1] * 2 + x[1:]),
        (np.s_[:2], lambda x: x[2:4]),
        ([3, 0, 1], lambda x: x[:3]),
    ][seed % 8]

    def update(x):
        x[target] += source(x)
        x[target] = source(x)

    for call in (update, ag.jit(update)):
        update(a)
        call(x)
        assert_same(x, a)


@pytest.mark.parametrize("seed", range(8))
def test_take(device, seed):
    random = np.random.default_rng(seed)
    shape = (*some_shape(random, (1, 2, 3, 8), 2), 5)
    axis = int(random.integers(len(shape)))
    a, x = twins(random, shape, some_dtype(random, device), device)
    kind = some_dtype(random, device, "iu")
    i, indices = twins(random, some_shape(random, most_axes=2), kind, device, high=shape[axis])
    assert_same(ag.take(x, indices, axis=axis), np.take(a, i.astype(int), axis), a.dtype)


def test_a_bad_index_raises_at_the_next_read_and_only_once(device):
    x = ag.arange(5.0, device=device)
    for index in (5, -6, 2**31 - 1):
        with pytest.raises(IndexError, match="out of range"):
            x[ag.asarray([index], device=device)].tolist()
    with pytest.raises(IndexError, match="out of range"):
        x[[2**32 + 1]]
    assert x[[-5, 4]].tolist() == [0, 4]


def test_a_bad_index_writes_nothing(device):
    x = ag.zeros((3, 2), device=device)
    x[ag.asarray([1, 7], device=device)] = 5.0
    with pytest.raises(IndexError):
        x.tolist()
    assert x.tolist() == [[0, 0], [5, 5], [0, 0]]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x + x.T, ValueError, r"add: shapes \(2, 3\), \(3, 2\) do not broadcast"),
        (lambda x: x[2], IndexError, "index 2 is out of range for an axis of 2"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[[0.5]], IndexError, "integers, not float64"),
        (lambda x: x.reshape(4, -1), ValueError, r"\(2, 3\) does not fit \(4, -1\)"),
        (lambda x: x & x, TypeError, "bitwise_and does not take float32"),
        (lambda x: ag.add(x, 1, out=x.astype(dtypes.int8)), TypeError, "does not fit in int8"),
        (lambda x: ag.add(x, 1, out=ag.broadcast_to(x[0], (2, 3))), ValueError, "read-only"),
        (lambda x: x + x.to_device("cpu+floor"), ValueError, r"add got arrays on cpu and on cpu\+"),
        (lambda x: x @ x.T.to_device("cpu+floor"), ValueError, "matmul got arrays on"),
        (lambda x: x.astype(object), TypeError, "no dtype object"),
        (lambda x: bool(x), ValueError, "not one number"),
        (lambda x: np.isnat(x), TypeError, "numpy.isnat is not supported"),
        (lambda x: x @ x, ValueError, r"\(2, 3\) and \(2, 3\) differ in depth"),
        (lambda x: x @ 2, ValueError, "one dimension or more"),
        (lambda x: x.sum(2), IndexError, "sum: axis 2 is out of range"),
        (lambda x: x.sum((0, -2)), ValueError, "names an axis twice"),
        (lambda x: x[:0].max(0), ValueError, "max: there is no value"),
        (lambda x: ag.max({1, 2}), TypeError, "max takes an anygpu array, not set"),
    ],
)
def test_errors_name_the_cause(action, error, message):
    with pytest.raises(error, match=message):
        action(ag.ones((2, 3), ag.float32, device="cpu"))


def test_wide_numbers_are_not_narrowed():
    x = ag.asarray(np.array([1.0]), device="cpu")
    assert (x * 0.1).item() == 0.1
    assert (ag.asarray([2**40], device="cpu") + 2**33 + 1).item() == 2**40 + 2**33 + 1
