"""Paige and Saunders's LSQR, which bidiagonalizes the matrix a step at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._core.array import Array
from anygpu._ops.operands import beside
from anygpu.scipy._arguments import refuse
from anygpu.scipy.sparse.linalg._krylov import norm_of
from anygpu.scipy.sparse.linalg._operators import aslinearoperator, working_dtype

_SOLVED, _LEAST_SQUARES, _ILL_CONDITIONED, _OUT_OF_STEPS = 1, 2, 3, 7
_BY_ROUNDING = 3  # added to a reason if only the dtype's precision was reached


def _normalized(x: Array) -> tuple[Array, float]:
    length = float(norm_of(x))
    return x / (length or 1), length


def lsqr(
    A: Any,
    b: Any,
    damp: float = 0.0,
    atol: float = 1e-6,
    btol: float = 1e-6,
    conlim: float = 1e8,
    iter_lim: int | None = None,
    show: bool = False,
    calc_var: bool = False,
    x0: Any = None,
) -> tuple[Any, ...]:
    """The `x` with the least `|A x - b|² + damp² |x - x0|²`, followed by SciPy's nine figures."""
    refuse("lsqr", show=show)
    matrix = aslinearoperator(A, device=b.device if isinstance(b, Array) else None)
    b = b if isinstance(b, Array) else ag.asarray(b, device=matrix._device)
    if b.size != matrix.shape[0]:
        raise ValueError(f"lsqr: b of shape {b.shape} for a matrix of {matrix.shape}")
    b = b.reshape(-1).astype(working_dtype([matrix], b), copy=False)
    start = ag.zeros(matrix.shape[1], b.dtype, device=b.device)
    if x0 is not None:
        start[...] = beside("lsqr", b, x0)
    x, variances, b_norm = ag.zeros_like(start), ag.zeros_like(start.real), float(norm_of(b))
    u, beta = _normalized(b if x0 is None else b - matrix.matvec(start))
    v, alpha = _normalized(matrix.rmatvec(u))
    w, diagonal, remainder, eps = v, alpha, beta, float(np.finfo(b.dtype).eps)
    residual, gradient = beta, alpha * beta
    steps = reason = 0
    a_norm = inverse_norm = damped = x_norm = 0.0
    limit = 2 * matrix.shape[1] if iter_lim is None else iter_lim
    while gradient and not reason:
        steps += 1
        u, beta = _normalized(matrix.matvec(v) - alpha * u)
        a_norm = math.hypot(a_norm, alpha, beta, damp)
        v, alpha = _normalized(matrix.rmatvec(u) - beta * v)
        # One rotation takes out the damping, and a second the entry below the diagonal.
        joined = math.hypot(diagonal, damp)
        damped = math.hypot(damped, damp / joined * remainder)
        remainder *= diagonal / joined
        pivot = math.hypot(joined, beta)
        cosine, sine = joined / pivot, beta / pivot
        direction = w / pivot
        x += (cosine * remainder) * direction
        w = v - (sine * alpha) * direction
        diagonal, remainder = -cosine * alpha, sine * remainder
        if calc_var:
            variances += abs(direction) ** 2
        x_norm, added = ag.stack([norm_of(x), norm_of(direction)]).tolist()
        inverse_norm, residual = math.hypot(inverse_norm, added), math.hypot(remainder, damped)
        gradient, condition = abs(alpha * cosine * remainder), a_norm * inverse_norm
        tests = {
            _SOLVED: residual <= btol * b_norm + atol * a_norm * x_norm,
            _LEAST_SQUARES: gradient <= atol * a_norm * residual,
            _ILL_CONDITIONED: 0 < conlim <= condition,
            _SOLVED + _BY_ROUNDING: 2 * residual <= eps * (b_norm + a_norm * x_norm),
            _LEAST_SQUARES + _BY_ROUNDING: 2 * gradient <= eps * a_norm * residual,
            _ILL_CONDITIONED + _BY_ROUNDING: condition * eps >= 2,
            _OUT_OF_STEPS: steps >= limit or math.isnan(residual),
        }
        reason = next((code for code, holds in tests.items() if holds), 0)
    undamped = residual**2 - (damp * x_norm) ** 2
    figures = math.copysign(abs(undamped) ** 0.5, undamped), residual, a_norm, a_norm * inverse_norm
    return start + x, reason, steps, *figures, gradient, x_norm, variances
