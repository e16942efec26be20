"""The kernel that interpolates with B-splines, and the filter that gives their coefficients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu._compiler.fused_io import Reader, Writer
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.complexes import choose
from anygpu._core.dtypes import DType
from anygpu._core.kernel import launch
from anygpu._core.layout import Shape
from anygpu._ops.rows import row_writer
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Const, Vector, clamp, floor, global_id, i32, select, struct, unroll
from anygpu.lang._floats import format_of, isfinite
from anygpu.scipy._arguments import one_of, reader_as
from anygpu.scipy.ndimage._calling import delivered, output_dtype, working_dtype
from anygpu.scipy.ndimage._linear import correlate1d
from anygpu.scipy.ndimage._stencil import MODES, extended, table

# How a mode extends the coefficients. "constant" and "wrap" act on the coordinates alone.
_FOR_TAPS = MODES | {"constant": "mirror", "wrap": "mirror"}
_FOR_PREFILTER = _FOR_TAPS | {"nearest": "reflect", "grid-constant": "mirror"}
_MARGIN = 12  # SciPy's padding, for the modes that no prefilter has


def _spline_weights(t: Any, order: int) -> list[Any]:
    """Of the `order + 1` B-splines that are not zero at `t` from 0 to 1: de Boor's recurrence."""
    weights = [t * 0 + 1]
    for degree in range(1, order + 1):
        rising = [0, *(w * (t + (degree - 1 - k)) for k, w in enumerate(weights))]
        falling = [*(w * ((k + 1) - t) for k, w in enumerate(weights)), 0]
        weights = [(a + b) * (1 / degree) for a, b in zip(rising, falling, strict=True)]
    return weights


@functools.cache
def _prefilter_taps(order: int, dtype: DType) -> NDArray[Any]:
    """The recursive filter's impulse response, as far as the dtype can tell it from zero.

    Unlike the recursion, it lets every element be computed at once.
    """
    samples = np.zeros(256)
    samples[: order + 1] = _spline_weights(0.0 if order % 2 else 0.5, order)
    response = np.fft.irfft(1 / abs(np.fft.rfft(samples)))[:128]
    reach = int(np.argmax(abs(response) < 2 * np.finfo(dtype).eps)) + 3
    return np.concatenate([response[reach:0:-1], response[: reach + 1]])


def check_spline(name: str, order: int, mode: str) -> None:
    one_of(name, "order", order, range(6))
    one_of(name, "mode", mode, MODES)


def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    """The coefficients of the B-splines that pass through the samples, along one axis."""
    check_spline("spline_filter1d", order, mode)
    x = ag.asarray(input)
    if dtypes.is_complex(x.dtype) and not isinstance(output, Array):
        output = dtypes.complex_of(np.dtype(output))
    dtype = working_dtype(x.dtype, output_dtype(output, x.dtype))
    taps = _prefilter_taps(order, dtype) if order > 1 else [1.0]
    return correlate1d(x, taps, axis, output, _FOR_PREFILTER[mode])


def spline_filter(
    input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    """As `spline_filter1d`, along every axis."""
    x = ag.asarray(input)
    for axis in range(x.ndim):
        x = spline_filter1d(x, order, axis, output, mode)
    return x


def _brought_inside(c: Any, length: Any, mode: str) -> Any:
    """A coordinate as the mode maps it, breaking ties as SciPy does."""
    n = format_of(c).element(length)
    if mode in ("constant", "grid-constant", "nearest"):
        return clamp(c, -8.0, n + 8.0)
    period = {"wrap": n - 1.0, "grid-wrap": n, "mirror": 2.0 * n - 2.0}.get(mode, 2.0 * n)
    phase = c - period * floor(c / period)
    if mode == "wrap":
        phase = select((c < 0.0) & (phase == 0.0), period, phase)
    elif mode == "mirror":
        phase = select((phase >= n) | (c < 0.0) & (phase > n - 1.0), period - phase, phase)
    elif mode != "grid-wrap":
        phase = select(phase >= n, period - 1.0 - phase, phase)
    return select((c >= 0.0) & (c <= n - 1.0), c, select(length == 1, 0.0, phase))


def _taps_at(c: Any, length: Any, order: int, mode: str, real: Any) -> list[tuple[Any, Any, Any]]:
    """For each tap its weight, its index, and whether that is in the image."""
    c = _brought_inside(select(isfinite(c), c, 0.0), length, mode) + (0.0 if order % 2 else 0.5)
    first = i32(floor(c)) - order // 2
    return [
        (
            weight,
            extended(first + k, length, _FOR_TAPS[mode]),
            (first + k >= 0) & (first + k < length) if mode == "grid-constant" else True,
        )
        for k, weight in enumerate(_spline_weights(real(c - floor(c)), order))
    ]


@struct
class _Spline:
    coefficients: Reader
    outside: Reader
    shape: tuple[i32, ...]
    order: Const[int]
    mode: Const[str]
    real: Const[Any]

    def at(self, point: Sequence[Any]) -> Any:
        pairs = list(zip(point, self.shape, strict=True))
        taps = [_taps_at(c, length, self.order, self.mode, self.real) for c, length in pairs]
        is_inside = True
        for c, length in pairs:
            is_inside &= (
                (c >= 0.0) & (c <= format_of(c).element(length - 1))
                if self.mode == "constant"
                else isfinite(c)
            )
        return choose(is_inside, self._sum(taps, 0, 0, True), self.outside.load(0, 0)[0])

    def _sum(self, taps: list[Any], axis: int, index: Any, is_inside: Any) -> Any:
        if axis == len(taps):
            return choose(
                is_inside, self.coefficients.load(0, index)[0], self.outside.load(0, 0)[0]
            )
        terms = [
            self._sum(taps, axis + 1, index * self.shape[axis] + at, is_inside & is_there) * weight
            for weight, at, is_there in taps[axis]
        ]
        return functools.reduce(operator.add, terms)


def _affine_point(matrix: Reader, shape: Sequence[Any], place: Any, count: int) -> list[Any]:
    point = [matrix.load(row, len(shape))[0] for row in range(count)]
    indices: list[Any] = []
    for extent in shape[::-1]:
        indices, place = [format_of(point[0]).element(place % extent), *indices], place // extent
    return [
        functools.reduce(operator.add, (matrix.load(row, k)[0] * i for k, i in enumerate(indices)))
        + offset
        for row, offset in enumerate(point)
    ]


@Kernel
def _interpolate(
    out: Writer,
    spline: _Spline,
    points: Reader,
    shape: tuple[i32, ...] | None,
    margin: i32,
    size: i32,
) -> None:
    """`points` has a row for each axis: the coordinates, or with a `shape` an affine map's."""
    place = global_id()
    if place < size:
        if shape is None:
            point = [points.load(axis, place)[0] for axis in unroll(len(spline.shape))]
        else:
            point = _affine_point(points, shape, place, len(spline.shape))
        out.store(0, place, Vector([spline.at([c + format_of(c).element(margin) for c in point])]))


def interpolated(
    name: str,
    x: Array,
    points: Array,
    shape: Shape,
    is_affine: bool,
    output: Any,
    order: int,
    mode: str,
    cval: Any,
    prefilter: bool,
) -> Array:
    check_spline(name, order, mode)
    if not x.ndim or not shape or (not x.size and 0 not in shape):
        raise ValueError(f"{name} cannot make shape {shape} from an image of {x.shape}")
    wanted = output_dtype(output, x.dtype)
    dtype, coefficients, margin = working_dtype(x.dtype, wanted), x, 0
    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            margin, options = (
                _MARGIN,
                {"mode": "edge"} if mode == "nearest" else {"constant_values": cval},
            )
            coefficients = ag.pad(x, margin, **options)
        coefficients = spline_filter(coefficients, order, dtype, mode)
    result = allocate(shape, dtype, x.device)
    if result.size:
        values, outside = (
            reader_as(v, dtype) for v in (coefficients.reshape(-1), table(cval, dtype, x.device))
        )
        spline = _Spline(
            values, outside, coefficients.shape, order, mode, dtypes.ELEMENT[dtypes.real_of(dtype)]
        )
        job = (
            spline,
            reader_as(points, working_dtype(points.dtype)),
            shape if is_affine else None,
            margin,
            result.size,
        )
        work = 32 * result.size * (order + 1) ** x.ndim
        launch(_interpolate(row_writer(result.reshape(-1)), *job, threads=result.size, work=work))
    if wanted.kind in "iu":
        result = ag.round(result, halves="away").clip(np.iinfo(wanted).min, np.iinfo(wanted).max)
    return delivered(result, output, x.dtype)
