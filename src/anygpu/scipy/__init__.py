"""SciPy's modules under SciPy's names, on any device."""

import typing as _typing
from importlib import import_module as _import_module

__all__ = ["fft", "linalg", "ndimage", "signal", "sparse", "spatial", "special", "stats"]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        if name not in __all__:
            raise AttributeError(f"anygpu.scipy has no {name!r}, only {', '.join(__all__)}")
        return _import_module(f"{__name__}.{name}")
