"""The gradients of the orthogonal decompositions, and what all rules for matrices share."""

from __future__ import annotations

from anygpu._core.array import Array
from anygpu._ops.index.triangles import diag_embed, tril
from anygpu._ops.map.arithmetic import where
from anygpu.linalg._products import conjugated, diagonal


def adjoint(x: Array) -> Array:
    return conjugated(x).mT


def of_lower_triangle(gradient: Array) -> Array:
    """From the gradient of a Hermitian matrix, that of the triangle which stands for it."""
    return tril(gradient + adjoint(gradient), -1) + diag_embed(diagonal(gradient).real)


def _over_gaps(top: Array, values: Array) -> Array:
    """Entry (i, j) over `values[j] - values[i]`. Vectors that no loss tells apart give zero."""
    gaps = values[..., None, :] - values[..., None]
    is_diagonal = diag_embed(values == values)
    return where(is_diagonal, 0, top / where(is_diagonal | ((gaps == 0) & (top == 0)), 1, gaps))


def of_eigh(
    values: Array, vectors: Array, of_values: Array | None, of_vectors: Array | None
) -> Array:
    inner = diag_embed(values._filled(0) if of_values is None else of_values)
    if of_vectors is not None:
        turn = adjoint(vectors) @ of_vectors
        inner = inner + _over_gaps((turn - adjoint(turn)) * 0.5, values)
    return of_lower_triangle(vectors @ inner @ adjoint(vectors))


def of_svd(
    u: Array, s: Array, vh: Array, of_u: Array | None, of_s: Array | None, of_vh: Array | None
) -> Array:
    """For the thin decomposition."""
    inner = diag_embed(s._filled(0) if of_s is None else of_s)
    if of_u is None and of_vh is None:
        return u @ inner @ vh
    of_u, of_vh = (x._filled(0) if g is None else g for x, g in ((u, of_u), (vh, of_vh)))
    left, right = adjoint(u) @ of_u, vh @ adjoint(of_vh)
    turns = (left - adjoint(left)) * s[..., None, :] + s[..., None] * (right - adjoint(right))
    inner = inner + _over_gaps(turns, s * s)
    if u.dtype.kind == "c":
        inner = inner + diag_embed(1j * (diagonal(left) - diagonal(right)).imag / (2 * s))
    result = u @ inner @ vh
    if u.shape[-2] > u.shape[-1]:
        result = result + (of_u - u @ left) / s[..., None, :] @ vh
    if vh.shape[-1] > vh.shape[-2]:
        result = result + u / s[..., None, :] @ (of_vh - adjoint(right) @ vh)
    return result
