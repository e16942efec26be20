"""Convolutions and their transposes."""

from __future__ import annotations

import math
import operator
from contextlib import nullcontext
from typing import Any, Literal, Protocol

from anygpu._autodiff.primitive import primitive
from anygpu._compiler import fused_io
from anygpu._compiler.splitting import bindable
from anygpu._compiler.terms import Output
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.layout import Shape
from anygpu._core.operator import apply, derive_once
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.gemm.matmul_tiles import RUN
from anygpu._ops.index.views import moveaxis
from anygpu._ops.launch_cache import launch_cached
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import device_of
from anygpu.nn._checking import Precision, check_choice, check_floats, is_fast
from anygpu.nn._convolution import plain
from anygpu.nn._convolution.folding import fold_into
from anygpu.nn._convolution.patches import Convolution, patches_are_left
from anygpu.nn._convolution.pixels import (
    Pixels,
    gather,
    in_memory_order,
    is_channels_last,
    new_image,
)
from anygpu.nn._convolution.sliding import Sliding
from anygpu.nn._convolution.window import MOST_TAPS, Sizes, Window, per_axis, window_of
from anygpu.nn._plain import has_float64

Padding = Sizes | Literal["valid", "same"]
_MANY_USES = 256  # of each value, so that copying it first costs little
_FEWEST_TILED = 8  # filters on a lone channel; fewer would leave most of a tile empty


def _dense(weight: Array, rows: int) -> Array:
    """The weights as a contiguous matrix."""
    if not weight._layout.is_dense:
        weight = derive_once(("dense", weight._identity()), [weight._storage], weight.copy)
    return weight.reshape(rows, -1)


def _slide(
    out: Array, x: Array, weight: Array, bias: Array | None, window: Window, channels_last: bool
) -> None:
    multiplier, filters = len(weight) // x.shape[1], _dense(weight, len(weight))
    filters = _dense(filters.T, window.taps) if channels_last else filters
    added = None if bias is None else fused_io.strided(bias)
    for target, part in bindable(out, x):
        pixels = Pixels.of(part, channels_last)
        source = Sliding(pixels, window, "weighted", fused_io.strided(filters), added, multiplier)
        gather(target, channels_last, source, window.taps, part, filters, bias)


def _multiply(
    out: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    channels_last: bool,
    fast: bool,
) -> None:
    groups, extents, device = x.shape[1] // weight.shape[1], out.shape[2:], x.device
    may_round = fast or x.dtype == weight.dtype == dtypes.float16
    pointwise = window.taps == 1 and not any(window.padding)
    if pointwise and max(window.stride) > 1:
        pointwise = not channels_last and len(weight) // groups >= _MANY_USES
        if pointwise:  # gathered once, rather than for every tile of filters
            x = x[(..., *(slice(None, None, step) for step in window.stride))].copy()
    if pointwise and (flat := x._layout.reshaped((*x.shape[:2], x[0, 0].size))) is not None:
        x, extents, window = x._view(flat), flat.shape[2:], Window((1,), (1,), (0,), (1,))
    with _probe.verified(device) if may_round else nullcontext():
        along_depth = patches_are_left(device, channels_last)
        if (
            may_round
            and device.target.matrix
            and not along_depth
            and _repays_copy(out, weight, groups)
        ):
            x, along_depth = moveaxis(moveaxis(x, 1, -1).astype(dtypes.float16), -1, 1), True
        channel_fastest = along_depth or is_channels_last(weight)
        filters = _dense(in_memory_order(weight, channel_fastest), len(weight))
        options = (window, groups, extents, channels_last, along_depth, channel_fastest, may_round)
        for target, part in bindable(out, x):
            output = Output.plain(in_memory_order(target, channels_last))
            apply(Convolution(output, part, filters, bias, *options))


def _repays_copy(out: Array, weight: Array, groups: int) -> bool:
    """Matrix units outrun loads of single pixels, but channels that lie last load as vectors."""
    taps, positions = math.prod(weight.shape[2:]), out.size // len(weight)
    reused = taps * len(weight) // groups >= _MANY_USES and positions >= 2 * _MANY_USES
    return reused and taps > 1 and weight.shape[1] % RUN == 0


@fast_path("float16 convolution")
def _probe(device: Device) -> Array:
    x, weight = (drawn(device, n, 8, 3, 3, dtype=dtypes.float16) for n in (5, 20))
    return conv2d(x, weight, padding=1)


def _batched(
    name: str,
    axes: int,
    x: Array,
    weight: Array,
    bias: Array | None,
    groups: int,
    transposed: bool = False,
) -> Array:
    """Checks the arrays against one another, and gives `x` with a batch axis."""
    check_floats(name, x=x, weight=weight, bias=bias)
    device_of(name, [array._storage for array in (x, weight, bias) if array is not None])
    if weight.ndim != axes + 2 or x.ndim not in (axes + 1, axes + 2) or not weight.size:
        raise ValueError(
            f"{name}: x of shape {x.shape} and weight of shape {weight.shape} must both have "
            f"{axes + 2} axes (x may lack the batch), and the weight must not be empty"
        )
    if operator.index(groups) < 1 or len(weight) % groups:
        raise ValueError(f"{name}: weight of shape {weight.shape} is not {groups} equal groups")
    sides = (weight.shape[0], weight.shape[1] * groups)
    inputs, outputs = sides if transposed else sides[::-1]
    if x.shape[-axes - 1] != inputs:
        raise ValueError(
            f"{name}: weight of shape {weight.shape} in {groups} groups takes {inputs} channels, "
            f"but x has shape {x.shape}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"{name}: bias has shape {bias.shape}, not ({outputs},)")
    return x if x.ndim == axes + 2 else x[None]


def _of_filters(images: Array, results: Array, window: Window, groups: int) -> Array:
    """The gradient of the filters that took these images to results with this gradient."""
    depth = images.shape[1] // groups * window.taps
    columns = plain.windows(images, window, results.shape[2:]).astype(images.dtype, copy=False)
    seeds, columns = (
        moveaxis(x, 0, 1).reshape(groups, rows, -1)
        for x, rows in (
            (results, results.shape[1] // groups),
            (columns.reshape(len(images), groups * depth, -1), depth),
        )
    )
    return (seeds @ columns.mT).reshape(results.shape[1], -1, *window.kernel)


def _of_bias(gradient: Array) -> Array:
    return gradient.sum((0, *range(2, gradient.ndim)))


def _convolution_gradients(
    gradient: Array, _: Array, x: Array, weight: Array, bias: Any, window: Window, *rest: Any
) -> tuple[Any, ...]:
    groups = x.shape[1] // weight.shape[1]
    return (
        lambda: _transposed(gradient, weight, None, window, groups, x.shape[2:], False),
        lambda: _of_filters(x, gradient, window, groups),
        lambda: _of_bias(gradient),
    )


@primitive(_convolution_gradients)
def _convolved(
    x: Array, weight: Array, bias: Array | None, window: Window, extents: Shape, fast: bool
) -> Array:
    if has_float64(x, weight, bias):
        return plain.convolve(x, weight, bias, window, extents)
    filters = len(weight) * weight.shape[1] // x.shape[1]
    slides = weight.shape[1] == 1 and filters < _FEWEST_TILED and window.taps <= MOST_TAPS
    last = is_channels_last(x) and not (slides and filters > 1)
    out = new_image((len(x), len(weight), *extents), x.dtype, x.device, last)
    if out.size and slides:
        _slide(out, x, weight, bias, window, last)
    elif out.size:
        _multiply(out, x, weight, bias, window, last, fast)
    return out


def _transposed_gradients(
    gradient: Array,
    _: Array,
    x: Array,
    weight: Array,
    bias: Any,
    window: Window,
    groups: int,
    *rest: Any,
) -> tuple[Any, ...]:
    return (
        lambda: _convolved(gradient, weight, None, window, x.shape[2:], False),
        lambda: _of_filters(gradient, x, window, groups),
        lambda: _of_bias(gradient),
    )


@primitive(_transposed_gradients)
def _transposed(
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    extents: Shape,
    fast: bool,
) -> Array:
    if has_float64(x, weight, bias):
        return plain.convolve_transposed(x, weight, bias, window, groups, extents)
    axes, channels = x.ndim - 2, weight.shape[1] * groups
    out, ones = allocate((len(x), channels, *extents), x.dtype, x.device), (1,) * axes
    if out.size:
        # Each input position makes a column of taps, so no product is spent on zeros.
        depth = channels * window.taps
        columns = allocate((len(x), depth, *x.shape[2:]), dtypes.float32, x.device)
        by_group = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
        filters = _dense(moveaxis(by_group, 1, -1), depth).reshape(depth, -1, *ones)
        pointwise = Window(ones, ones, (0,) * axes, ones)
        _multiply(columns, x, filters, None, pointwise, False, fast)
        fold_into(f"conv_transpose{axes}d", out, columns, window, bias)
    return out


class _Convolve(Protocol):
    def __call__(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        precision: Precision = "exact",
    ) -> Array: ...


class _ConvolveTransposed(Protocol):
    def __call__(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        precision: Precision = "exact",
    ) -> Array: ...


def _convolution(axes: int, space: str) -> _Convolve:
    name = f"conv{axes}d"

    def convolve(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        precision: Precision = "exact",
    ) -> Array:
        fast, images = is_fast(name, precision), _batched(name, axes, x, weight, bias, groups)
        sizes = 0 if isinstance(padding, str) else padding
        window = window_of(name, axes, weight.shape[2:], stride, sizes, dilation)
        if isinstance(padding, str):
            check_choice(name, "padding", padding, ("valid", "same"))
        if padding == "same":
            if set(window.stride) != {1}:
                raise ValueError(f'{name}: padding="same" needs a stride of 1, not {stride}')
            if 0 in x.shape[-axes:]:
                raise ValueError(f"{name}: x of shape {x.shape} has an empty spatial axis")
            window = window._replace(padding=tuple((n - 1) // 2 for n in window.spans))
        extents = x.shape[-axes:] if padding == "same" else window.positions(name, x.shape[-axes:])
        out = _convolved(images, weight, bias, window, extents, fast)
        return out if images is x else out[0]

    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = f"""Slides filters over `x` of shape ([batch,] channels, {space}).

    As in PyTorch, `weight` is (filters, channels / groups, *kernel) and is not flipped, and
    `padding` is zeros: a size, "valid" or "same". The result has the dtype of `x`, and keeps its
    channels last in memory if `x` does. Sums are float32. Float16 uses a device's matrix units,
    and `precision="fast"` lets other dtypes be rounded to float16 for them.
    """
    return launch_cached(convolve)


def _transposed_convolution(axes: int, space: str) -> _ConvolveTransposed:
    name = f"conv_transpose{axes}d"

    def convolve(
        x: Array,
        weight: Array,
        bias: Array | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        precision: Precision = "exact",
    ) -> Array:
        fast, images = is_fast(name, precision), _batched(name, axes, x, weight, bias, groups, True)
        window = window_of(name, axes, weight.shape[2:], stride, padding, dilation)
        extra = per_axis(name, "output_padding", output_padding, axes, 0)
        if any(
            e >= max(s, d) for e, s, d in zip(extra, window.stride, window.dilation, strict=True)
        ):
            raise ValueError(f"{name}: output_padding {extra} must be below stride or dilation")
        each = zip(x.shape[-axes:], window.stride, window.padding, window.spans, extra, strict=True)
        extents = tuple((n - 1) * s - 2 * p + span + e for n, s, p, span, e in each)
        if min(extents + x.shape[-axes:]) < 1:
            raise ValueError(f"{name}: x of shape {x.shape} would give extents {extents}")
        out = _transposed(images, weight, bias, window, groups, extents, fast)
        return out if images is x else out[0]

    convolve.__name__ = convolve.__qualname__ = name
    convolve.__doc__ = f"""The transpose of `conv{axes}d`, for `x` of ([batch,] channels, {space}).

    As in PyTorch, `weight` is (channels, filters / groups, *kernel), `padding` trims both ends of
    the result, and `output_padding` lengthens its far end. `precision` is as for `conv{axes}d`.
    """
    return launch_cached(convolve)


conv1d = _convolution(1, "length")
conv2d = _convolution(2, "height, width")
conv3d = _convolution(3, "depth, height, width")
conv_transpose1d = _transposed_convolution(1, "length")
conv_transpose2d = _transposed_convolution(2, "height, width")
