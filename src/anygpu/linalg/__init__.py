"""Linear algebra on stacks of matrices."""

from anygpu.linalg._triangular import solve_triangular

__all__ = ["solve_triangular"]
