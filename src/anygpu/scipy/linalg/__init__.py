"""Factorizations, generalized eigenproblems and functions of matrices."""

from anygpu.scipy._arguments import lacking as _lacking
from anygpu.scipy.linalg._forms import block_diag, circulant, hankel, toeplitz
from anygpu.scipy.linalg._functions import expm, logm, sqrtm
from anygpu.scipy.linalg._systems import (
    LinAlgError,
    cho_factor,
    cho_solve,
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    lu,
    lu_factor,
    lu_solve,
    qr,
    solve,
    solve_triangular,
    svd,
)

__all__ = [
    "LinAlgError",
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "circulant",
    "det",
    "eigh",
    "eigvalsh",
    "expm",
    "hankel",
    "inv",
    "logm",
    "lu",
    "lu_factor",
    "lu_solve",
    "qr",
    "solve",
    "solve_triangular",
    "sqrtm",
    "svd",
    "toeplitz",
]

__getattr__ = _lacking(__name__)
