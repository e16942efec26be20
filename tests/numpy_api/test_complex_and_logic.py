"""Complex arithmetic, truth values, shifts and promotion equal NumPy's."""

import itertools

import numpy as np
import pytest
from random_arrays import assert_same, some_dtype, some_shape, twins

import anygpu as ag
from anygpu._core.dtypes import ELEMENT
from anygpu._ops.index.views import as_pairs, from_pairs

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero|overflow) enc")
FORMULAS = [
    lambda xp, x, y: x * y.conj() - 2j,
    lambda xp, x, y: (x + 1.5) / (y + 0.25j),
    lambda xp, x, y: xp.where(x == y, -x, 3 - y) ** 2,
    lambda xp, x, y: abs(x) * y.real + x.imag,
    lambda xp, x, y: xp.logical_and(x, y != 1) | x.astype(bool),
    lambda xp, x, y: xp.concat([x[None], xp.flip(x)[None] * y]),
]


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.many_kernels] * (n % 4 > 0)) for n in range(12)]
)
def test_complex_formulas(device, seed):
    random, formula = np.random.default_rng(seed), FORMULAS[seed % len(FORMULAS)]
    shape = some_shape(random) if seed % 12 < 6 else (3, 17, 36)
    a, x = twins(random, shape, some_dtype(random, device, "c"), device)
    b, y = twins(random, shape[1:], some_dtype(random, device, "c"), device)
    wanted = np.asarray(formula(np, a, b))
    for call in (formula, ag.jit(formula)):
        got = call(ag, x, y)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_complex_division_neither_overflows_nor_hides_zero(device):
    a = np.array([1e30 + 1e30j, 1e-30j, 1 + 1j, 0, 1, 3 - 4j], np.complex64)
    b = np.array([2e30 - 1e30j, 1e-30, 0, 0, np.inf, -2j], np.complex64)
    got = np.asarray(ag.asarray(a, device=device) / ag.asarray(b, device=device))
    np.testing.assert_allclose(got.view(np.float32), (a / b).view(np.float32), rtol=1e-6)


def test_the_parts_are_views(device):
    z = ag.zeros((2, 3), dtype=ag.complex64, device=device)
    z.real = 1
    z.T.imag[1] = 2
    assert z.tolist() == [[1, 1 + 2j, 1]] * 2
    from_pairs(as_pairs(z)[1])[...] = 5j
    assert z[1].tolist() == [5j] * 3
    assert z.view(ag.float32)[0].tolist() == [1, 0, 1, 2, 1, 0]
    odd = ag.arange(7.0, device=device)[1:].reshape(3, 2)
    assert from_pairs(odd).tolist() == [1 + 2j, 3 + 4j, 5 + 6j]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda z: z < z, "less does not take complex64"),
        (lambda z: z // z, "floor_divide does not take complex64"),
        (lambda z: z.astype(ag.float32), "lose its imaginary part"),
        (lambda z: z.real.fill(1j), "lose its imaginary part"),
        (lambda z: ag.asarray(np.array([1j]), dtype=ag.float32), "lose their imaginary parts"),
        (lambda z: ag.add(z, 1, out=z.real), "does not fit in float32"),
        (lambda z: setattr(z.real, "imag", 0), "no imaginary parts"),
        (lambda z: ag.nn.softmax(z), "complex64"),
    ],
)
def test_nothing_drops_an_imaginary_part(action, message):
    with pytest.raises(TypeError, match=message):
        action(ag.ones(3, dtype=ag.complex64, device="cpu"))


@pytest.mark.many_kernels
@pytest.mark.parametrize("seed", range(6))
def test_shifts_and_truth_values(device, seed):
    random = np.random.default_rng(seed)
    dtype, shape = some_dtype(random, device, "iu"), some_shape(random, (1, 5, 36), 2)
    (a, x), (b, y) = (twins(random, shape, dtype, device, high=high) for high in (100, 70))

    def formula(xp, x, y):
        return (x << y) ^ (x >> y) ^ xp.logical_xor(x, xp.logical_not(y % 3))

    for call in (formula, ag.jit(formula)):
        assert_same(call(ag, x, y), formula(np, a, b), dtype)


def test_integers_beyond_the_dtype_compare_but_do_not_add(device):
    x = ag.asarray([0, 255], dtype=ag.uint8, device=device)
    for _ in range(3):
        assert (x > -1).tolist() == (x != 300).tolist() == (x < 2**70).tolist() == [True, True]
        assert (x < 255).tolist() == [True, False]
        assert (x + 1).tolist() == [1, 0]
        with pytest.raises(OverflowError, match="300 out of bounds for uint8"):
            x + 300


@pytest.mark.default_float32
def test_with_default_float32_promotion_keeps_the_float_across_kinds():
    standard = [d for d in ELEMENT if d != ag.bfloat16]
    for a, b in itertools.product(standard, repeat=2):
        inexact = [d for d in (a, b) if d.kind in "fc"]
        assert ag.result_type(a, b) == (inexact[0] if len(inexact) == 1 else np.result_type(a, b))
        assert ag.can_cast(a, b) == np.can_cast(a, b)
    assert ag.result_type(ag.bfloat16, ag.float16) == ag.float32
    assert ag.result_type(ag.bfloat16, 1j) == ag.result_type(ag.int64, 1j) == ag.complex64
    assert ag.result_type(ag.float64, 1j) == ag.complex128
    assert ag.result_type(ag.int64, 0.5) == ag.float32
    assert ag.result_type(ag.bool, 1) == ag.int64
