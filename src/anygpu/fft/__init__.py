"""Discrete Fourier transforms of any length, as in NumPy and the Array API standard."""

import typing as _typing

from anygpu._core.unsupported import unsupported as _unsupported
from anygpu._numpy.boundary import publish as _publish
from anygpu.fft._frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from anygpu.fft._functions import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_publish(globals())

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.NoReturn:
        raise _unsupported(__name__, name)
