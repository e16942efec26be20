"""Seeded calls that run on NumPy and on a device, eagerly and under `jit`, and must agree.

ANYGPU_TEST_SEEDS multiplies the number of seeds, which is otherwise doubled in CI.
"""

import os
import warnings
import zlib

import numpy as np
import pytest
from random_arrays import some_shape, twins

import anygpu as ag
from anygpu._core import dtypes

_TIMES = int(os.getenv("ANYGPU_TEST_SEEDS") or (2 if os.getenv("ANYGPU_TEST_STRICT") else 1))


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * _TIMES))


def widened(values):
    if not isinstance(values, np.ndarray) or values.dtype.kind in "biu":
        return values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


class Twin:
    """The same values in the same layout, on the host and on a device."""

    def __init__(self, host, ours):
        self.host, self.ours, self.shape, self.dtype = host, ours, host.shape, host.dtype


class Drawing:
    def __init__(self, device, *seed):
        self.device, self.random = device, np.random.default_rng(zlib.crc32(repr(seed).encode()))

    def one(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flag(self):
        return self.one(False, True)

    def dtype(self, kinds="bifc"):
        return self.one(*(d for d in dtypes.ELEMENT if dtypes.kind_of(d) in kinds))

    def shape(self, least=0, extents=(0, 1, 2, 3, 3, 4, 5, 8, 17, 36), most=3):
        while len(shape := some_shape(self.random, extents, most)) < least:
            pass
        return shape

    def axis(self, x):
        return int(self.random.integers(-len(x.shape), len(x.shape)))

    def axes(self, x):
        several = tuple(a for a in self.random.permutation(len(x.shape)).tolist() if self.flag())
        return self.one(None, several, self.axis(x) if x.shape else ())

    def array(self, shape=None, dtype=None, special=True, high=6):
        shape, dtype = self.shape() if shape is None else shape, dtype or self.dtype()
        host, ours = twins(self.random, shape, dtype, self.device, special, high)
        if dtype.kind == "c":
            host.imag = self.random.integers(-1, 2, shape)
            ours[...] = ag.asarray(host, device=self.device)
        return Twin(host, ours)

    def placed(self, values):
        return Twin(np.asarray(values), ag.asarray(values, device=self.device))

    def indices(self, length, shape, negative=True):
        dtype = self.dtype("i")
        low = -length if negative and dtype.kind == "i" else 0
        return self.placed(self.random.integers(low, max(length, 1), shape).astype(dtype))

    def mask(self, shape):
        return self.placed(np.asarray(self.random.random(shape) < self.one(0, 0.5, 0.5, 0.9)))


def on_side(tree, side):
    if isinstance(tree, Twin):
        return widened(tree.host) if side == "host" else tree.ours
    return tuple(on_side(item, side) for item in tree) if isinstance(tree, tuple) else tree


def assert_close(ours, wanted):
    if isinstance(wanted, tuple):
        assert len(ours) == len(wanted)
        for pair in zip(ours, wanted, strict=True):
            assert_close(*pair)
        return
    got, wanted = np.asarray(ours), np.asarray(wanted)
    assert got.shape == wanted.shape
    assert (got.dtype.kind in "biu") == (wanted.dtype.kind in "biu")
    rounded = widened(wanted.astype(got.dtype))
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, rounded)
        return
    step = ag.finfo(got.dtype).eps * (16 if got.itemsize > 2 else 1)
    scale = np.abs(rounded[np.isfinite(rounded)]).max(initial=1)
    np.testing.assert_allclose(widened(got), rounded, rtol=step, atol=step * scale)


def agree(call, *arguments, reference=None, jit=True):
    """`call` takes the namespace and the arguments. Gives our eager result."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        wanted = (reference or call)(np, *on_side(arguments, "host"))
        result = call(ag, *on_side(arguments, "ours"))
        assert_close(result, wanted)
        if jit:
            arrays = [item.ours for item in arguments if isinstance(item, Twin)]

            def traced(*given):
                rest = iter(given)
                mixed = (next(rest) if isinstance(item, Twin) else item for item in arguments)
                return call(ag, *on_side(tuple(mixed), "ours"))

            assert_close(ag.jit(traced)(*arrays), wanted)
    return result


def same_function(name, *arguments, jit=True, **options):
    print(name, [(a.shape, a.dtype) if isinstance(a, Twin) else a for a in arguments], options)

    def call(xp, *given):
        side = "host" if xp is np else "ours"
        return getattr(xp, name)(*given, **{k: on_side(v, side) for k, v in options.items()})

    return agree(call, *arguments, jit=jit)
