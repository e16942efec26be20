"""Transcendental functions, against NumPy in float64."""

import numpy as np
import pytest

import anygpu as ag
from anygpu import lang
from anygpu.lang import Buffer, Const, f32, f64, global_id

pytestmark = pytest.mark.default_float32
ULP = 2.0**-23
RANDOM = np.random.default_rng(0)
SIZES = np.exp2(RANDOM.uniform(-125, 127, 4000))  # of every exponent
SIGNED = SIZES * RANDOM.choice([-1, 1], SIZES.size)
NEAR_ZERO = RANDOM.uniform(-12, 12, 4000)


@ag.kernel
def apply(out: Buffer[f32], x: Buffer[f32], function: Const[object]):
    if global_id() < x.size:
        out[global_id()] = function(x[global_id()])


def both(name, device, *parts):
    x = np.concatenate(parts).astype(np.float32)
    out = ag.empty(x.shape, device=device)
    apply(out, ag.asarray(x, device=device), getattr(lang, name), threads=x.size)
    with np.errstate(all="ignore"):
        return x, np.asarray(out), getattr(np, name)(x.astype(np.float64))


def assert_within(x, got, wanted, allowed):
    excess = np.abs(got - wanted) - allowed
    worst = np.argmax(excess)  # a NaN, if there is one
    assert excess[worst] <= 0, f"{got[worst]!r} for {wanted[worst]!r} at {x[worst]!r}"


@pytest.mark.parametrize(("name", "largest"), [("exp", 86), ("exp2", 124)])
def test_exponentials(device, name, largest):
    x, got, wanted = both(name, device, NEAR_ZERO, np.linspace(-largest, largest, 4000))
    assert_within(x, got, wanted, (3 + 2 * abs(x)) * ULP * wanted)  # what Vulkan promises


@pytest.mark.parametrize("name", ["log", "log2"])
def test_logarithms(device, name):
    x, got, wanted = both(name, device, SIZES, np.linspace(0.5, 2, 4000))
    allowed = 4 * ULP * abs(wanted)
    if device.target.native_exp:
        allowed = np.maximum(allowed, 2.0**-21)
    assert_within(x, got, wanted, allowed)


@pytest.mark.smoke
def test_tanh_never_overflows(device):
    x, got, wanted = both("tanh", device, SIGNED, NEAR_ZERO, NEAR_ZERO / 30, [44, 50, -50, 89])
    assert_within(x, got, wanted, 8 * ULP * abs(wanted))
    assert abs(got).max() == 1


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_of_any_size(device, name):
    quarters = np.arange(-200, 200) * np.pi / 2
    x, got, wanted = both(name, device, SIGNED, NEAR_ZERO, quarters, [1e5, 3e4, 3.4e38])
    assert_within(x, got, wanted, 2 * ULP * np.where(abs(x) < 0.5, abs(wanted), 1))


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "corners"),
    [
        ("exp", [0, -200, 200]),
        ("exp2", [0, 1, -200, 128]),
        ("log", [0, -0.0, -1, 1]),
        ("log2", [0, -1, 1, 8]),
        ("tanh", [0, 1e30, -1e30]),
        ("sin", [0]),
        ("cos", [0]),
    ],
)
def test_special_values(device, name, corners):
    _, got, wanted = both(name, device, corners, [np.inf, -np.inf, np.nan])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got, wanted.astype(np.float32))


NAMES = ["exp", "exp2", "expm1", "log", "log1p", "log2", "tanh", "cos"]


@ag.kernel
def apply_all(out: Buffer[f64], x: Buffer[f64]):
    pair = x.load(0, 2)
    results = [getattr(lang, name)(pair) for name in NAMES]
    for i, result in enumerate([*results, lang.power(pair, 2.5), lang.copysign(pair, -0.0)]):
        out.store(2 * i, result)


@pytest.mark.many_kernels
def test_vectors_of_doubles_keep_their_precision(device):
    x = np.array([1e-9, 3.7])
    out = ag.empty((len(NAMES) + 2, 2), dtype=ag.float64, device=device)
    apply_all(out, ag.asarray(x, device=device), threads=1)
    wanted = [*(getattr(np, name)(x) for name in NAMES), x**2.5, -x]
    np.testing.assert_allclose(np.asarray(out), wanted, rtol=1e-15)
