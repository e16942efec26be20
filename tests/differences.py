"""Holds derivatives to central differences in float64."""

import numpy as np

import anygpu as ag

leaves = ag.tree_util.tree_leaves


def like(random, x):
    """Seeded values of the same shape and kind, on the host."""
    real, imaginary = random.standard_normal((2, *x.shape))
    return np.asarray(real + 1j * imaginary if x.dtype.kind == "c" else real).astype(x.dtype)


def floats(tree):
    return [x for x in leaves(tree) if x.dtype.kind in "fcV"]


def weighted(function, random, *arrays):
    """A function with one real result, which depends on every float that `function` gives."""
    weights = [ag.asarray(like(random, y), device=y.device) for y in floats(function(*arrays))]
    return lambda *xs: sum(
        (w * y).real.sum() for w, y in zip(weights, floats(function(*xs)), strict=True)
    )


def check_gradient(function, *hosts, device="cpu", order=1, jit=False, limit=1e-6):
    random = np.random.default_rng(1)

    def arrays(step=0.0):
        return [
            ag.asarray(x + step * d, device=device) for x, d in zip(hosts, directions, strict=True)
        ]

    directions = [like(random, x) for x in hosts]
    loss = weighted(function, random, *arrays())
    gradient = ag.grad(loss, tuple(range(len(hosts))))
    found = (ag.jit(gradient) if jit else gradient)(*arrays())
    assert [(g.shape, g.dtype) for g in found] == [(x.shape, x.dtype) for x in hosts]
    parts = [np.vdot(g.tolist(), d).real for g, d in zip(found, directions, strict=True)]
    wanted = (loss(*arrays(1e-6)).item() - loss(*arrays(-1e-6)).item()) / 2e-6
    assert abs(sum(parts) - wanted) <= limit * max(1, *map(abs, parts)), (parts, wanted)
    if order > 1:
        check_gradient(gradient, *hosts, device=device, order=order - 1, jit=jit, limit=limit)
