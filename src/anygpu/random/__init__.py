"""Random numbers in the style of NumPy's `default_rng`, and low-discrepancy sequences."""

from anygpu.random._generator import Generator, default_rng
from anygpu.random._sequences import halton, sobol

__all__ = ["Generator", "default_rng", "halton", "sobol"]
