"""ATen operators, written with our arrays. Their parameters are named as in ATen."""

from anygpu.torch._aten import (  # noqa: F401  (each adds its operators to the table)
    convolution,
    elementwise,
    fourier,
    indexing,
    linalg,
    norms,
    pooling,
    products,
    reductions,
    resizing,
    selecting,
    shapes,
    special,
)
from anygpu.torch._aten.table import OPERATORS, Mapping

__all__ = ["OPERATORS", "Mapping"]
