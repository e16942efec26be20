"""How a pass reads and writes. Padding, symmetry and scaling take no pass of their own."""

from __future__ import annotations

from typing import Any, NamedTuple

from anygpu._compiler.fused_io import Strided, as_buffer
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.complexes import Complex, ComplexElement
from anygpu._core.dtypes import DType
from anygpu.fft._butterflies import times_root, twiddled
from anygpu.lang import f32, f64, helper, i32, select, struct
from anygpu.lang._floats import lesser, like


@struct
class Real:
    """A launch parameter as wide as the signals."""

    single: f32 | None
    double: f64 | None

    @staticmethod
    def of(value: float, dtype: DType) -> Real:
        return Real(None, value) if dtypes.real_of(dtype) == dtypes.float64 else Real(value, None)

    @property
    def value(self) -> Any:
        return self.double if self.single is None else self.single


class Line(NamedTuple):
    """One signal of an array shaped (outer, positions, inner)."""

    outer: int
    inner: int


def _flat(array: Array) -> Strided:
    return Strided(as_buffer(array), None, (), True, 1)


@struct
class Signals:
    """An array shaped (outer, positions, inner), and perhaps a weight for each position."""

    elements: Strided
    origin: i32
    strides: tuple[i32, ...]
    count: i32
    weights: Strided | None

    @staticmethod
    def of(array: Array, weights: Array | None) -> Signals:
        layout = array._layout
        origin, table = (
            layout.offset - layout.bounds[0],
            None if weights is None else _flat(weights),
        )
        return Signals(_flat(array), origin, layout.strides, array.shape[1], table)

    @property
    def is_complex(self) -> bool:
        element: Any = self.elements.data.element
        return isinstance(element, ComplexElement)

    def index(self, line: Line, position: int) -> list[int]:
        start = self.origin + line.outer * self.strides[0] + line.inner * self.strides[2]
        return [start + position * self.strides[1]]


@struct
class Source:
    """Gives zeros past the array's end. Weights are conjugated."""

    signals: Signals
    sign: f32  # of the imaginary parts
    period: i32 | None  # where the array is the first half of a Hermitian signal: its length
    folding: Real | None  # π / (2 * period), to get the real results in pairs from half the work

    def load_run(self, line: Line, start: int, step: int, count: int) -> list[Complex]:
        values = [self.load(line, start + i * step) for i in range(count)]
        if self.folding is None or self.period is None:
            return values
        upper = [self.load(line, start + i * step + self.period // 2) for i in range(count)]
        gaps = [low - high for low, high in zip(values, upper, strict=True)]
        odd = twiddled(gaps, start, step, self.period, self.folding.value)
        return [a + b - times_root(o, 1, 4) for a, b, o in zip(values, upper, odd, strict=True)]

    def load(self, line: Line, position: int) -> Complex:
        signals, place, sign = self.signals, position, self.sign
        if self.period is not None:
            place = abs(lesser(position, self.period - position))
            own_mirror = (position == 0) | (2 * position == self.period)
            sign = select(own_mirror, 0.0, select(place == position, sign, -sign))
        held = place < signals.count
        if self.period is not None:
            held &= position < self.period
        # Loading outside any branch lets all of a butterfly's loads be in flight together.
        (value,) = signals.elements.load(signals.index(line, select(held, place, 0)), 1)
        real, imag = value if signals.is_complex else (value, 0.0)
        real = select(held, real, 0.0)
        imag = select(held, imag * sign, 0.0) if signals.is_complex else like(real, 0.0)
        if signals.weights is None:
            return Complex(real, imag)
        weight: Complex = signals.weights.load([select(held, position, 0)], 1)[0]
        return Complex(real, imag) * weight.conjugate()


@struct
class Sink:
    """Drops what lies past the array's end, and imaginary parts if the array is real."""

    signals: Signals
    scale: Real
    imaginary_scale: Real

    @property
    def part(self) -> Any:
        return f64 if self.scale.single is None else f32

    @helper
    def store(self, line: Line, position: int, value: Complex) -> None:
        signals = self.signals
        if signals.weights is not None:
            value *= signals.weights.load([min(position, signals.count - 1)], 1)[0]
        value = Complex(value.real * self.scale.value, value.imag * self.imaginary_scale.value)
        if position < signals.count:
            stored = value if signals.is_complex else value.real
            signals.elements.store(signals.index(line, position), [stored])
