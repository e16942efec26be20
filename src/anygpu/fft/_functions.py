"""The transforms, under NumPy's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from anygpu._core.array import Array
from anygpu.fft._axes import Norm, over_axes, over_axis

_Ints: TypeAlias = Sequence[int] | None


def fft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The transform along one axis, which is first cropped or padded with zeros to `n`."""
    return over_axis("fft", x, n, axis, norm)


def ifft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return over_axis("ifft", x, n, axis, norm, inverse=True)


def rfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The `n // 2 + 1` outputs of `fft` that determine those of a real signal."""
    return over_axis("rfft", x, n, axis, norm, real="input")


def irfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `rfft`. `n` is the result's length, and even by default."""
    return over_axis("irfft", x, n, axis, norm, inverse=True, real="output")


def hfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The real spectrum of a Hermitian signal of length `n`, given its first half."""
    return over_axis("hfft", x, n, axis, norm, real="output")


def ihfft(x: Array, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return over_axis("ihfft", x, n, axis, norm, inverse=True, real="input")


def fftn(x: Array, /, s: _Ints = None, axes: _Ints = None, norm: Norm = "backward") -> Array:
    """`fft` along several axes, of lengths `s`."""
    return over_axes("fftn", x, s, axes, norm)


def ifftn(x: Array, /, s: _Ints = None, axes: _Ints = None, norm: Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    return over_axes("ifftn", x, s, axes, norm, inverse=True)


def rfftn(x: Array, /, s: _Ints = None, axes: _Ints = None, norm: Norm = "backward") -> Array:
    """`rfft` along the last of several axes, and `fft` along the rest."""
    return over_axes("rfftn", x, s, axes, norm, real="input")


def irfftn(x: Array, /, s: _Ints = None, axes: _Ints = None, norm: Norm = "backward") -> Array:
    """The inverse of `rfftn`. `s` gives the result's lengths."""
    return over_axes("irfftn", x, s, axes, norm, inverse=True, real="output")


def fft2(x: Array, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: Norm = "backward") -> Array:
    """`fft` along two axes, of lengths `s`."""
    return over_axes("fft2", x, s, axes, norm)


def ifft2(x: Array, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: Norm = "backward") -> Array:
    """The inverse of `fft2`."""
    return over_axes("ifft2", x, s, axes, norm, inverse=True)


def rfft2(x: Array, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: Norm = "backward") -> Array:
    """`rfft` along the last of two axes, and `fft` along the rest."""
    return over_axes("rfft2", x, s, axes, norm, real="input")


def irfft2(x: Array, /, s: _Ints = None, axes: _Ints = (-2, -1), norm: Norm = "backward") -> Array:
    """The inverse of `rfft2`. `s` gives the result's lengths."""
    return over_axes("irfft2", x, s, axes, norm, inverse=True, real="output")
