"""Elementwise mathematical functions, against NumPy in extended precision."""

import itertools

import numpy as np
import pytest
from accuracy import SPECIAL, assert_ulps, limits, run, samples, wide

import anygpu as ag
from anygpu._core import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ANALYTIC = [
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
REAL = [*ANALYTIC, "exp2", "cbrt", "deg2rad", "rad2deg", "reciprocal", "atan2", "hypot", "pow"]
EXACT = [
    *("floor", "ceil", "trunc", "round", "sign", "signbit", "isnan", "isinf", "isfinite"),
    *("copysign", "nextafter", "nan_to_num"),
]
# Every formula is built of these, so they are the ones that run on every backend.
BASIC = {"expm1", "log1p", "sin", "atan2", "pow", "nextafter", "round"}
ULPS = 4


def on_every_backend(names, chosen=BASIC):
    return [n if n in chosen else pytest.param(n, marks=pytest.mark.many_kernels) for n in names]


def inputs_of(name, dtype):
    """Random ones, and after them every combination of the special values."""
    count = getattr(getattr(np, name), "nin", 1)
    corners = np.array(list(itertools.product(SPECIAL, repeat=count))).astype(dtype)
    return [np.concatenate([samples(dtype, i), corners[:, i]]) for i in range(count)]


def assert_same_zeros(got, wanted):
    zero = wanted == 0
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(wanted[zero]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", on_every_backend(REAL))
def test_real_functions_over_the_whole_range(device, name, dtype):
    inputs = inputs_of(name, dtype)
    got, wanted = run(getattr(ag, name), device, *inputs), getattr(np, name)(*map(wide, inputs))
    assert got.dtype == dtype
    assert_ulps(got, wanted, ULPS, *inputs)
    assert_same_zeros(got, wanted)


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16])
@pytest.mark.parametrize("name", [n for n in REAL + EXACT if n not in ("nextafter", "nan_to_num")])
def test_narrow_floats_are_rounded_once(device, name, dtype):
    inputs = inputs_of(name, dtype)
    got, wanted = run(getattr(ag, name), device, *inputs), getattr(np, name)(*map(wide, inputs))
    if wanted.dtype == bool:
        np.testing.assert_array_equal(got, wanted, strict=True)
    else:
        assert got.dtype == dtype
        assert_ulps(got, wanted, 0.501, *inputs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", on_every_backend(EXACT))
def test_exact_functions(device, name, dtype):
    inputs = inputs_of(name, dtype)
    got, wanted = run(getattr(ag, name), device, *inputs), getattr(np, name)(*inputs)
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert_same_zeros(got, wanted)


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16])
def test_nextafter_steps_in_the_arrays_own_format(device, dtype):
    x, goal = inputs_of("nextafter", dtype)
    wanted = np.nextafter(x, goal).astype(float)
    np.testing.assert_array_equal(run(ag.nextafter, device, x, goal).astype(float), wanted)


def complex_log1p(z):
    """NumPy's loses a small real part."""
    near = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2 + 1j * np.angle(1 + z)
    return np.where(abs(z) < 0.5, near, np.log(1 + z))


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", [*ANALYTIC, "abs", "sign", "angle"])
def test_complex_functions_and_their_special_cases(device, name, dtype):
    z = samples(dtype)
    wanted = complex_log1p(wide(z)) if name == "log1p" else getattr(np, name)(wide(z))
    assert_ulps(run(getattr(ag, name), device, z), wanted, 2 * ULPS, z)
    if name in ("expm1", "log1p", "log2", "log10", "sign"):
        return  # NumPy does not take these from C, whose special cases the standard has
    z = np.resize([complex(*pair) for pair in itertools.product(SPECIAL, repeat=2)], z.size)
    got, wanted = run(getattr(ag, name), device, z.astype(dtype)), getattr(np, name)(z)
    signed = np.isfinite(z)  # C leaves many of the other signs open
    for part in (np.real, np.imag):
        np.testing.assert_allclose(abs(part(got)), abs(part(wanted)), rtol=2e-6)
        np.testing.assert_array_equal(*(np.signbit(part(v)[signed]) for v in (got, wanted)))


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_that_cancel_are_accurate_beside_their_inputs(device, dtype):
    a, b = inputs_of("logaddexp", dtype)
    larger = np.nan_to_num(abs(np.maximum(a, b)))
    got = run(ag.logaddexp, device, a, b)
    assert_ulps(got, np.logaddexp(wide(a), wide(b)), ULPS, a, b, at_least=larger)
    x = a[abs(a) < 1000]
    pi = np.arccos(np.longdouble(-1))
    wanted = np.sin(pi * (wide(x) - np.rint(x))) * (-1) ** np.rint(x) / (pi * x)
    assert_ulps(run(ag.sinc, device, x), np.where(x == 0, 1, wanted), ULPS, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_near_the_ends_of_the_range(device, dtype):
    base = abs(samples(dtype))
    reach = np.random.default_rng(1).uniform(-1, 1, base.size) * 0.69 * limits(dtype).maxexp
    exponent = (reach / np.log(base)).astype(dtype)
    assert_ulps(
        run(ag.pow, device, base, exponent), wide(base) ** wide(exponent), 1, base, exponent
    )


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(device, dtype):
    n, k = np.arange(1, 256, dtype=dtype), np.arange(11, dtype=dtype)
    for function, inputs, wanted in [
        (ag.sqrt, [n * n], n),
        (ag.cbrt, [-(n**3)], -n),
        (ag.hypot, [3 * n, 4 * n], 5 * n),
        (ag.log10, [10**k], k),
        (ag.log2, [2**k], k),
        (ag.pow, [k * 0 + 10, k], 10**k),
        (ag.pow, [-n, n * 0 + 3], -(n**3)),
    ]:
        np.testing.assert_array_equal(run(function, device, *inputs), wanted, function.__name__)


@pytest.mark.many_kernels
def test_complex_powers(device):
    base, exponent = np.random.default_rng(0).normal(size=(2, 99, 2)).view(complex)[..., 0]
    base[:3], exponent[:4] = 0, [0, 2, -1, 0]
    got = run(ag.pow, device, base.astype("complex64"), exponent.astype("complex64"))
    np.testing.assert_allclose(got, base**exponent, rtol=3e-6)


@pytest.mark.many_kernels
def test_subnormal_arguments_of_logarithms(device):
    x = np.array([1e-45, 3e-42, 1e-38], np.float32)
    assert_ulps(run(ag.log, device, x), np.log(wide(x)), ULPS, x)


@pytest.mark.many_kernels
def test_jit_gives_the_same_in_one_launch(device):
    def chain(x, y):
        return ag.atan2(ag.sin(x * 4096.0), ag.hypot(x, y)) + ag.log1p(ag.abs(y))

    x, y = (ag.asarray(samples("float32", i, 50).clip(-1e9, 1e9), device=device) for i in (0, 1))
    fused = ag.jit(chain)
    np.testing.assert_allclose(np.asarray(fused(x, y)), np.asarray(chain(x, y)), 1e-6, 1e-6)


@pytest.mark.many_kernels
def test_rounding_to_decimals(device):
    x = np.append(np.random.default_rng(0).normal(size=200) * 300, [1e38, np.inf]).astype("f4")
    for decimals in (2, -1):
        got = run(lambda a, decimals=decimals: ag.round(a, decimals), device, x)
        np.testing.assert_array_equal(got, np.where(x > 1e30, x, np.round(x, decimals)))
    whole = np.arange(-360, 360, 5, dtype="int32") * 10
    np.testing.assert_array_equal(run(lambda a: ag.round(a, -2), device, whole), whole.round(-2))


@pytest.mark.many_kernels
def test_dtypes_of_results(device):
    small = ag.asarray([-128, 5, 127], dtype=dtypes.int8, device=device)
    assert ag.clip(small, -1000, 6).tolist() == [-128, 5, 6]
    assert ag.clip(small, small.astype(dtypes.int32) * 0 + 200).tolist() == [200] * 3
    assert ag.clip(small, 5.5).tolist() == [5.5, 5.5, 127]
    assert ag.sqrt(small).dtype == dtypes.float16
    assert ag.isfinite(small).tolist() == [True] * 3
    z = ag.asarray([complex(np.nan, -np.inf)], dtype=dtypes.complex64, device=device)
    assert ag.nan_to_num(z, nan=2, neginf=-3).tolist() == [2 - 3j]


REFUSED = {
    "atan2 does not take complex64": lambda x: ag.atan2(x * 1j, x),
    "floor does not take complex64": lambda x: ag.floor(x * 1j),
    "sin takes arrays, lists or numbers, not set": lambda x: ag.sin({1.0}),
    "round: float32 takes from -37 to 37 decimals, not 400": lambda x: ag.round(x, 400),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message](ag.ones(3, ag.float32, device="cpu"))
