"""What draws must satisfy, with no oracle: supports, frequencies and refusals."""

import itertools
import math

import numpy as np
import pytest

import anygpu as ag
from anygpu import random

pytestmark = pytest.mark.default_float32


@pytest.fixture
def rng(device):
    return random.default_rng(11, device=device)


def assert_frequencies(labels, probabilities):
    """Each label's count is within five standard deviations."""
    labels, p = np.asarray(labels).ravel().astype(np.int64), np.asarray(probabilities, float)
    counts = np.bincount(labels, minlength=p.size)
    assert (abs(counts - labels.size * p) <= 5 * np.sqrt(labels.size * p * (1 - p))).all(), counts


def test_integers_are_unbiased(rng):
    # Without rejection, multiplying favours one residue and a remainder favours the lowest third.
    x = np.asarray(rng.integers(3 << 30, size=40_000, dtype=ag.uint32))
    assert_frequencies(x % 3, [1 / 3] * 3)
    assert_frequencies(x >> 30, [1 / 3] * 3)


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integers_cover_a_whole_dtype_and_its_ends(rng, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    quarter = (high - low + 1) // 4
    for end, parts in ((high + 1, 4), (low + 3 * quarter, 3)):
        x = rng.integers(low, end, 4000, dtype).tolist()
        assert_frequencies([(value - low) // quarter for value in x], [1 / parts] * parts)
        assert_frequencies([value % 2 for value in x], [0.5, 0.5])
    assert set(rng.integers(high - 2, high, 100, dtype, True).tolist()) == {
        high - 2,
        high - 1,
        high,
    }


@pytest.mark.many_kernels
def test_integers_take_arrays_as_bounds(rng, device):
    high = ag.asarray([1, 3, 256], device=device)
    x = np.asarray(rng.integers([0, 1, 254], high, (200, 3), ag.uint8))
    assert [set(column) for column in x.T.tolist()] == [{0}, {1, 2}, {254, 255}]
    one, other = (random.default_rng(1, device=device) for _ in range(2))
    assert one.integers([9] * 8).tolist() == other.integers(9, size=8, dtype=ag.int32).tolist()


def test_uniform_never_reaches_its_upper_end(rng):
    assert set(rng.uniform(1, 1 + 2.0**-22, 400).tolist()) == {1, 1 + 2.0**-23}


@pytest.mark.many_kernels
def test_degenerate_parameters(rng):
    assert set(rng.normal(3, 0, 8).tolist()) == set(rng.uniform(3, 3, 8).tolist()) == {3}
    assert set(rng.gamma(0, 1, 8).tolist()) == set(rng.poisson(0, 8).tolist()) == {0}
    assert [set(rng.bernoulli(p, 400).tolist()) for p in (0, 1)] == [{False}, {True}]
    given = [(0, 0.5), (9, 0), (9, 1), (10**9, 1)]
    assert [set(rng.binomial(n, p, 8).tolist()) for n, p in given] == [{0}, {0}, {9}, {10**9}]
    ends = np.asarray(rng.beta(1e-37, 3e-37, 4000))
    assert set(ends.tolist()) == {0, 1}
    assert_frequencies(ends, [0.75, 0.25])


@pytest.mark.many_kernels
def test_float64_has_all_its_bits(rng, device):
    assert_frequencies(np.asarray(rng.random(4000, ag.float64)) * 2**53 % 4, [0.25] * 4)
    x = rng.normal(ag.asarray(np.array(1e12), device=device), 1, 4000)
    assert x.dtype == ag.float64
    assert abs((np.asarray(x) - 1e12).std() - 1) < 0.05


@pytest.mark.many_kernels
def test_orders_are_equally_likely(rng):
    orders = np.asarray(rng.latin_hypercube(3, 6000)).argsort(axis=0).T.tolist()
    every = list(itertools.permutations(range(3)))
    assert_frequencies([every.index(tuple(order)) for order in orders], [1 / 6] * 6)


@pytest.mark.many_kernels
def test_shuffle_moves_whole_slices_in_place(rng, device):
    values = np.arange(120, dtype=np.int32).reshape(3, 40)
    x = ag.asarray(values, device=device)
    rng.shuffle(x, axis=-1)
    order = np.asarray(x)[0]
    assert sorted(order) == list(range(40)) != order.tolist()
    np.testing.assert_array_equal(np.asarray(x), values[:, order])
    assert rng.permutation(0).shape == rng.choice(0, 0).shape == (0,)


@pytest.mark.many_kernels
@pytest.mark.parametrize("population", [3000, 48_000, 2**31 - 1])
def test_choice_without_replacement_is_distinct_and_even(rng, population):
    x = np.asarray(rng.choice(population, (2, 1500), replace=False)).astype(np.int64)
    assert np.unique(x).size == 3000
    assert_frequencies(x[0] * 4 // population, [0.25] * 4)


@pytest.mark.many_kernels
def test_choice_picks_slices_by_their_probabilities(rng):
    x = np.asarray(rng.choice([[0, 1, 2], [5, 6, 7]], (50, 80), p=[0.1, 0, 0.9], axis=1))
    assert x.shape == (2, 50, 80)
    assert (x[1] == x[0] + 5).all()
    assert_frequencies(x[0], [0.1, 0, 0.9])


@pytest.mark.many_kernels
@pytest.mark.parametrize("length", [1, 16, 300])
def test_categorical_follows_each_row(rng, device, length):
    weights = np.random.default_rng(0).integers(0, 4, (2, length)) * 1e38
    weights[:, -1] = 1e38
    chosen = np.asarray(rng.categorical(ag.asarray(weights.tolist(), device=device), 30_000))
    for row, drawn in zip(weights, chosen, strict=True):
        assert_frequencies(drawn, row / row.sum())


@pytest.mark.many_kernels
def test_categorical_without_replacement_draws_in_turn(rng):
    p = np.array([0.5, 0, 0.3, 0.2])
    first, second = np.asarray(rng.categorical(np.tile(p, (8000, 1)), 2, replace=False)).T
    pairs = p[:, None] * p / (1 - p[:, None]) * (1 - np.eye(4))
    assert_frequencies(4 * first + second, pairs.ravel())


@pytest.mark.many_kernels
def test_multinomial_shares_out_every_trial(rng):
    p = np.array([[0.2, 0, 0.5, 0.3, 0], [0, 0, 0, 0, 1]])
    counts = np.asarray(rng.multinomial([1000, 7], p, (30, 2)))
    assert (counts.sum(axis=-1) == [1000, 7]).all()
    for row, total in zip(p, counts.sum(axis=0), strict=True):
        assert_frequencies(np.repeat(np.arange(5), total), row)
    assert rng.multinomial(4, [1.0]).tolist() == [4]


@pytest.mark.many_kernels
@pytest.mark.parametrize("n", [0, 1, 50_001])
def test_a_latin_hypercube_has_one_point_in_each_slice(rng, n):
    slices = np.floor(np.asarray(rng.latin_hypercube(n, 3)).astype(np.float64) * n)
    np.testing.assert_array_equal(np.sort(slices, axis=0), np.tile(np.arange(n)[:, None], 3))


@pytest.mark.parametrize("sequence", [random.sobol, random.halton])
def test_sequences_skip_and_stay_below_one(device, sequence):
    whole = np.asarray(sequence(40, 9, device=device))
    np.testing.assert_array_equal(np.asarray(sequence(9, 9, skip=31, device=device)), whole[31:])
    for skip in (2**32 - 1, 0xAAAAAAAA):
        assert 0 < np.asarray(sequence(1, 9, skip=skip, device=device)).max() < 1
    assert sequence(0, 3, device=device).shape == (0, 3)
    assert sequence(3, 0, device=device).shape == (3, 0)


REFUSALS = [
    (lambda r: r.normal(0, -1), ValueError, "normal: scale must be 0 or more.*not -1"),
    (lambda r: r.normal(math.nan), ValueError, "loc must be finite"),
    (lambda r: r.normal(1e39), ValueError, "finite in float32"),
    (lambda r: r.normal("1"), TypeError, "loc takes real numbers"),
    (lambda r: r.normal(1j), TypeError, "loc takes real numbers"),
    (lambda r: r.normal([0, 1], size=3), ValueError, r"shape \(2,\) do not fit size \(3,\)"),
    (lambda r: r.normal([0, 1], [1, 2, 3]), ValueError, "normal"),
    (lambda r: r.random(-1), ValueError, "size must be from 0"),
    (lambda r: r.random(2.5), TypeError, "size must be an integer"),
    (lambda r: r.random((2**16, 2**16)), ValueError, r"at most 2\*\*31 - 1"),
    (lambda r: r.random(3, ag.int32), TypeError, "float32 or float64"),
    (lambda r: r.uniform(2, 1), ValueError, "low must not be above high"),
    (lambda r: r.beta([1, 0], 1), ValueError, "a must be above 0.*not 0"),
    (lambda r: r.chisquare(1e-60), ValueError, "df must be above 0"),
    (lambda r: r.poisson(2e9), ValueError, "from 0 to 1,000,000,000"),
    (lambda r: r.binomial(2.5, 0.5), TypeError, "n takes integers"),
    (lambda r: r.binomial(-1, 0.5), ValueError, "n must be from 0"),
    (lambda r: r.bernoulli(1.5), ValueError, "p must be from 0 to 1"),
    (lambda r: r.integers(3, 3), ValueError, "low must be below high"),
    (lambda r: r.integers(257, dtype=ag.uint8), ValueError, "for uint8, must be from 1 to 256"),
    (lambda r: r.integers(2**70), ValueError, "high, for int"),
    (lambda r: r.integers(2, dtype=ag.float32), TypeError, "draws integers"),
    (lambda r: r.choice(3, 4, replace=False), ValueError, "cannot take 4 of 3"),
    (lambda r: r.choice([]), ValueError, "cannot take 1 of 0"),
    (lambda r: r.choice(3, p=[0.5, 0.5]), ValueError, "for 3 items"),
    (lambda r: r.choice(2, p=[0.5, 0.4]), ValueError, "must sum to 1"),
    (lambda r: r.categorical([0, 0]), ValueError, "needs a value above 0"),
    (lambda r: r.categorical([1, 0], 2, replace=False), ValueError, "as many weights above 0"),
    (lambda r: r.multinomial(3, 1.0), ValueError, "at least one category"),
    (lambda r: r.shuffle([1, 2]), TypeError, "takes an anygpu array"),
    (lambda r: r.latin_hypercube(2**22, 1), ValueError, "n, for float32,"),
    (lambda r: random.default_rng(-1), ValueError, "a seed is an integer"),
    (lambda r: random.sobol(1, 4097), ValueError, "d must be from 0 to 4,096"),
    (lambda r: random.halton(2, 1, skip=2**32 - 1, device=r.device), ValueError, "skip"),
]


@pytest.mark.parametrize(("call", "error", "text"), REFUSALS, ids=[text for *_, text in REFUSALS])
def test_bad_arguments_are_refused_and_use_up_nothing(call, error, text):
    rng = random.default_rng(0, device="cpu")
    before = rng.__getstate__()
    with pytest.raises(error, match=text):
        call(rng)
    assert rng.__getstate__() == before


def test_bad_parameters_on_the_device_are_reported(rng, device):
    good, bad = (ag.asarray([1.0, last], device=device) for last in (2.0, math.nan))
    with pytest.raises(ValueError, match="scale must be 0 or more"):
        rng.exponential(bad)
    fast = ag.jit(rng.exponential)
    with pytest.raises(ValueError, match="parameter was out of range"):
        fast(bad).tolist()
    assert min(fast(good).tolist()) > 0
