"""Awkward matrices, and ways to run and judge functions of them."""

import os

import numpy as np

import anygpu as ag

# Compiling is the cost, so each wider run adds variants.
FULL = bool(os.environ.get("ANYGPU_TEST_FULL"))
THOROUGH = FULL or bool(os.environ.get("ANYGPU_TEST_DEVICES"))


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def normal(random, shape, dtype):
    values = random.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return values.astype(dtype)


def awkward(random, m, n, dtype):
    """A stack of every kind of trouble."""
    k, info = min(m, n), np.finfo(dtype)
    left, right = (np.linalg.qr(normal(random, (side, k), dtype))[0] for side in (m, n))
    spectra = [
        np.ones(k),
        np.arange(k) < k // 2,
        np.geomspace(1, info.eps**2, k),
        1 + info.eps * 4 * np.arange(k),
        np.arange(k) // 4 + 1,
    ]
    plain = normal(random, (m, n), dtype)
    wilkinson = np.eye(m, n, 1) + np.eye(m, n, -1) + np.eye(m, n) * abs(np.arange(n) - n // 2)
    return np.array(
        [
            plain,
            plain * (info.max / 1e4),
            plain * (info.tiny * 1e8),
            plain * np.geomspace(1e-12, 1e12, n),
            plain * (random.random((m, n)) < 0.05),
            np.zeros((m, n)),
            np.ones((m, n)),
            np.eye(m, n),
            np.eye(m, n)[::-1],
            wilkinson,
            *(left * values @ adjoint(right) for values in spectra),
            *(right * values @ adjoint(right) for values in spectra if m == n),
        ]
    ).astype(dtype)


def strided(values, device):
    """A view that is transposed, stepped and reversed."""
    wide = np.repeat(values.swapaxes(-1, -2), 2, axis=-1)[..., ::-1]
    return ag.asarray(wide, device=device)[..., ::-2].mT


def both_ways(function, device, *inputs):
    """Its results on the host: eagerly, which is LAPACK on a CPU, and under `jit`."""
    for call in (function, ag.jit(function)):
        found = call(*(strided(x, device) for x in inputs))
        yield [np.asarray(x) for x in found] if isinstance(found, tuple) else np.asarray(found)


def wide(x):
    return x.astype(np.promote_types(x.dtype, "f8"))


def assert_near(found, wanted, epsilons, dtype, scale=None):
    """Each matrix on its own, in units of its largest element."""
    assert found.shape == wanted.shape
    axes = tuple(range(1, found.ndim))
    scale = abs(wide(wanted)).max(axes, initial=0) if scale is None else scale
    error = abs(wide(found) - wanted).max(axes, initial=0)
    bound = epsilons * np.finfo(dtype).eps * scale
    assert (error <= bound).all(), f"matrices {np.flatnonzero(~(error <= bound))}: {error / bound}"


def assert_orthonormal(q):
    gram = adjoint(wide(q)) @ q
    assert_near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape), 50, q.dtype)
