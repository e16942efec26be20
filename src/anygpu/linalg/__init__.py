"""Linear algebra on stacks of matrices: the Array API's extension, with some of NumPy and SciPy."""

import typing as _typing

from numpy.linalg import LinAlgError

from anygpu._core.unsupported import unsupported as _unsupported
from anygpu._numpy.boundary import publish as _publish
from anygpu._ops.gemm.matmul import matmul
from anygpu.linalg._decompositions import (
    eig,
    eigh,
    eigvals,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    svd,
    svdvals,
)
from anygpu.linalg._norms import cond, matrix_norm, norm, vector_norm
from anygpu.linalg._products import (
    cross,
    diagonal,
    matrix_transpose,
    multi_dot,
    outer,
    tensordot,
    trace,
    vecdot,
)
from anygpu.linalg._systems import (
    cholesky,
    det,
    inv,
    lu,
    lu_factor,
    lu_solve,
    matrix_power,
    slogdet,
    solve,
    solve_triangular,
)
from anygpu.linalg._tensors import tensorinv, tensorsolve

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_solve",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]

_publish(globals())

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _unsupported(__name__, name)
