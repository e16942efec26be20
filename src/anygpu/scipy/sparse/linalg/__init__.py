"""Iterative solvers and eigenvalues, for sparse matrices and operators."""

from anygpu.scipy._arguments import lacking as _lacking
from anygpu.scipy.sparse.linalg._krylov import bicgstab, cg, gmres, minres
from anygpu.scipy.sparse.linalg._least_squares import lsqr
from anygpu.scipy.sparse.linalg._norms import norm
from anygpu.scipy.sparse.linalg._operators import LinearOperator, aslinearoperator
from anygpu.scipy.sparse.linalg._spectra import ArpackNoConvergence, eigsh, svds

__all__ = [
    "ArpackNoConvergence",
    "LinearOperator",
    "aslinearoperator",
    "bicgstab",
    "cg",
    "eigsh",
    "gmres",
    "lsqr",
    "minres",
    "norm",
    "svds",
]

__getattr__ = _lacking(__name__)
