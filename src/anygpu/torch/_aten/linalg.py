"""Factorizations and solvers, for the eager device. PyTorch builds the rest of `linalg` on them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import anygpu as ag
from anygpu import linalg
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._aten.errors import require
from anygpu.torch._aten.table import LeftToPyTorch, Limit, eager

matrices = functools.partial(eager, takes_complex=True)
_UNPIVOTED = Limit("without pivoting", lambda *_, pivot=True, **__: not pivot)


def _adjoint(x: Array) -> Array:
    return ag.conj(x).mT


def _diagonal(x: Array) -> Array:
    return ag.diagonal(x, 0, -2, -1)


def _eye(size: int, like: Array) -> Array:
    return ag.eye(size, dtype=like.dtype, device=like.device)


def _first_zero(factors: Array, check_errors: bool) -> Array:
    """LAPACK's `info`: where the diagonal is first zero, counted from 1, or else 0."""
    zeros = _diagonal(factors) == 0
    info = ag.argmax(ag.pad(zeros, [(0, 0)] * (zeros.ndim - 1) + [(1, 0)]), axis=-1)
    if check_errors:
        require(info == 0)
    return info


@matrices("linalg_lu_factor_ex", limit=_UNPIVOTED)
def lu_factor(a: Array, pivot: bool = True, check_errors: bool = False) -> list[Array]:
    factors, pivots = linalg.lu_factor(a)
    return [factors, pivots + 1, _first_zero(factors, check_errors)]


def _permutation(factors: Array, pivots: Array) -> Array:
    """P, from `P.T @ x`: what solving with the identity for L and U does to `x`."""
    rows = factors.shape[-2]
    eye = ag.broadcast_to(_eye(rows, factors), (*pivots.shape[:-1], rows, rows))
    unswapped = ag.arange(pivots.shape[-1], rows, dtype=dtypes.int32, device=pivots.device)
    rest = ag.broadcast_to(unswapped, (*pivots.shape[:-1], unswapped.size))
    return linalg.lu_solve((eye, ag.concat([pivots - 1, rest], -1)), eye).mT


def _check_pivots(factors: Array, pivots: Array) -> None:
    require((pivots >= 1) & (pivots <= factors.shape[-2]))


@matrices("lu_unpack")
def lu_unpack(
    factors: Array, pivots: Array, unpack_data: bool = True, unpack_pivots: bool = True
) -> Iterator[Array]:
    (rows, columns), nothing = factors.shape[-2:], ag.empty(0, factors.dtype, device=factors.device)
    if unpack_pivots:
        _check_pivots(factors, pivots)
    yield _permutation(factors, pivots) if unpack_pivots else nothing
    size = min(rows, columns)
    yield (
        ag.tril(factors[..., :size], -1) + _eye(rows, factors)[:, :size] if unpack_data else nothing
    )
    yield ag.triu(factors[..., :size, :]) if unpack_data else nothing


@matrices("linalg_lu", limit=_UNPIVOTED)
def lu(a: Array, pivot: bool = True) -> list[Array]:
    return list(linalg.lu(a))


@matrices("linalg_solve_triangular")
def solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if left:
        return linalg.solve_triangular(a, b, upper=upper, unitriangular=unitriangular)
    return solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT


@matrices("triangular_solve")
def triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Array]:
    x = solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unitriangular)
    return [x, ag.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


@matrices("linalg_lu_solve")
def lu_solve(
    factors: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(lu_solve(factors, pivots, _adjoint(b), True, not adjoint))
    _check_pivots(factors, pivots)
    if not adjoint:
        return linalg.lu_solve((factors, pivots - 1), b)
    halfway = solve_triangular(_adjoint(factors), b, upper=False)
    return _permutation(factors, pivots) @ solve_triangular(
        _adjoint(factors), halfway, True, True, True
    )


@functools.cache
def _factors_transpose(name: str) -> bool:
    """To spare a copy, some versions of PyTorch factor the transpose of a contiguous real matrix,
    and their gradients count on that."""
    a = torch.tensor([[4.0, 2.0], [1.0, 3.0]], device="cpu")
    results = getattr(torch.ops.aten, name)(*[a] * (2 if name == "_linalg_solve_ex" else 1))
    factors = results[2 if name == "_linalg_slogdet" else 1]
    return bool(factors[0, 1] != a[0, 1])


def _is_transposed(name: str, a: Array) -> bool:
    return a._layout.is_dense and not dtypes.is_complex(a.dtype) and _factors_transpose(name)


@matrices("_linalg_solve_ex")
def solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> list[Array]:
    transposed = _is_transposed("_linalg_solve_ex", a)
    factors, pivots, info = lu_factor(a.mT if transposed else a, check_errors=check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = lu_solve(factors, pivots, b[..., None] if is_vector else b, left, transposed)
    return [x[..., 0] if is_vector else x, factors, pivots, info]


@matrices("linalg_inv_ex")
def inverse(a: Array, check_errors: bool = False) -> list[Array]:
    factors, pivots, info = lu_factor(a, check_errors=check_errors)
    return [linalg.lu_solve((factors, pivots - 1), _eye(a.shape[-1], a)), info]


@matrices("_linalg_det")
def determinant(a: Array) -> list[Array]:
    return [linalg.det(a), *lu_factor(a.mT if _is_transposed("_linalg_det", a) else a)[:2]]


@matrices("_linalg_slogdet")
def log_determinant(a: Array) -> list[Array]:
    return [*linalg.slogdet(a), *lu_factor(a.mT if _is_transposed("_linalg_slogdet", a) else a)[:2]]


@matrices("cholesky")
def cholesky(a: Array, upper: bool = False) -> Array:
    try:
        factor = linalg.cholesky(a, upper=upper)
    except linalg.LinAlgError:
        raise LeftToPyTorch("of a matrix that is not positive definite") from None
    ag.any(factor != factor).item()  # a recording would go on past a failure; this rules one out
    return factor


@matrices("linalg_cholesky_ex")
def cholesky_ex(a: Array, upper: bool = False, check_errors: bool = False) -> list[Array]:
    return [cholesky(a, upper), ag.zeros(a.shape[:-2], dtypes.int32, device=a.device)]


@matrices("_cholesky_solve_helper")
def cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    lower = _adjoint(factor) if upper else factor
    return solve_triangular(_adjoint(lower), solve_triangular(lower, b, False), True)


@matrices("cholesky_inverse")
def cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    require(_diagonal(factor) != 0)
    return cholesky_solve(_eye(factor.shape[-1], factor), factor, upper)


@matrices("linalg_qr")
def qr(a: Array, mode: str = "reduced") -> list[Array]:
    q, r = linalg.qr(a, "complete" if mode == "complete" else "reduced")
    return [q.reshape(-1)[:0] if mode == "r" else q, r]


@matrices("_linalg_eigh")
def eigh(a: Array, UPLO: str = "L", compute_v: bool = True) -> list[Array]:
    if compute_v:
        return list(linalg.eigh(a, UPLO.upper()))
    return [linalg.eigvalsh(a, UPLO.upper()), a.reshape(-1)[:0]]


@matrices("_linalg_svd")
def svd(
    a: Array, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> list[Array]:
    if driver is not None:
        raise RuntimeError("torch.linalg.svd takes a driver only on CUDA")
    require(ag.isfinite(a))
    if compute_uv:
        return list(linalg.svd(a, full_matrices))
    return [a.reshape(-1)[:0], linalg.svdvals(a), a.reshape(-1)[:0]]
