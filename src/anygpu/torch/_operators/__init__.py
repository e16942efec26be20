"""ATen operators, written with our arrays. Their parameters are named as in ATen."""

from anygpu.torch._operators import elementwise, indexing, layers, reductions, shapes
from anygpu.torch._operators.table import OPERATORS, Mapping

__all__ = ["OPERATORS", "Mapping", "elementwise", "indexing", "layers", "reductions", "shapes"]
