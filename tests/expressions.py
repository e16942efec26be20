"""An expression, evaluated once with NumPy or SciPy and once with anygpu, must give one result."""

import warnings

import numpy as np

import anygpu as ag


def assert_same(ours, theirs, rtol):
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, rtol)
    elif hasattr(theirs, "toarray"):
        assert ours.format == theirs.format
        assert_same(ours.toarray(), theirs.toarray(), rtol)
    elif theirs is None or isinstance(theirs, str | slice | type):
        assert ours == theirs
    else:
        if isinstance(theirs, np.ndarray) and theirs.ndim:
            assert isinstance(ours, ag.Array) and ours.dtype == theirs.dtype
        got, wanted = np.asarray(ours), np.asarray(theirs)
        assert got.shape == wanted.shape
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            step = max(rtol, 32 * np.finfo(wanted.dtype).eps)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=step, atol=step * scale)


def assert_agrees(code, arrays, device, theirs, ours, rtol=1e-12):
    """`code` may begin with statements, each ending in a semicolon. The rest are its names."""
    *statements, expression = code.split("; ")

    def run(names):
        exec("\n".join(statements), names)
        return eval(expression, names)

    with warnings.catch_warnings(action="ignore"):
        wanted = run({name: x.copy() for name, x in arrays.items()} | theirs)
    used = {name: x for name, x in arrays.items() if name in code}
    placed = {name: ag.asarray(x, device=device) for name, x in used.items()}
    assert_same(run(placed | ours), wanted, rtol)


def lines(text):
    return text.strip().splitlines()
