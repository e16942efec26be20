"""With no dtype named, results have NumPy's dtypes and values, whatever the operands are."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from against_numpy import seeds

import anygpu as ag
from anygpu import special
from anygpu.lang import Buffer, f32

DTYPES = [np.dtype(code) for code in "?bhiqBHIQefdFD"]
NUMBERS = [True, 3, 0.1, 2 + 0.1j]
UFUNCS = sorted(
    {
        getattr(np, name).__name__
        for name in ag.__all__
        if isinstance(getattr(np, name, None), np.ufunc) and not getattr(np, name).signature
    }
)
ORDERED = {"less", "less_equal", "greater", "greater_equal", "maximum", "minimum", "fmax", "fmin"}
REAL_ONLY = ORDERED | {"exp2", "float_power"}


def outcome(call, *arguments):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            result = call(*arguments)
        except (TypeError, ValueError, OverflowError) as error:
            return error
    return [np.asarray(part) for part in (result if isinstance(result, tuple) else [result])]


def placed(value, device):
    return ag.asarray(value, device=device) if isinstance(value, np.ndarray) else value


def difference(call, operands, device, may_refuse=False):
    """How our answer differs from NumPy's, if it does."""
    wanted = outcome(call, np, *operands)
    got = outcome(call, ag, *(placed(value, device) for value in operands))
    if isinstance(wanted, Exception):
        return None  # we may take more
    if isinstance(got, Exception):
        return None if may_refuse and isinstance(got, TypeError) else repr(got)
    for ours, theirs in zip(got, wanted, strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        step = 0 if ours.dtype.kind in "biu" else 32 * np.finfo(ours.dtype).eps
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if step else 0
        same = np.isclose(ours, theirs, step, step * size, True) if step else ours == theirs
        if not same.all():
            return f"{ours}, not {theirs}"
    return None


def has_complex(operands):
    return any(np.iscomplexobj(value) for value in operands)


@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs_of_every_pair_of_dtypes(name):
    """On empty arrays, for which no kernel is compiled."""
    arrays = [np.empty(0, dtype) for dtype in DTYPES]
    others = [*NUMBERS, *(dtype.type(1) for dtype in DTYPES), *([number] for number in NUMBERS)]
    calls = [(x,) for x in arrays]
    if getattr(np, name).nin == 2:
        calls = [*itertools.product(arrays, arrays + others), *itertools.product(NUMBERS, arrays)]
    if name == "ldexp":  # NumPy's `ldexp(3, x)` is float16, and so overflows from x = 15 on
        calls = [pair for pair in calls if type(pair[0]) is not int]
    for operands in calls:
        may_refuse = name in REAL_ONLY and has_complex(operands)
        found = difference(lambda xp, *a: getattr(xp, name)(*a), operands, "cpu", may_refuse)
        assert found is None, operands


def drawn_array(random, dtype=None, count=6):
    dtype = dtype or DTYPES[random.integers(len(DTYPES))]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        ends = (limits.min, limits.max) if random.random() < 0.3 else (max(limits.min, -9), 9)
        return random.integers(*ends, count, dtype, endpoint=True)
    values = random.normal(0, 3, count) + (
        1j * random.normal(size=count) if dtype.kind == "c" else 0
    )
    return values > 0 if dtype.kind == "b" else values.astype(dtype)


def drawn_operand(random):
    x = drawn_array(random)
    return [x, x, x.tolist(), x[0], x[0].item()][random.integers(5)]


ARITHMETIC = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "floor_divide",
    "remainder",
    "maximum",
    "minimum",
    "equal",
    "not_equal",
    "less",
    "greater_equal",
    "bitwise_xor",
    "hypot",
    "arctan2",
    "copysign",
    "logaddexp",
]


@pytest.mark.many_kernels
@seeds(4)
def test_values_of_arithmetic(device, seed):
    random = np.random.default_rng(seed)
    for name in ARITHMETIC:
        operands = [drawn_array(random), drawn_operand(random)][:: random.choice([1, -1])]
        may_refuse = name in REAL_ONLY and has_complex(operands)
        for wrap in (lambda f: f, ag.jit):

            def call(xp, *given, name=name, wrap=wrap):
                if xp is np:
                    return getattr(np, name)(*given)
                return wrap(lambda: getattr(ag, name)(*given))()

            assert difference(call, operands, device, may_refuse) is None, (name, operands)


def named(names):
    return {name: lambda xp, *a, name=name: getattr(xp, name)(*a) for name in names.split()}


OF_ONE = {
    **named(
        "sum prod mean std var median ptp nanmean nanvar nanstd nansum nanmedian cumsum cumprod "
        "average cov corrcoef diff trapezoid sinc angle round nan_to_num sqrt exp reciprocal "
        "square histogram unique sort real imag"
    ),
    # On whole ranks: between them, NumPy's float64 result has only the digits of `x`.
    "quantile": lambda xp, x: xp.quantile(x, [0.2, 0.6]),
    "one quantile": lambda xp, x: xp.percentile(x, 30),
    "var without freedom": lambda xp, x: (xp.var(x, ddof=6), xp.nanstd(x, ddof=7)),
    "density": lambda xp, x: xp.histogram(x, 2, (-4, 4), density=True),
    "centred": lambda xp, x: x - x.mean(),
    "powers": lambda xp, x: (x**3, x**0.5, x ** np.float64(2), 2.0**x),
    "fft": lambda xp, x: (xp.fft.fft(x), xp.fft.irfft(x)),
    "norm": lambda xp, x: xp.linalg.norm(x),
    "pad": lambda xp, x: xp.pad(x, 1),
    "linspace": lambda xp, x: xp.linspace(x[0], x[1], 3),
}
# Where NumPy's own answer is an accident: it wraps around, rounds to float16, or is noise about 0.
QUIRKS = {
    "trapezoid": "?bhiqBHIQ",
    "sinc": "?bhiqBHIQe",
    "reciprocal": "?bhiqBHIQ",
    **dict.fromkeys(["angle", "round"], "?"),
    **dict.fromkeys(["histogram", "density", "fft"], "e"),
}
OF_TWO = {
    **named("dot inner outer kron append convolve isclose isin cov"),
    "where": lambda xp, x, y: xp.where(x != 0, x, y),
    "clip": lambda xp, x, y: xp.clip(x, y, None),
    "concatenate": lambda xp, x, y: xp.concatenate([x, y]),
    "a list": lambda xp, x, y: xp.asarray([y, x]),
    "matmul": lambda xp, x, y: x @ y,
    "einsum": lambda xp, x, y: xp.einsum("i,j", x, y),
    "weights": lambda xp, x, y: xp.average(x, weights=abs(xp.asarray(y)) // 8 + 1),
    "searchsorted": lambda xp, x, y: xp.searchsorted(xp.sort(x), y),
    "interp": lambda xp, x, y: xp.interp(y, [-5, -1, 0, 2, 3, 8], x),
    "diff": lambda xp, x, y: xp.diff(x, prepend=y),
    "bincount": lambda xp, x, y: xp.bincount([0, 1, 1, 3, 3, 3], x),
    "full": lambda xp, x, y: xp.full(6, y),
}


@pytest.mark.many_kernels
@seeds(1)
@pytest.mark.parametrize("name", [*OF_ONE, *(f"{name} of two" for name in OF_TWO)])
def test_routines(device, name, seed):
    random = np.random.default_rng([seed, *name.encode()])
    choices = [dtype for dtype in DTYPES if dtype.char not in QUIRKS.get(name, "")]
    first = drawn_array(random, choices[random.integers(len(choices))])
    operands = [first] + ([] if name in OF_ONE else [drawn_operand(random)])
    call = OF_ONE.get(name) or OF_TWO[name.removesuffix(" of two")]
    assert difference(call, operands, device, has_complex(operands)) is None, operands


def test_exact_data_keeps_its_digits(device):
    t = ag.array([1700000000, 1700000010, 1700000060], device=device)
    assert t.std().item() == pytest.approx(26.246692913372705, rel=1e-9)
    assert (t - t.mean()).tolist() == pytest.approx([-70 / 3, -40 / 3, 110 / 3], abs=1e-6)
    assert (t > 1.7e9).tolist() == [False, True, True]
    assert (6.674e-11 * ag.array([1.989e30], device=device) * 5.972e24).item() == pytest.approx(
        6.674e-11 * 1.989e30 * 5.972e24, rel=1e-15
    )
    assert (ag.asarray(np.array([0.1, 0.2]), device=device) == [0.1, 0.2]).tolist() == [True, True]
    x = ag.asarray([50000], device=device)
    assert ((x * 1000003 + 7) % (2**31 - 1)).item() == 608026126


def test_uint64_and_int64_compare_exactly(device):
    a, b = np.array([2**63, 2**53 + 1, 0, 5], np.uint64), np.array([2**63 - 1, 2**53, -1, 5])
    x, y = ag.asarray(a, device=device), ag.asarray(b, device=device)
    assert (x > y).tolist() == (y < x).tolist() == (x != y).tolist() == [True, True, True, False]
    assert (x <= np.int64(-1)).tolist() == [False] * 4
    assert ag.isin(x, y).tolist() == ag.isin(y, x).tolist() == [False, False, False, True]
    assert not ag.array_equal(x[:2], y[:2])


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.arange(np.int8(3)),
        lambda xp: xp.full(2, 2**63),
        lambda xp: xp.nan_to_num(xp.full(1, np.nan, np.float32), nan=np.float64(0.1)),
        lambda xp: xp.arange(np.float32(3)),
        lambda xp: xp.arange(0.0, 4.5, 2.0, dtype=int),
        lambda xp: xp.linspace(np.float32(0), np.float32(1), 3),
        lambda xp: xp.asarray([np.float32(1), 0.1]),
        lambda xp: xp.asarray([0.1, xp.ones((), np.float32)]),
        lambda xp: xp.isclose(xp.asarray([1e9], np.float32), 1e9 + 1, rtol=0),
        lambda xp: xp.linalg.solve(xp.eye(2, dtype=np.float32), xp.asarray([1, 2], np.int8)),
    ],
)
def test_numbers_among_the_arguments(call):
    assert difference(call, [], "cpu") is None


def test_arange_refuses_fractions_as_integers():
    with pytest.raises(ValueError, match=r"int64 cannot count from 0 in steps of 0\.5"):
        ag.arange(0, 5, 0.5, dtype=int)


def test_integer_powers_and_reciprocals():
    x = ag.asarray([2, 1, -1])
    assert ag.reciprocal(x).tolist() == [0, 1, -1]
    for call in (lambda x: x**-1, lambda x: x**x, lambda x: 2**x, ag.jit(lambda x: x**x)):
        with pytest.raises(ValueError, match="power"):
            call(x).tolist()


@pytest.mark.oracle
def test_an_optimizer_finds_the_minimum():
    minimize = pytest.importorskip("scipy.optimize").minimize
    x = ag.linspace(0, 1, 50)
    found = minimize(lambda p: float(ag.sum((p[0] * x - 3 * x) ** 2)), [1.0])
    assert found.x[0] == pytest.approx(3, abs=1e-6)


def made_without_a_dtype():
    whole, rng = ag.arange(1, 5), ag.random.default_rng(0)
    return [
        *(ag.asarray([0.5]), ag.zeros(1), ag.ones(1), ag.empty(1), ag.full(1, 0.5), ag.eye(1)),
        *(ag.arange(0.5), ag.linspace(0, 1, 2), ag.logspace(0, 1, 2), ag.fft.fftfreq(2)),
        *(rng.random(1), rng.normal(whole), ag.random.sobol(2, 1), ag.random.halton(2, 1)),
        *(whole / 2, whole * 0.5, whole * np.float64(0.5), whole * [0.5], (whole * 1j).real),
        *(whole.mean(), whole.std(), ag.median(whole), ag.cov(whole), ag.interp(2, whole, whole)),
        *(ag.sqrt(whole), special.erf(whole), ag.fft.fft(whole).real, ag.linalg.norm(whole)),
        whole * ag.ones(1, ag.float32),
    ]


def test_the_default_float_reaches_cached_launches_and_traces():
    halved = ag.jit(lambda x: x / 2)
    for dtype in [ag.float64] * 3 + [ag.float32] * 3 + [ag.float64]:
        with ag.set_default_float(dtype):
            assert {x.dtype for x in made_without_a_dtype()} == {np.dtype(dtype)}
            assert halved(ag.arange(3)).dtype == dtype
            assert ag.__array_namespace_info__().default_dtypes()["real floating"] == dtype


def test_a_cached_launch_tells_numpy_scalars_from_python_numbers():
    x = ag.ones(3, ag.float32)
    for factor in [0.1] * 3 + [np.float64(0.1)] * 3 + [np.float32(0.1)] * 3:
        np.testing.assert_array_equal(x * factor, np.ones(3, np.float32) * factor, strict=True)


@pytest.mark.default_float32
def test_with_default_float32_a_list_is_not_rounded_beside_float64():
    assert (ag.asarray(np.array([0.1, 0.2])) == [0.1, 0.2]).tolist() == [True, True]


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_threads_follow_the_main_one_unless_they_choose():
    def choose():
        ag.set_default_float(ag.float64)
        return ag.zeros(1).dtype

    with ag.set_default_float("float32"):
        assert in_a_thread(choose) == ag.float64
        assert in_a_thread(lambda: ag.zeros(1).dtype) == ag.zeros(1).dtype == ag.float32
    assert in_a_thread(lambda: ag.zeros(1).dtype) == ag.zeros(1).dtype == ag.float64


@pytest.mark.parametrize("dtype", [None, ag.float16, int])
def test_other_defaults_are_refused(dtype):
    with pytest.raises(ValueError, match="takes float32 or float64, not"):
        ag.set_default_float(dtype)


def test_a_float32_kernel_names_both_ways_out():
    @ag.kernel
    def clear(x: Buffer[f32]) -> None:
        x[0] = 0.0

    with pytest.raises(TypeError, match=r"dtype=ag.float32.*set_default_float\(ag.float32\)"):
        clear(ag.ones(1), threads=1)
