"""Convolutions, their transposes and their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import anygpu as ag
from anygpu import nn
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.sizing import simd_lanes
from anygpu._runtime.devices import Device
from anygpu.torch._aten.memory_order import arranged, cast
from anygpu.torch._aten.table import OF_INTEGERS, maps
from anygpu.torch._aten.windows import Sizes, Windows, per_axis

_MOST_PATCH_BYTES = 128 << 20  # the least binding size that a device may have


def wants_channels_last(device: Device) -> bool:
    """A CPU's vectors run along lines, and a GPU's along channels."""
    return not simd_lanes(device)


def _forward(x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int) -> Array:
    """The weights may have been padded with channels that `x` lacks."""
    if missing := weight.shape[1] * groups - x.shape[1]:
        widths = [(0, 0)] * (x.ndim - 1) + [(0, missing)]
        x = ag.moveaxis(ag.pad(ag.moveaxis(x, 1, -1), widths), -1, 1)
    order = (0, *range(2, x.ndim), 1) if wants_channels_last(x.device) else tuple(range(x.ndim))
    convolve = (nn.conv1d, nn.conv2d, nn.conv3d)[x.ndim - 3]
    return convolve(arranged(x, order, x.dtype), weight, bias, *windows[1:], groups)


def _transposed_extents(x: Array, windows: Windows) -> list[int]:
    axes = zip(x.shape[2:], *windows, strict=True)
    return [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in axes]


def _transposed(
    x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int, extents: Sizes
) -> Array:
    least = _transposed_extents(x, windows)
    if x.ndim < 5 and min(least) > 0:
        transpose = (nn.conv_transpose1d, nn.conv_transpose2d)[x.ndim - 3]
        extra = tuple(n - m for n, m in zip(extents, least, strict=True))
        _, stride, padding, dilation = windows
        return transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    wide, inputs = dtypes.widened(x.dtype), x.shape[1] // groups
    filters = cast(weight, wide).reshape(groups, inputs, math.prod(weight.shape[1:])).mT
    columns = filters @ cast(x, wide).reshape(len(x), groups, inputs, math.prod(x.shape[2:]))
    shape = len(x), weight.shape[1] * groups, *windows.kernel, *x.shape[2:]
    result = windows.summed(columns.reshape(shape), extents)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(extents))


@maps("convolution", rounds=(0, 1), keeps_float16=True, limit=OF_INTEGERS)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    windows = Windows.of(x.ndim - 2, weight.shape[2:], stride, padding, dilation)
    if not transposed:
        return _forward(x, weight, bias, windows, groups)
    pairs = zip(_transposed_extents(x, windows), per_axis(output_padding, x.ndim - 2), strict=True)
    return _transposed(x, weight, bias, windows, groups, [n + extra for n, extra in pairs])


def _filter_gradient(x: Array, gradient: Array, windows: Windows, groups: int) -> Array:
    """One product over all samples and positions (im2col), in parts if the patches are many."""
    axes, counts = x.ndim - 2, gradient.shape[2:]
    outputs, depth = gradient.shape[1] // groups, x.shape[1] // groups * math.prod(windows.kernel)
    step = max(1, _MOST_PATCH_BYTES // (groups * depth * math.prod(counts) * x.itemsize))
    total: Any = None
    for start in range(0, len(x), step):
        patches = ag.moveaxis(windows.view(x[start : start + step], counts), 1, 1 + axes)
        rows = ag.moveaxis(gradient[start : start + step], 1, -1).reshape(-1, groups, outputs)
        part = rows.transpose(1, 2, 0) @ patches.reshape(-1, groups, depth).transpose(1, 0, 2)
        total = part if total is None else cast(total, dtypes.float32) + part
    result: Array = total.reshape(groups * outputs, -1, *windows.kernel)
    return result


@maps("convolution_backward", limit=OF_INTEGERS)
def convolution_backward(
    gradient: Array,
    x: Array,
    weight: Array,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> Iterator[Array | None]:
    windows = Windows.of(x.ndim - 2, weight.shape[2:], stride, padding, dilation)
    empty = not x.size or not gradient.size
    if not output_mask[0] or empty:
        yield ag.zeros_like(x) if output_mask[0] else None
    elif transposed:  # output padding can make room for one more window
        yield _forward(gradient, weight, None, windows, groups)[tuple(map(slice, x.shape))]
    else:
        yield _transposed(gradient, weight, None, windows, groups, x.shape[2:])
    if not output_mask[1] or empty:
        yield ag.zeros_like(weight) if output_mask[1] else None
    else:
        images, results = (gradient, x) if transposed else (x, gradient)
        yield _filter_gradient(images, results, windows, groups)
    yield gradient.sum(axis=(0, *range(2, x.ndim))) if output_mask[2] else None
