"""Seeded draws against SciPy's distributions and sequences."""

import os

import numpy as np
import pytest

from anygpu import random
from anygpu._core import dtypes

stats = pytest.importorskip("scipy.stats")
pytestmark = [pytest.mark.oracle, pytest.mark.many_kernels, pytest.mark.default_float32]

SAMPLES = 2_000_000 if os.environ.get("ANYGPU_TEST_FULL") else 100_000
UNLIKELY = 1e-5
TAILS = np.geomspace(20 / SAMPLES, 0.01, 6)
LEVELS = np.unique([*TAILS, *np.linspace(0.02, 0.98, 49), *(1 - TAILS)])

CONTINUOUS = {
    "uniform": (lambda a, b: stats.uniform(a, b - a), [(0, 1), (-3e38, 3e38), (1e-30, 2e-30)]),
    "normal": (stats.norm, [(0, 1), (-5, 1e-3), (0, 1e30)]),
    "laplace": (stats.laplace, [(0, 1), (7, 1e6)]),
    "exponential": (lambda scale: stats.expon(0, scale), [(1,), (1e-20,)]),
    "gamma": (
        lambda shape, scale: stats.gamma(shape, 0, scale),
        [(1e-3, 1), (0.05, 1e20), (0.999, 1), (1, 3), (2.5, 1), (100, 1), (1e6, 1), (1e10, 1)],
    ),
    "chisquare": (stats.chi2, [(0.1,), (1,), (1e7,)]),
    "beta": (stats.beta, [(1e-4, 3e-4), (0.5, 0.5), (1, 1), (2, 0.3), (0.01, 1e5), (1e8, 3e8)]),
    "standard_t": (stats.t, [(0.1,), (1,), (2.5,), (1e9,)]),
    "f": (stats.f, [(0.2, 0.3), (1, 1), (5, 40), (1e6, 1e6)]),
}
DISCRETE = {
    "poisson": (stats.poisson, [(1e-3,), (1,), (9.99,), (10,), (14.5,), (300,), (1e6,), (1e9,)]),
    "binomial": (
        stats.binom,
        [
            *[(1, 0.3), (19, 0.5), (20, 0.5), (21, 0.52), (100, 0.97), (1000, 0.011)],
            *[(10**9, 3e-9), (10**9, 1 - 3e-9), (10**9, 1 - 3e-8), (10**9, 0.5), (10**6, 0.3)],
        ],
    ),
}


def listed(families):
    cases = [(name, given) for name, (_, sets) in families.items() for given in sets]
    return pytest.mark.parametrize(("name", "given"), cases, ids=str)


def assert_fits(sample, edges, below):
    """A chi-squared test of the bins that end at `edges`, with probabilities `below` them."""
    counts = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
    expected = np.diff([0, *below, 1]) * sample.size
    assert not counts[expected == 0].any()
    assert np.count_nonzero(expected) > 1
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > UNLIKELY


def check_continuous(device, name, given, dtype):
    sample = getattr(random.default_rng(1, device=device), name)(*given, SAMPLES, dtype=dtype)
    assert sample.dtype == dtype
    sample, law = np.asarray(sample).astype(np.float64), CONTINUOUS[name][0](*given)
    assert not np.isnan(sample).any()
    # Bins end halfway between two float32, within the normal range and clear of a beta's 1.
    limits = np.finfo(np.float32)
    edges = np.clip(
        law.ppf(LEVELS), limits.min * 0.9, 0.9999 if name == "beta" else limits.max * 0.9
    )
    edges = np.unique(np.where(abs(edges) < 1e-35, 1e-35, edges).astype(np.float32))
    edges = (edges.astype(np.float64) + np.nextafter(edges, np.float32(np.inf))) / 2
    assert_fits(sample, edges, law.cdf(edges))


@listed(CONTINUOUS)
def test_float32(device, name, given):
    check_continuous(device, name, given, dtypes.float32)


@listed(CONTINUOUS)
def test_float64(device, name, given):
    check_continuous(device, name, given, dtypes.float64)


@listed(DISCRETE)
def test_counts(device, name, given):
    sample = np.asarray(getattr(random.default_rng(1, device=device), name)(*given, SAMPLES))
    law = DISCRETE[name][0](*given)
    edges = np.unique(law.ppf(LEVELS))
    assert_fits(sample, edges, law.cdf(edges))
    # Wide bins would hide a sampler that skips integers.
    if law.std() > 100:
        assert stats.chisquare(np.bincount(sample % 64, minlength=64)).pvalue > UNLIKELY


def test_multinomial_margins_are_binomial(device):
    p = np.array([0.3, 0, 0.001, 0.2, 0.499])
    counts = np.asarray(random.default_rng(1, device=device).multinomial(500, p, SAMPLES))
    for group in ([0], [2], [4], [0, 3], [2, 4]):
        law = stats.binom(500, p[group].sum())
        edges = np.unique(law.ppf(LEVELS))
        assert_fits(counts[:, group].sum(axis=1), edges, law.cdf(edges))


@pytest.mark.filterwarnings("ignore:The balance properties")
@pytest.mark.parametrize(("n", "d", "skip"), [(70, 4096, 0), (33, 1111, 70_000), (9, 7, 2**24 - 9)])
def test_sobol_equals_scipy(device, n, d, skip):
    engine = stats.qmc.Sobol(d, scramble=False)
    wanted = (engine.fast_forward(skip) if skip else engine).random(n)
    np.testing.assert_array_equal(np.asarray(random.sobol(n, d, skip=skip, device=device)), wanted)


def test_every_sobol_direction_equals_scipy():
    points = [
        random.sobol(1, 4096, skip=2**k - 1, dtype=dtypes.float64, device="cpu")
        for k in range(1, 33)
    ]
    wanted = stats.qmc.Sobol(4096, scramble=False, bits=32)._sv.T / 2**32
    np.testing.assert_array_equal(np.concatenate([np.asarray(p) for p in points]), wanted)


@pytest.mark.parametrize(("n", "d", "skip"), [(70, 1200, 0), (33, 5, 10**5)])
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_halton_equals_scipy(device, n, d, skip, dtype):
    wanted = stats.qmc.Halton(d, scramble=False).fast_forward(skip).random(n)
    got = np.asarray(random.halton(n, d, skip=skip, dtype=dtype, device=device))
    np.testing.assert_allclose(got, wanted, rtol=8 * np.finfo(dtype).eps)
