"""Shapes, dtypes, options and errors, against NumPy's."""

import numpy as np
import pytest
from matrices import THOROUGH

import anygpu as ag
from anygpu import linalg
from anygpu.linalg import _calling

pytestmark = pytest.mark.many_kernels


def drawn(*shapes):
    random = np.random.default_rng(1)
    return [random.standard_normal(shape).astype("f4") for shape in shapes]


def assert_as_numpy(device, name, inputs, jit=False, **options):
    function = getattr(linalg, name)
    arrays = [ag.asarray(x, device=device) for x in inputs]
    found = (ag.jit(function) if jit else function)(*arrays, **options)
    wanted = getattr(np.linalg, name)(*inputs, **options)
    pairs = zip(found, wanted, strict=True) if isinstance(wanted, tuple) else [(found, wanted)]
    for result, expected in pairs:
        assert result.shape == np.shape(expected) and result.device is device
        assert result.dtype.kind == expected.dtype.kind
        np.testing.assert_allclose(np.asarray(result), expected, rtol=2e-4, atol=2e-5)


CALLS = [
    ("solve", [(2, 1, 6, 6), (3, 6, 2)], {}),
    ("solve", [(6, 6), (2, 3, 6, 2)], {}),
    ("solve", [(2, 6, 6), (6,)], {}),
    ("qr", [(2, 3, 7, 5)], {}),
    ("pinv", [(2, 7, 5)], {}),
    ("pinv", [(5, 7)], {"rtol": 0.5}),
    ("matrix_rank", [(2, 7, 5)], {"rtol": 0.5}),
    ("svd", [(5, 7)], {"compute_uv": False}),
    ("cross", [(3, 4), (2, 3, 1)], {"axis": -2}),
    ("outer", [(3,), (4,)], {}),
    ("vecdot", [(5, 1), (2, 5, 4)], {"axis": -2}),
    ("tensordot", [(2, 3, 4), (3, 4, 5)], {}),
    ("tensordot", [(2, 3), (4,)], {"axes": 0}),
    ("tensordot", [(2, 3, 4), (4, 5, 2)], {"axes": ((-1, 0), (0, 2))}),
    *(("diagonal", [(2, 3, 5)], {"offset": k}) for k in (-4, -1, 0, 3, 9)),
    ("trace", [(2, 3, 5)], {"offset": 1}),
    *(("vector_norm", [(3, 4, 5)], {"ord": p, "axis": (0, 2)}) for p in (0, 1, 2, -3, np.inf)),
    *(("matrix_norm", [(2, 7, 5)], {"ord": p}) for p in ("fro", "nuc", 1, -1, 2, -2, -np.inf)),
    ("norm", [(3, 4, 5)], {}),
    ("norm", [(3, 4, 5)], {"axis": 1, "ord": -np.inf}),
    ("norm", [(3, 4, 5)], {"axis": (2, 0), "ord": 1, "keepdims": True}),
    *(("cond", [(2, 6, 6)], {"p": p}) for p in (None, -2, 1)),
]


@pytest.mark.parametrize(("name", "shapes", "options"), CALLS)
def test_as_numpy(device, name, shapes, options):
    for jit in (False, True)[: 1 + THOROUGH]:
        assert_as_numpy(device, name, drawn(*shapes), jit, **options)


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3), (3, 0), (2, 0, 3)])
def test_empty_matrices(device, shape):
    square = ["cholesky", "inv", "det", "slogdet", "eigh", "eigvalsh"] * (shape[-1] == shape[-2])
    for jit in (False, True):
        for name in [*square, "qr", "svd", "svdvals", "pinv"]:
            assert_as_numpy(device, name, drawn(shape), jit)
        assert_as_numpy(device, "qr", drawn(shape), jit, mode="complete")
        assert_as_numpy(device, "solve", drawn((6, 6), (6, 0)), jit)
    p, lower, upper = linalg.lu(ag.ones(shape, ag.float32, device=device))
    assert (p @ lower @ upper).shape == shape


@pytest.mark.parametrize(("shape", "sides"), [((9, 5), (9,)), ((9, 5), (9, 2)), ((5, 7), (5, 2))])
def test_lstsq(device, shape, sides):
    assert_as_numpy(device, "lstsq", drawn(shape, sides))


def test_lstsq_gives_the_shortest_solution(device):
    found = linalg.lstsq(
        ag.ones((7, 5), ag.float32, device=device), ag.ones(7, ag.float32, device=device)
    )
    assert int(found.rank) == 1
    np.testing.assert_allclose(found.solution, np.full(5, 0.2), rtol=1e-5)


@pytest.mark.parametrize("power", [-2, 0, 1, 5])
def test_matrix_power(device, power):
    (a,) = drawn((2, 6, 6))
    found = linalg.matrix_power(ag.asarray(a, device=device), power)
    np.testing.assert_allclose(found, np.linalg.matrix_power(a, power), rtol=1e-3, atol=1e-4)


def test_multi_dot_avoids_the_large_product(device):
    factors = drawn((4000, 1), (1, 4000), (4000,))
    with ag.profile() as profile:
        found = linalg.multi_dot([ag.asarray(x, device=device) for x in factors])
    assert all(shape.count(4000) < 2 for event in profile.events for shape in event.shapes)
    np.testing.assert_allclose(found, np.linalg.multi_dot(factors), rtol=1e-4)


@pytest.mark.default_float32
def test_eig_is_complex_and_refuses_jit(device):
    turn = ag.asarray([[0, -2], [2, 0]], device=device)
    values, vectors = map(np.asarray, linalg.eig(turn))
    assert values.dtype == vectors.dtype == linalg.eigvals(turn @ turn).dtype == np.complex64
    np.testing.assert_allclose(sorted(values.imag), [-2, 2], rtol=1e-6)
    np.testing.assert_allclose(np.asarray(turn) @ vectors, vectors * values, atol=1e-6)
    with pytest.raises(RuntimeError, match="eigvals runs on the host"):
        ag.jit(linalg.eigvals)(turn)


@pytest.mark.default_float32
def test_integers_give_the_default_float_and_half_floats_stay(device):
    for dtype, wanted in ((ag.int32, ag.float32), (ag.float16, ag.float16)):
        inverse = linalg.inv(ag.asarray([[2, 0], [2, 4]], dtype=dtype, device=device))
        assert inverse.dtype == wanted and inverse.tolist() == [[0.5, 0], [-0.25, 0.25]]


def test_determinants_overflow_only_at_the_end(device):
    diagonals = np.array([[1e30] * 3 + [1e-30] * 3, [-1e30] + [1e30] * 5, [1e30] * 5 + [0]], "f4")
    a = ag.asarray(diagonals[:, None] * np.eye(6, dtype="f4"), device=device)
    np.testing.assert_allclose(ag.jit(linalg.det)(a), [1, -np.inf, 0], rtol=1e-6)
    sign, logarithm = ag.jit(linalg.slogdet)(a)
    assert sign.tolist() == [1, -1, 0]
    np.testing.assert_allclose(logarithm, [0, 180 * np.log(10), -np.inf], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["cpu", "cpu+floor"][: 1 + THOROUGH])
def test_failures_name_the_matrix(name):
    a = np.tile(np.eye(6, dtype="f4"), (2, 3, 1, 1))
    a[1, 2, :2, :2] = [[41, 47], [41, 47]]
    x = ag.asarray(a, device=name)
    for call in (linalg.inv, lambda x: linalg.solve(x, x)):
        with pytest.raises(np.linalg.LinAlgError, match=r"matrix \(1, 2\) is singular"):
            call(x)
    with pytest.raises(linalg.LinAlgError, match="cholesky: the matrix is not positive definite"):
        linalg.cholesky(-x[0, 0])
    assert linalg.cond(x[1, 2], 1).item() == np.inf


def test_a_batch_past_one_binding_goes_in_parts(device, monkeypatch):
    monkeypatch.setattr(_calling, "binding_limit", lambda device: 2000)
    assert_as_numpy(device, "qr", drawn((5, 7, 5)), jit=True)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (linalg.inv, linalg.LinAlgError, r"inv needs square matrices, not shape \(2, 3\)"),
        (lambda x: linalg.svd(x[0]), linalg.LinAlgError, "svd needs two dimensions"),
        (lambda x: linalg.det("eye"), TypeError, "det takes anygpu arrays"),
        (lambda x: linalg.solve(x, x), ValueError, r"are not \(n, n\) and \(n, k\)"),
        (lambda x: linalg.lstsq(x, x[0]), ValueError, r"are not \(m, n\) and \(m, k\)"),
        (lambda x: linalg.lu_solve((x[:, :2], x[0]), x), ValueError, "int32 pivots"),
        (lambda x: linalg.lu(ag.broadcast_to(x[0], (1 << 21, 3))), ValueError, "1,048,576 rows"),
        (lambda x: linalg.qr(x, mode="raw"), ValueError, "not 'raw'"),
        (lambda x: linalg.eigh(x[:, :2], "lower"), ValueError, "not 'lower'"),
        (lambda x: linalg.matrix_norm(x, ord=3), ValueError, "not 3"),
        (lambda x: linalg.norm(x[0], "fro"), ValueError, "no order 'fro'"),
        (lambda x: linalg.cross(x.T, x.T), ValueError, "3 elements, not 2"),
        (lambda x: ag.vecdot(x, x[:, :1]), ValueError, "differ along axis -1"),
        (lambda x: ag.tensordot(x, x, axes=1), ValueError, "differ along axes 1"),
        (lambda x: ag.tensordot(x, x, axes=((0, 0), (0, 0))), ValueError, "one axis twice"),
    ],
)
def test_refusals(device, call, error, text):
    with pytest.raises(error, match=text):
        call(ag.ones((2, 3), ag.float32, device=device))
