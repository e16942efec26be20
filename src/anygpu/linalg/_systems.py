"""Square systems: Cholesky and LU factors, solutions, inverses and determinants."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from anygpu._autodiff.primitive import has_gradient, primitive
from anygpu._autodiff.tape import no_gradient
from anygpu._core import dtypes
from anygpu._core.array import Array, check_arrays
from anygpu._core.layout import Shape, broadcast_shapes
from anygpu._numpy.ranges import eye
from anygpu._ops.index.triangles import tril, triu
from anygpu._ops.index.views import broadcast_to
from anygpu.lang import isnan
from anygpu.linalg import _cholesky, _lu
from anygpu.linalg._calling import check_matrices, float_dtype, refuse, run
from anygpu.linalg._gradients import adjoint, of_lower_triangle
from anygpu.linalg._stack import Stack, copied, fill, flags, identity, like, upper_triangle
from anygpu.linalg._triangular import solve_lower, solve_upper


class SlogdetResult(NamedTuple):
    """The named tuple that `slogdet` gives."""

    sign: Array
    logabsdet: Array


class LUResult(NamedTuple):
    """The named tuple that `lu` gives."""

    P: Array
    L: Array
    U: Array


class LUFactorResult(NamedTuple):
    """The named tuple that `lu_factor` gives."""

    LU: Array
    pivots: Array


def _with_flags(function: Callable[..., Any], failed: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy raises without saying for which matrix, so after an error each is tried alone."""

    def fails(*matrices: Any) -> bool:
        try:
            function(*matrices)
        except LinAlgError:
            return True
        return False

    def call(*stacks: Any) -> tuple[Any, Any]:
        try:
            result = function(*stacks)
        except LinAlgError:
            return stacks[-1], np.array([fails(*one) for one in zip(*stacks, strict=True)])
        return result, failed(result)

    return call


def _none_failed(result: Any) -> Any:
    return np.zeros(len(result), bool)


def _ends_in_nan(row: int, column: int, out: Stack, factor: Stack) -> Any:
    return isnan(factor[factor.rows - 1, factor.rows - 1].real)


def _cholesky_stage(a: Array, upper: bool) -> tuple[Array, Array]:
    out = like(a)
    if a.size:
        _cholesky.factor_upper(*((out, a) if upper else (out.mT, a.mT)))
    return out, flags(out, _ends_in_nan)


def _between_inverses(lower: Array, middle: Array, upper: Array, unit: bool = False) -> Array:
    """`inv(adjoint(lower)) @ middle @ inv(adjoint(upper))`."""
    left = solve_triangular(adjoint(lower), middle, upper=True, unitriangular=unit)
    return adjoint(solve_triangular(upper, adjoint(left), upper=True))


def _cholesky_gradient(gradient: Array, factor: Array, x: Array, upper: bool) -> tuple[Array]:
    if upper:
        return (adjoint(_cholesky_gradient(adjoint(gradient), adjoint(factor), x, False)[0]),)
    middle = adjoint(factor) @ gradient
    middle = (tril(middle) + tril(middle, -1)) * 0.5
    return (of_lower_triangle(_between_inverses(factor, middle, adjoint(factor))),)


@primitive(_cholesky_gradient)
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """The lower triangular L with `L @ conj(L).mT == x`, or its adjoint if `upper`.

    Only that triangle of `x` is read. Raises LinAlgError unless `x` is positive definite.
    """
    check_matrices("cholesky", x, square=True)
    lapack = _with_flags(
        lambda a: np.linalg.cholesky(a, upper=bool(upper)),
        lambda factor: np.isnan(factor[:, -1:, -1:]).any(axis=(1, 2)),
    )
    factor, failed = run(_cholesky_stage, lapack, [x], float_dtype("cholesky", x), bool(upper))
    refuse("cholesky", failed, "is not positive definite")
    return factor


def _system(name: str, a: Array, b: Array) -> tuple[Array, Shape]:
    """The right-hand sides as matrices, and the shape of the batch."""
    check_arrays(name, a, b)
    sides = b[:, None] if b.ndim == 1 else b
    if min(a.ndim, sides.ndim) < 2 or a.shape[-2:] != (sides.shape[-2],) * 2:
        raise LinAlgError(f"{name}: shapes {a.shape} and {b.shape} are not (n, n) and (n, k)")
    return sides, broadcast_shapes(name, [a.shape[:-2], sides.shape[:-2]])


def _solve_stage(a: Array, b: Array | None = None) -> tuple[Array, Array]:
    factors, pivots = _lu.factor(a)
    return _lu.solve(factors, pivots, b), flags(factors, _lu.is_singular)


def _outer(of_sides: Array, x: Array, sides: Array) -> Array:
    """The gradient of a system's matrix, from that of its right-hand sides."""
    if sides.ndim == 1:
        of_sides, x = of_sides[..., None], x[..., None]
    return -of_sides @ adjoint(x)


def _backwards(solver: Callable[[Array], Array], gradient: Array, sides: Array) -> Array:
    return solver(gradient[..., None])[..., 0] if sides.ndim == 1 else solver(gradient)


def _solve_gradient(gradient: Array, x: Array, a: Array, b: Array) -> tuple[Any, Array]:
    of_sides = _backwards(lambda g: solve(adjoint(a), g), gradient, b)
    return lambda: _outer(of_sides, x, b), of_sides


@primitive(_solve_gradient)
def solve(x1: Array, x2: Array, /) -> Array:
    """The x with `x1 @ x == x2`, for `x1` of shape (..., n, n) and `x2` of (..., n, k) or (n,).

    Raises LinAlgError if a pivot is exactly zero.
    """
    sides, batch = _system("solve", x1, x2)
    if x1.ndim == 2 and sides.ndim > 2:  # one factorisation serves them all
        columns = sides.mT.reshape(math.prod(batch) * sides.shape[-1], sides.shape[-2])
        return solve(x1, columns.mT).mT.reshape(sides.mT.shape).mT
    lapack, dtype = _with_flags(np.linalg.solve, _none_failed), float_dtype("solve", x1, x2)
    x, failed = run(_solve_stage, lapack, [x1, sides], dtype, batch=batch)
    refuse("solve", failed, "is singular")
    return x[..., 0] if x2.ndim == 1 else x


@primitive(lambda gradient, y, _: (-adjoint(y) @ gradient @ adjoint(y),))
def inv(x: Array, /) -> Array:
    """The inverse of each matrix. Raises LinAlgError if a pivot is exactly zero."""
    check_matrices("inv", x, square=True)
    lapack = _with_flags(np.linalg.inv, _none_failed)
    inverse, failed = run(_solve_stage, lapack, [x], float_dtype("inv", x))
    refuse("inv", failed, "is singular")
    return inverse


@primitive(lambda gradient, y, x: ((gradient * y.conj())[..., None, None] * adjoint(inv(x)),))
def det(x: Array, /) -> Array:
    """The determinant of each matrix."""
    check_matrices("det", x, square=True)
    return run(_lu.determinant, np.linalg.det, [x], float_dtype("det", x), False)[0]


def _slogdet_gradient(gradients: Any, result: SlogdetResult, x: Array) -> tuple[Array | None]:
    of_sign, scale = gradients
    if of_sign is not None and dtypes.is_complex(x.dtype):
        scale = (0 if scale is None else scale) + 1j * (result.sign.conj() * of_sign).imag
    return (None if scale is None else scale[..., None, None] * adjoint(inv(x)),)


@primitive(_slogdet_gradient)
def slogdet(x: Array, /) -> SlogdetResult:
    """Each determinant's sign, or phase, and the logarithm of its size: 0 and -inf if singular."""
    check_matrices("slogdet", x, square=True)
    dtype = float_dtype("slogdet", x)
    return SlogdetResult(*run(_lu.determinant, np.linalg.slogdet, [x], dtype, True))


def _lu_stage(a: Array) -> tuple[Array, Array, Array]:
    (count, m, n), (factors, pivots) = a.shape, _lu.factor(a)
    p = like(a, (count, m, m))
    fill(p.mT, _lu.permutation, _lu.row_order(pivots, m))
    lower = fill(like(a, (count, m, min(m, n))), _lu.lower_factor, factors)
    return p, lower, fill(like(a, (count, min(m, n), n)), upper_triangle, factors)


def _lu_gradient(gradients: Any, result: LUResult, x: Array) -> tuple[Array]:
    (_, of_lower, of_upper), (p, lower, upper) = gradients, result
    if x.shape[-1] != x.shape[-2]:
        raise no_gradient("lu of a matrix that is not square")
    middle = x._filled(0) if of_lower is None else tril(adjoint(lower) @ tril(of_lower, -1), -1)
    middle = middle if of_upper is None else middle + triu(triu(of_upper) @ adjoint(upper))
    return (p @ _between_inverses(lower, middle, upper, unit=True),)


@primitive(_lu_gradient)
def lu(x: Array, /) -> LUResult:
    """A permutation P, a unit lower triangular L and an upper triangular U: `P @ L @ U == x`."""
    check_matrices("lu", x)
    return LUResult(*run(_lu_stage, None, [x], float_dtype("lu", x)))


@primitive(lambda gradients, _, x: _lu_gradient((None, gradients[0], gradients[0]), lu(x), x))
def lu_factor(x: Array, /) -> LUFactorResult:
    """L and U in one matrix, and for each step the row swapped in, counted from 0 as in SciPy."""
    check_matrices("lu_factor", x)
    return LUFactorResult(*run(_lu.factor, None, [x], float_dtype("lu_factor", x)))


def _lu_solve_stage(factors: Array, b: Array, pivots: Array) -> tuple[Array]:
    return (_lu.solve(factors, pivots[..., 0], b),)


def lu_solve(lu_and_pivots: tuple[Array, Array], b: Array, /) -> Array:
    """As `solve`, from what `lu_factor` gave. A zero pivot gives infinities or NaN."""
    factors, pivots = lu_and_pivots
    sides, batch = _system("lu_solve", factors, b)
    check_arrays("lu_solve", pivots)
    if pivots.shape != factors.shape[:-1] or pivots.dtype != dtypes.int32:
        raise LinAlgError(
            f"lu_solve: factors of shape {factors.shape} have int32 pivots of shape "
            f"{factors.shape[:-1]}, not {pivots.dtype} of {pivots.shape}"
        )
    dtype = float_dtype("lu_solve", factors, b)
    if has_gradient(factors, b):
        one = broadcast_to(eye(factors.shape[-1], dtype=dtype, device=b.device), factors.shape)
        y = solve_triangular(
            factors, lu_solve((one, pivots), one) @ sides, upper=False, unitriangular=True
        )
        y = solve_triangular(factors, y, upper=True)
        return y[..., 0] if b.ndim == 1 else y
    (x,) = run(_lu_solve_stage, None, [factors, sides], dtype, batch=batch, pivots=pivots)
    return x[..., 0] if b.ndim == 1 else x


def _triangular_stage(a: Array, b: Array, upper: bool, unit: bool) -> tuple[Array]:
    x = fill(like(b), copied, b)
    if x.size:
        (solve_upper if upper else solve_lower)(a, x, unit)
    return (x,)


def _triangular_gradient(
    gradient: Array, x: Array, a: Array, b: Array, upper: bool, unit: bool
) -> tuple[Any, Array]:
    of_sides = _backwards(
        lambda g: solve_triangular(adjoint(a), g, upper=not upper, unitriangular=unit), gradient, b
    )
    band, offset = (triu, int(unit)) if upper else (tril, -int(unit))
    return lambda: band(_outer(of_sides, x, b), offset), of_sides


@primitive(_triangular_gradient)
def solve_triangular(a: Array, b: Array, /, *, upper: bool, unitriangular: bool = False) -> Array:
    """The `x` with `a @ x == b`, for `a` of shape (..., n, n) and `b` of (..., n, k) or (n,).

    Only the `upper` or lower triangle of `a` is read, and with `unitriangular` its diagonal counts
    as ones. A zero on the diagonal gives infinities or NaN.
    """
    sides, batch = _system("solve_triangular", a, b)
    dtype, options = float_dtype("solve_triangular", a, b), (bool(upper), bool(unitriangular))
    (x,) = run(_triangular_stage, None, [a, sides], dtype, *options, batch=batch)
    return x[..., 0] if b.ndim == 1 else x


def matrix_power(x: Array, n: int, /) -> Array:
    """Each matrix to a whole power, by repeated squaring. A negative one inverts it first."""
    check_matrices("matrix_power", x, square=True)
    n = operator.index(n)
    if n == 0:
        one = fill(like(x, (1, *x.shape[-2:]), dtypes.float32), identity)
        return broadcast_to(one[0], x.shape).astype(x.dtype)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return x.copy() if n == 1 else result
