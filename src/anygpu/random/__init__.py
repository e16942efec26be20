"""Random numbers in the style of NumPy's `default_rng`, and low-discrepancy sequences."""

import typing as _typing

from anygpu._core.unsupported import unsupported as _unsupported
from anygpu.random._generator import Generator, default_rng
from anygpu.random._sequences import halton, sobol

__all__ = ["Generator", "default_rng", "halton", "sobol"]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _unsupported(__name__, name, "here, draws are methods of `default_rng(seed)`")
