"""Residuals and orthogonality, on one workgroup's sizes and on blocked ones."""

from functools import partial

import numpy as np
import pytest
from matrices import (
    FULL,
    THOROUGH,
    adjoint,
    assert_near,
    assert_orthonormal,
    awkward,
    both_ways,
    normal,
    wide,
)

import anygpu as ag
from anygpu import linalg

pytestmark = pytest.mark.many_kernels

SQUARES = [("f4", 7), ("f4", 71), ("c8", 3)]
OBLONGS = [("f4", 7, 71)]
if THOROUGH:
    SQUARES += [("c16", 7), ("c16", 71)]
    OBLONGS += [("f4", 71, 7), ("f4", 1100, 7), ("f4", 9000, 3)]
if FULL:
    SQUARES += [(dtype, n) for dtype in ("f4", "f8", "c8") for n in (1, 2, 16, 32, 33, 64, 150)]
    OBLONGS += [
        (dtype, *shape) for dtype in ("f4", "c8") for shape in ((3, 1), (40, 90), (600, 70))
    ]
SHAPES = [(dtype, n, n) for dtype, n in SQUARES] + OBLONGS


@pytest.fixture
def random():
    return np.random.default_rng(6)


@pytest.mark.parametrize(("dtype", "n"), SQUARES)
def test_cholesky_reads_one_triangle(device, random, dtype, n):
    root = normal(random, (5, n, n), dtype)
    scales = np.array([1, 1e-25, 1e25, 1, 1])[:, None, None]
    a = ((root @ adjoint(root) + np.eye(n) / 8) * scales).astype(dtype)
    spoilt = np.where(np.tri(n, dtype=bool), a, np.nan)
    for lower in both_ways(linalg.cholesky, device, spoilt):
        assert lower.dtype == dtype and (lower == np.tril(lower)).all()
        assert_near(wide(lower) @ adjoint(lower), a, 20, dtype)
    for upper in both_ways(partial(linalg.cholesky, upper=True), device, adjoint(spoilt)):
        assert (upper == np.triu(upper)).all()
        assert_near(adjoint(upper) @ wide(upper), a, 20, dtype)


def assert_lu(lower, upper, a):
    assert abs(lower).max() <= (1.5 if a.dtype.kind == "c" else 1)
    growth = (abs(wide(lower)) @ abs(upper)).max((1, 2))
    assert_near(wide(lower) @ upper, a, 10, a.dtype, growth)


@pytest.mark.parametrize(("dtype", "m", "n"), SHAPES)
def test_lu(device, random, dtype, m, n):
    a = awkward(random, m, n, dtype)
    if m > 200:  # P would be large, so the swaps are replayed on the host
        for factors, pivots in both_ways(linalg.lu_factor, device, a):
            swapped, each = a.copy(), np.arange(len(a))
            for j, rows in enumerate(pivots.T):
                swapped[each, j], swapped[each, rows] = swapped[each, rows], swapped[each, j]
            assert_lu(np.tril(factors, -1) + np.eye(m, n), np.triu(factors[:, :n]), swapped)
        return
    for p, lower, upper in both_ways(linalg.lu, device, a):
        assert (p.sum(-1) == 1).all() and (p.sum(-2) == 1).all() and np.isin(p, (0, 1)).all()
        assert (lower == np.tril(lower)).all() and (upper == np.triu(upper)).all()
        assert_lu(lower, upper, adjoint(p) @ a)


@pytest.mark.oracle
@pytest.mark.parametrize(("dtype", "n"), SQUARES[:5])
def test_lu_factor_pivots_as_scipy(device, random, dtype, n):
    scipy_linalg = pytest.importorskip("scipy.linalg")
    a = normal(random, (n, n), dtype)
    wanted, wanted_pivots = scipy_linalg.lu_factor(a)
    for factors, pivots in both_ways(linalg.lu_factor, device, a):
        assert pivots.tolist() == wanted_pivots.tolist()
        assert_near(factors[None], wanted[None], 200, dtype)


@pytest.mark.parametrize(("dtype", "n"), SQUARES)
def test_solutions_inverses_and_determinants(device, random, dtype, n):
    a, b = normal(random, (3, n, n), dtype), normal(random, (3, n, 2), dtype)

    def systems(a, b):
        again = linalg.lu_solve(linalg.lu_factor(a), b)
        return linalg.solve(a, b), again, linalg.inv(a), linalg.det(a / n**0.5), *linalg.slogdet(a)

    for x, again, inverse, det, sign, logarithm in both_ways(systems, device, a, b):
        for found, sides in ((x, b), (again, b), (inverse, np.broadcast_to(np.eye(n), a.shape))):
            assert_near(wide(a) @ found, sides, 20, dtype, (abs(a) @ abs(found)).max((1, 2)))
        wanted_sign, wanted = np.linalg.slogdet(a.astype("c16"))
        slack = 4 * n + 4 * np.linalg.cond(a)
        assert_near(sign, wanted_sign, slack, dtype)
        assert_near(logarithm, wanted, slack + abs(wanted), dtype, 1)
        assert_near(det, np.linalg.det((a / n**0.5).astype("c16")), slack, dtype)


@pytest.mark.parametrize(("dtype", "m", "n"), SHAPES)
def test_qr(device, random, dtype, m, n):
    a = awkward(random, m, n, dtype)
    for mode in ("reduced", "complete") if n < m < 200 else ("reduced",):
        for q, r in both_ways(partial(linalg.qr, mode=mode), device, a):
            assert q.shape[-1] == (m if mode == "complete" else min(m, n))
            assert (r == np.triu(r)).all()
            assert_orthonormal(q)
            columns = [x.swapaxes(1, 2).reshape(-1, m) for x in (wide(q) @ r, a)]
            lengths = np.hypot.reduce(abs(wide(columns[1])), axis=-1)
            assert_near(*columns, 20, dtype, lengths)
    for r in both_ways(partial(linalg.qr, mode="r"), device, a[:1]):
        assert_near(abs(r), abs(np.linalg.qr(a[:1], "r")), 100, dtype)


@pytest.mark.parametrize(("dtype", "n"), SQUARES)
def test_eigh_reads_one_triangle(device, random, dtype, n):
    a = awkward(random, n, n, dtype)
    a = a / 2 + adjoint(a) / 2
    wanted = np.linalg.eigvalsh(a.astype("c16"))
    norms, spoilt = abs(wanted).max(-1), np.where(np.tri(n, dtype=bool), a, np.nan)

    def spectra(a):
        return *linalg.eigh(a), linalg.eigvalsh(ag.conj(a).mT, UPLO="U")

    for values, vectors, alone in both_ways(spectra, device, spoilt):
        assert values.dtype == a.real.dtype and (np.diff(values) >= 0).all()
        assert_orthonormal(vectors)
        assert_near(wide(a) @ vectors, wide(vectors) * values[:, None], 50, dtype, norms)
        assert_near(values, wanted, 50, dtype)
        assert_near(alone, wanted, 50, dtype)


@pytest.mark.parametrize(("dtype", "m", "n"), SHAPES)
def test_svd(device, random, dtype, m, n):
    a, k, full = awkward(random, m, n, dtype), min(m, n), m < 200
    wanted = np.linalg.svdvals(a.astype("c16"))

    def spectra(a):
        return *linalg.svd(a, full_matrices=full), linalg.svdvals(a)

    for u, values, vh, alone in both_ways(spectra, device, a):
        assert (u.shape[-1], vh.shape[-2]) == ((m, n) if full else (k, k))
        assert (np.diff(values) <= 0).all() and (values >= 0).all()
        assert_orthonormal(u)
        assert_orthonormal(adjoint(vh))
        assert_near(wide(u[..., :k]) * values[:, None] @ vh[:, :k], a, 50, dtype, wanted[:, 0])
        assert_near(values, wanted, 50, dtype)
        assert_near(alone, wanted, 50, dtype)


@pytest.mark.parametrize("n", [7, 71])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_only_itself(device, random, n, bad):
    a = normal(random, (3, n, n), "f4") + np.eye(n, dtype="f4") * n
    spoilt = a.copy()
    spoilt[1, n - 1, 2] = bad
    for function in (linalg.eigh, linalg.svd, linalg.qr, linalg.inv, linalg.cholesky):
        call = ag.jit(function)
        found, clean = (call(ag.asarray(x, device=device)) for x in (spoilt, a))
        pairs = zip(found, clean, strict=True) if isinstance(found, tuple) else [(found, clean)]
        for result, wanted in pairs:
            np.testing.assert_array_equal(result[::2], wanted[::2])
            if function is not linalg.inv or np.isnan(bad):  # one over infinity is a number
                assert not np.isfinite(np.asarray(result[1])).all()
    for function in (linalg.eigh, linalg.svd):
        with pytest.raises(np.linalg.LinAlgError, match=r"matrix \(1,\) holds NaN or infinity"):
            function(ag.asarray(spoilt, device=device))
