"""Factors and solutions, with SciPy's arguments. `overwrite_*` permit, but ask for nothing."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.operator import is_tracing
from anygpu._ops.operands import arrays_of, beside
from anygpu._ops.requiring import require
from anygpu.scipy._arguments import as_floats, one_of, refuse

LinAlgError = np.linalg.LinAlgError


def matrices(check_finite: bool, *given: Any) -> list[Array]:
    found = [as_floats(x) for x in arrays_of("scipy.linalg", *given)]
    for x in found if check_finite else ():
        require(ag.isfinite(x), "array must not contain infs or NaNs")
    return found


def adjoint(x: Array) -> Array:
    return x.mT.conj() if dtypes.is_complex(x.dtype) else x.mT


def _turned(name: str, x: Array, trans: Any) -> tuple[Array, bool]:
    one_of(name, "trans", trans, (0, 1, 2, "N", "T", "C"))
    return (x, False) if trans in (0, "N") else (x.mT if trans in (1, "T") else adjoint(x), True)


def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """The upper Cholesky factor, or the lower."""
    return ag.linalg.cholesky(*matrices(check_finite, a), upper=not lower)


def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """What `cho_solve` takes."""
    return cholesky(a, lower, check_finite=check_finite), lower


def cho_solve(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """The solution of a positive definite system, from its factor."""
    factor, sides = matrices(check_finite, c_and_lower[0], b)
    lower = factor if c_and_lower[1] else adjoint(factor)
    middle = ag.linalg.solve_triangular(lower, sides, upper=False)
    return ag.linalg.solve_triangular(adjoint(lower), middle, upper=True)


def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The solution of a triangular system, or of its transpose."""
    matrix, sides = matrices(check_finite, a, b)
    matrix, is_turned = _turned("solve_triangular", matrix, trans)
    if not (unit_diagonal or is_tracing() or ag.linalg.diagonal(matrix).all()):
        raise LinAlgError("solve_triangular: the matrix is singular")
    return ag.linalg.solve_triangular(
        matrix, sides, upper=bool(lower) == is_turned, unitriangular=unit_diagonal
    )


def lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
) -> tuple[Array, ...]:
    """P, L and U."""
    p, lower, upper = ag.linalg.lu(*matrices(check_finite, a))
    if permute_l:
        return p @ lower, upper
    return p.real.argmax(axis=-1).astype(dtypes.int32) if p_indices else p.real, lower, upper


def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """What `lu_solve` takes."""
    factors, pivots = ag.linalg.lu_factor(*matrices(check_finite, a))
    return factors, pivots.astype(dtypes.int32, copy=False)


def lu_solve(
    lu_and_piv: tuple[Any, Any],
    b: Any,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The solution of a system, or of its transpose, from its factors."""
    factors, sides = matrices(check_finite, lu_and_piv[0], b)
    pivots = beside("lu_solve", factors, lu_and_piv[1])
    turned, is_turned = _turned("lu_solve", factors, trans)
    if not is_turned:
        return ag.linalg.lu_solve((factors, pivots), sides)
    middle = ag.linalg.solve_triangular(turned, sides, upper=False)
    swapped = ag.linalg.solve_triangular(turned, middle, upper=True, unitriangular=True)
    identity = ag.broadcast_to(
        ag.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device), factors.shape
    )
    return ag.linalg.lu_solve((identity, pivots), identity).mT @ swapped


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    """The `x` with `a @ x == b`. Of a matrix assumed symmetric, one triangle is read."""
    matrix, sides = matrices(check_finite, a, b)
    if transposed:
        refuse("solve", transposed=dtypes.is_complex(matrix.dtype))
    upper = ag.tril(matrix).mT if lower else ag.triu(matrix)
    mirrored = {"sym": upper.mT, "her": adjoint(upper), "pos": adjoint(upper)}
    kind = (
        assume_a[:3]
        if assume_a in ("symmetric", "hermitian", "positive definite", "general")
        else assume_a
    )
    one_of("solve", "assume_a", kind, (None, "gen", *mirrored))
    if kind in mirrored:
        matrix = upper + ag.tril(mirrored[kind], -1)
        matrix = matrix.mT if lower else matrix
    if kind == "pos":
        return cho_solve(cho_factor(matrix, check_finite=False), sides, check_finite=False)
    return ag.linalg.solve(matrix.mT if transposed else matrix, sides)


def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse."""
    return ag.linalg.inv(*matrices(check_finite, a))


def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant."""
    return ag.linalg.det(*matrices(check_finite, a))


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
) -> Any:
    """The singular value decomposition."""
    return ag.linalg.svd(matrices(check_finite, a)[0], full_matrices, cast(Any, compute_uv))


def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """Q and R, in the mode "full" or "economic"; in the mode "r", R alone."""
    refuse("qr", pivoting=pivoting)
    one_of("qr", "mode", mode, ("full", "economic", "r"))
    q, r = ag.linalg.qr(
        matrices(check_finite, a)[0], "reduced" if mode == "economic" else "complete"
    )
    return (r,) if mode == "r" else (q, r)


def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: None = None,
) -> Any:
    """Solves `a x = w b x`; for types 2 and 3, `a b x = w x` and `b a x = w x`."""
    refuse("eigh", driver=driver)
    one_of("eigh", "type", type, (1, 2, 3))
    matrix, *metric = (
        x if lower else adjoint(x) for x in matrices(check_finite, *([a] if b is None else [a, b]))
    )
    if metric:
        factor, whole = (
            ag.linalg.cholesky(metric[0]),
            ag.tril(matrix) + adjoint(ag.tril(matrix, -1)),
        )
        if type == 1:
            half = ag.linalg.solve_triangular(factor, whole, upper=False)
            matrix = ag.linalg.solve_triangular(factor, adjoint(half), upper=False)
        else:
            matrix = adjoint(factor) @ whole @ factor
    values, vectors = (ag.linalg.eigvalsh(matrix), None) if eigvals_only else ag.linalg.eigh(matrix)
    kept: Any = slice(None)
    if subset_by_index is not None:
        kept = slice(subset_by_index[0], subset_by_index[1] + 1)
        if subset_by_value is not None or not 0 <= kept.start < kept.stop <= values.shape[-1]:
            raise ValueError(f"eigh takes one subset, within {values.shape[-1]} eigenvalues")
    elif subset_by_value is not None:
        refuse("eigh of a stack", subset_by_value=values.ndim > 1)
        kept = (values > subset_by_value[0]) & (values <= subset_by_value[1])
    if vectors is None:
        return values[..., kept]
    vectors = vectors[..., kept]
    if metric:
        vectors = (
            factor @ vectors
            if type == 3
            else ag.linalg.solve_triangular(adjoint(factor), vectors, upper=True)
        )
    return values[..., kept], vectors


def eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    """As `eigh`, without the vectors."""
    return eigh(a, b, eigvals_only=True, **options)
