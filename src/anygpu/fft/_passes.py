"""A transform whose length has only small factors, as operators."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.operator import Operator, apply
from anygpu._integers import ceil_div
from anygpu._ops.tilings import first_that_fits
from anygpu._runtime.launcher import Command
from anygpu._runtime.storage import Storage
from anygpu.fft import _plan
from anygpu.fft._kernel import Pass, fourier_pass, unfolding_pass
from anygpu.fft._signals import Real, Signals, Sink, Source


@dataclass(frozen=True, eq=False)
class End:
    """An array shaped (outer, positions, inner), and what is done to values on their way."""

    array: Array
    conjugates: bool = False
    period: int | None = None  # of the Hermitian signal that an input is half of
    scale: float = 1.0  # of an output
    weights: Array | None = None
    halved: bool = False  # the other end holds pairs of reals, and the transform is half as long

    def as_source(self) -> Source:
        folds = self.halved and self.period
        folding = Real.of(math.pi / (2 * folds), self.array.dtype) if folds else None
        sign = -1.0 if self.conjugates else 1.0
        return Source(Signals.of(self.array, self.weights), sign, self.period, folding)

    def as_sink(self) -> Sink:
        scale = self.scale / 2 if self.halved else self.scale
        scales = (
            Real.of(s, self.array.dtype) for s in (scale, -scale if self.conjugates else scale)
        )
        return Sink(Signals.of(self.array, self.weights), *scales)


@dataclass(eq=False)
class _Between(Operator):
    source: End
    sink: End

    def reads(self) -> Iterable[Storage]:
        arrays = self.source.array, self.source.weights, self.sink.weights
        return [array._storage for array in arrays if array is not None]

    def writes(self) -> Iterable[Storage]:
        return [self.sink.array._storage]


@dataclass(eq=False)
class FourierPass(_Between):
    size: int
    later: int
    earlier: int

    def commands(self) -> Iterable[Command]:
        return first_that_fits((False, True), self._tiled)

    def _tiled(self, light: bool) -> Iterable[Command]:
        result, size = self.sink.array, self.size
        outer, _, inner = result.shape
        dtype = dtypes.complex_of(result.dtype)
        outer_stride, stride, _ = map(abs, self.source.array._layout.strides)
        stores_across = self.earlier * inner > 1
        loads_across = stores_across or self.later > 1 or (outer > 1 and outer_stride < stride)
        tile = _plan.tile_for(
            size, loads_across, stores_across, dtype.itemsize, result.device, light
        )
        transforms = outer * self.later * self.earlier * inner
        quarter = Real.of(math.pi / (2 * size * self.later), dtype) if self.later > 1 else None
        yield fourier_pass(
            self.sink.as_sink(),
            self.source.as_source(),
            Pass(transforms, self.later, self.earlier, inner, quarter),
            tile._replace(unfolds=self.sink.halved),
            groups=ceil_div(transforms, tile.transforms),
            workgroup=tile.workgroup,
            work=10 * transforms * size * size.bit_length(),
        )


@dataclass(eq=False)
class FourierUnfolding(_Between):
    def commands(self) -> Iterable[Command]:
        rows, half, _ = self.source.array.shape
        quarter = Real.of(math.pi / (4 * half), self.sink.array.dtype)
        ends = self.sink.as_sink(), self.source.as_source()
        yield unfolding_pass(*ends, rows, half, quarter, threads=(half // 2 + 1, rows))


def scratch(like: Array, length: int) -> Array:
    outer, _, inner = like.shape
    return allocate((outer, length, inner), dtypes.complex_of(like.dtype), like.device)


def in_passes(source: End, sink: End, length: int) -> None:
    outer, _, inner = sink.array.shape
    itemsize = dtypes.complex_of(sink.array.dtype).itemsize
    sizes = _plan.pass_sizes(length, outer, inner, itemsize, sink.array.device)
    unfolds_apart, earlier = sink.halved and len(sizes) > 1, 1
    for size in sizes:
        later = length // (earlier * size)
        target = End(scratch(sink.array, length)) if later > 1 or unfolds_apart else sink
        apply(FourierPass(source, target, size, later, earlier))
        source, earlier = target, earlier * size
    if unfolds_apart:
        apply(FourierUnfolding(source, sink))
