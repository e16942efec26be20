"""Fourier transforms and the making of complex numbers, for the eager device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import anygpu as ag
from anygpu import fft
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._aten.table import eager

complexes = functools.partial(eager, takes_complex=True)

# ATen's numbers say whether to divide by 1, by the root of the length or by the length.
_FORWARD: Any = ("backward", "ortho", "forward")
_INVERSE: Any = _FORWARD[::-1]


@complexes("_fft_c2c")
def transform(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return fft.fftn(x, axes=dim, norm=_FORWARD[normalization])
    return fft.ifftn(x, axes=dim, norm=_INVERSE[normalization])


@complexes("_fft_r2c")
def from_real(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    return (fft.rfftn if onesided else fft.fftn)(x, axes=dim, norm=_FORWARD[normalization])


@complexes("_fft_c2r")
def to_real(x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    lengths = [*(x.shape[axis] for axis in dim[:-1]), last_dim_size]
    return fft.irfftn(x, lengths, dim, _INVERSE[normalization])


@complexes("complex")
def joined(real: Array, imag: Array) -> Array:
    if real.dtype != imag.dtype or not dtypes.is_float(real.dtype):
        raise RuntimeError(
            f"both parts must be of one float dtype, not {real.dtype} and {imag.dtype}"
        )
    shape = ag.broadcast_shapes(real.shape, imag.shape)
    result = ag.empty(shape, dtypes.complex_of(real.dtype), device=real.device)
    result.real, result.imag = real, imag
    return result


@complexes("polar")
def polar(size: Array, angle: Array) -> Array:
    return joined(size * ag.cos(angle), size * ag.sin(angle))
