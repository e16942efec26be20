"""Samples of every size, and errors in units of the last place."""

import ml_dtypes
import numpy as np
import pytest

import anygpu as ag
from anygpu._core.dtypes import real_of

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, np.inf, -np.inf, np.nan]


def limits(dtype):
    return ml_dtypes.finfo(real_of(np.dtype(dtype)))


def samples(dtype, seed=0, count=1500):
    """Of every exponent, near 0, near ±1, near quarter turns, and up to where `exp` overflows."""
    random, info = np.random.default_rng(seed), limits(dtype)
    if np.dtype(dtype).kind == "c":
        parts = [samples(info.dtype, seed + 100 + i, count) for i in range(2)]
        return np.stack(parts, axis=-1).view(dtype)[:, 0]
    sizes = np.concatenate(
        [
            np.exp2(random.uniform(info.minexp, info.maxexp - 0.01, count)),
            np.exp2(random.uniform(-info.nmant - 3, 12, count)),
            1 + random.choice([-0.5, 1], count) * np.exp2(random.uniform(-info.nmant, 0, count)),
            random.integers(1, 3000, count) * np.pi / 2,
            random.uniform(0, 0.7 * info.maxexp, count),
            random.uniform(0, 3, count),
        ]
    )
    return random.permutation(sizes * random.choice([-1, 1], sizes.size)).astype(dtype)


def run(function, device, *inputs):
    return np.asarray(function(*(ag.asarray(x, device=device) for x in inputs)))


def wide(x):
    return (
        x.astype(np.clongdouble) if x.dtype.kind == "c" else x.astype(float).astype(np.longdouble)
    )


def assert_ulps(got, wanted, allowed, *inputs, at_least=0.0):
    """Errors count against the larger of the result's size and `at_least`.

    GPUs may flush subnormal results. A complex one that overflows is left to the special cases.
    """
    info = limits(got.dtype)
    if info.eps == np.finfo(np.longdouble).eps:  # float64, on Windows and on Apple's processors
        pytest.skip("this platform's long double is too short to serve as a reference")
    rounded = wanted.astype(got.dtype if got.dtype.itemsize > 2 else float).astype(got.dtype)
    unit = np.maximum(abs(wanted), np.maximum(at_least, float(info.tiny))) * float(info.eps)
    errors = abs(wide(got) - wanted) / unit
    flushed = (abs(wide(got) - wanted) < 2 * float(info.tiny)) & (got.dtype != np.float16)
    same = (got == rounded) | (np.isnan(wide(got)) & np.isnan(wanted))
    if got.dtype.kind == "c":
        same |= np.isinf(got) & np.isinf(rounded)
    errors[same | flushed] = 0
    worst = np.argmax(errors)  # a NaN, if there is one
    place = [x[worst] for x in inputs]
    assert errors[worst] <= allowed, (
        f"{errors[worst]:.3} ULP: {got[worst]} for {wanted[worst]} at {place}"
    )
    return errors[worst]
