"""The transform along one axis: its passes, or Bluestein's convolution for a large prime factor."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from anygpu._array import dtypes
from anygpu._array.array import Array, allocate, upload
from anygpu._array.dtypes import DType
from anygpu._array.rows import batches
from anygpu._graph.operator import Operator, apply, tracing
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage
from anygpu.fft import _plan
from anygpu.fft._kernel import Pass, fourier_pass
from anygpu.fft._signals import Real, Signals, Sink, Source


@dataclass(frozen=True, eq=False)
class End:
    """An array shaped (outer, positions, inner), and what is done to values on their way."""

    array: Array
    conjugates: bool = False
    period: int | None = None  # of the Hermitian signal that an input is half of
    scale: float = 1.0  # of an output
    weights: Array | None = None

    def signals(self) -> Signals:
        return Signals.of(self.array, self.weights)


@dataclass(eq=False)
class FourierPass(Operator):
    source: End
    sink: End
    size: int
    later: int
    earlier: int

    def reads(self) -> Iterable[Storage]:
        arrays = self.source.array, self.source.weights, self.sink.weights
        return [array._storage for array in arrays if array is not None]

    def writes(self) -> Iterable[Storage]:
        return [self.sink.array._storage]

    def commands(self) -> Iterable[Command]:
        source, sink, size = self.source, self.sink, self.size
        outer, _, inner = sink.array.shape
        dtype = dtypes.complex_of(sink.array.dtype)
        outer_stride, stride, _ = map(abs, source.array._layout.strides)
        stores_across = self.earlier * inner > 1
        loads_across = stores_across or self.later > 1 or (outer > 1 and outer_stride < stride)
        tile = _plan.tile_for(size, loads_across, stores_across, dtype.itemsize, sink.array.device)
        transforms = outer * self.later * self.earlier * inner
        quarter = Real.of(math.pi / (2 * size * self.later), dtype) if self.later > 1 else None
        imaginary_scale = -sink.scale if sink.conjugates else sink.scale
        yield fourier_pass(
            Sink(sink.signals(), Real.of(sink.scale, dtype), Real.of(imaginary_scale, dtype)),
            Source(source.signals(), -1.0 if source.conjugates else 1.0, source.period),
            Pass(transforms, self.later, self.earlier, inner, quarter),
            tile,
            groups=-(-transforms // tile.transforms),
            workgroup=tile.workgroup,
            work=5 * transforms * size * size.bit_length(),
        )


def _scratch(like: Array, length: int) -> Array:
    outer, _, inner = like.shape
    return allocate((outer, length, inner), dtypes.complex_of(like.dtype), like.device)


def _in_passes(source: End, sink: End, length: int) -> None:
    outer, _, inner = sink.array.shape
    itemsize = dtypes.complex_of(sink.array.dtype).itemsize
    earlier = 1
    for size in _plan.pass_sizes(length, outer, inner, itemsize, sink.array.device):
        later = length // (earlier * size)
        target = sink if later == 1 else End(_scratch(sink.array, length))
        apply(FourierPass(source, target, size, later, earlier))
        source, earlier = target, earlier * size


@functools.lru_cache(8)
def _chirp(length: int, padded: int, dtype: DType, device: Device) -> tuple[Array, Array]:
    """`exp(πi j² / length)`, and the spectrum of that for `j` of both signs."""
    half_turns = np.arange(length, dtype=np.int64) ** 2 % (2 * length)
    wrapped = np.zeros(padded, dtype)
    wrapped[:length] = np.exp(half_turns * (1j * math.pi / length))
    wrapped[padded - length + 1 :] = wrapped[length - 1 : 0 : -1]
    with tracing(None):
        chirp = upload(wrapped.reshape(1, padded, 1), device)
        spectrum = _scratch(chirp, padded)
        _in_passes(End(chirp), End(spectrum, scale=1 / padded), padded)
    return chirp, spectrum


def _by_convolution(source: End, sink: End, length: int, padded: int) -> None:
    middle = _scratch(sink.array, padded)
    chirp, spectrum = _chirp(length, padded, middle.dtype, middle.device)
    # Conjugating before and after makes the second transform an inverse one.
    _in_passes(replace(source, weights=chirp), End(middle, True, weights=spectrum), padded)
    _in_passes(End(middle), replace(sink, conjugates=not sink.conjugates, weights=chirp), padded)


def transform(source: End, sink: End, length: int) -> None:
    """Fill `sink` from the first outputs. An inverse transform conjugates at both ends."""
    direct = _plan.small_factors(length) is not None
    padded = length if direct else _plan.convolution_length(2 * length - 1)
    itemsize = dtypes.complex_of(sink.array.dtype).itemsize
    scratch = -(-padded * itemsize // sink.array.shape[1])
    for output, signals in batches([sink.array, source.array], [1], scratch):
        ends = replace(source, array=signals), replace(sink, array=output)
        if direct:
            _in_passes(*ends, length)
        else:
            _by_convolution(*ends, length, padded)
