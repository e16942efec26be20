"""Special functions, against SciPy."""

import pickle

import numpy as np
import pytest
from accuracy import SPECIAL, assert_ulps, run, samples, wide

from anygpu import special

scipy_special = pytest.importorskip("scipy.special")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
ULPS = 8  # in float64, some of these are the reference's


def points(dtype):
    evenly = np.linspace(-40, 40, 3001), np.linspace(-1, 1, 2001)
    return np.concatenate([samples(dtype), *evenly, SPECIAL]).astype(dtype)


def compare(name, device, x, wanted=None, **options):
    got = run(getattr(special, name), device, x)
    assert got.dtype == x.dtype
    wanted = getattr(scipy_special, name)(x.astype(float)) if wanted is None else wanted
    return assert_ulps(got, wide(wanted), ULPS, x, **options)


@DTYPES
@pytest.mark.many_kernels
@pytest.mark.parametrize("name", ["erf", "erfinv", "expit", "logit", "ndtri"])
def test_over_the_whole_range(device, name, dtype):
    compare(name, device, points(dtype))


def upper_tail(x, variance):
    """SciPy's own rounds the square, which costs up to 1,500 ULP."""
    x = wide(x)
    scaled = scipy_special.erfcx((abs(x) / np.sqrt(wide(np.array(2 * variance)))).astype(float))
    head = np.round(abs(x) * 2**20) / 2**20
    decay = np.exp(-(head**2) / (2 * variance))
    tail = (
        scaled * decay * np.exp(-np.nan_to_num((abs(x) - head) * (abs(x) + head)) / (2 * variance))
    )
    return np.where(x < 0, 2 - tail, tail)


@DTYPES
def test_tails_keep_their_digits(device, dtype):
    x = points(dtype)
    compare("erfc", device, x, upper_tail(x, 0.5))
    np.testing.assert_allclose(
        upper_tail(x, 0.5), scipy_special.erfc(x.astype(float)), 1e-12, 1e-300
    )


@DTYPES
@pytest.mark.many_kernels
def test_the_normal_distribution(device, dtype):
    x = points(dtype)
    compare("ndtr", device, x, upper_tail(-x, 1) / 2)
    above = np.log1p(-upper_tail(x, 1) / 2)
    compare("log_ndtr", device, x, np.where(x < 0, scipy_special.log_ndtr(x.astype(float)), above))
    assert run(special.ndtr, device, x * 0)[0] == 0.5


@DTYPES
def test_gammaln(device, dtype):
    x = np.append(points(dtype), 2 + np.exp2(-np.arange(50.0)).astype(dtype))
    x = x[x != -np.inf]  # where SciPy gives -inf, and C inf
    # SciPy's loses digits beside the zeros at 1 and 2, so a series in its ζ stands in there.
    t, k = wide(x) - np.rint(x), np.arange(2, 40)
    terms = [0, 1 - np.euler_gamma, *((-1) ** k * scipy_special.zetac(k) / k)]
    near = np.polynomial.polynomial.polyval(t, terms) - np.where(x < 1.5, np.log1p(t), 0)
    wanted = np.where(abs(x - 1.5) < 1, near, scipy_special.gammaln(x.astype(float)))
    # For negative arguments, two logarithms are subtracted.
    compare("gammaln", device, x, wanted, at_least=np.where(x < 0, 4, 0))


@pytest.mark.many_kernels
def test_xlogy(device):
    x, y = (v.ravel().astype("float32") for v in np.meshgrid(SPECIAL, SPECIAL))
    np.testing.assert_allclose(run(special.xlogy, device, x, y), scipy_special.xlogy(x, y), 1e-6)


def test_functions_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(special.erf)) is special.erf
