"""NumPy references of the operators on images, under the names and options of `anygpu.nn`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np


def _taps(kernel: Any, counts: Any, stride: Any, dilation: Any) -> Iterator[tuple[Any, Any]]:
    """Each tap, and the index of what it meets in a padded image."""
    strides, dilations = (np.broadcast_to(value, len(kernel)) for value in (stride, dilation))
    for tap in np.ndindex(*kernel):
        axes = zip(tap, counts, strides, dilations, strict=True)
        yield (..., *tap), (..., *(slice(j * d, j * d + (n - 1) * s + 1, s) for j, n, s, d in axes))


def _padded(x: Any, before: Any, after: Any, fill: float = 0.0) -> Any:
    widths = [(0, 0)] * (x.ndim - len(before)) + list(zip(before, after, strict=True))
    return np.pad(x, widths, constant_values=fill)


def _trimmed(x: Any, padding: Any) -> Any:
    return x[(..., *map(slice, padding, x.shape[2:] - padding))]


def _counts(extents: Any, kernel: Any, stride: Any, dilation: Any) -> Any:
    return (np.array(extents) - (np.array(kernel) - 1) * dilation - 1) // stride + 1


def _windows(x: Any, kernel: Any, counts: Any, stride: Any, dilation: Any) -> Any:
    """With the taps along a new first axis."""
    return np.stack([x[met] for _, met in _taps(kernel, counts, stride, dilation)])


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if x.ndim < weight.ndim:
        return conv(x[None], weight, bias, stride, padding, dilation, groups)[0]
    kernel = weight.shape[2:]
    both = (np.array(kernel) - 1) * dilation if padding == "same" else np.multiply(padding, 2)
    both = np.broadcast_to(both, len(kernel))
    x = _padded(x, both // 2, both - both // 2)
    counts, total = _counts(x.shape[2:], kernel, stride, dilation), 0.0
    for tap, met in _taps(kernel, counts, stride, dilation):
        filters = weight[tap].reshape(groups, -1, weight.shape[1])
        values = x[met].reshape(len(x), groups, weight.shape[1], math.prod(counts))
        total += filters * values if weight.shape[1] == 1 else filters @ values
    return _biased(np.reshape(total, (len(x), len(weight), *counts)), bias)


def _biased(x: Any, bias: Any) -> Any:
    return x if bias is None else x + bias.reshape(-1, *[1] * (x.ndim - 2))


def unfold(x: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    padding = np.broadcast_to(padding, len(kernel_size))
    x = _padded(x, padding, padding)
    counts = _counts(x.shape[2:], kernel_size, stride, dilation)
    windows = np.moveaxis(_windows(x, kernel_size, counts, stride, dilation), 0, 2)
    return windows.reshape(len(x), -1, math.prod(counts))


def fold(
    x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    padding = np.broadcast_to(padding, len(kernel_size))
    extents = output_size + 2 * padding
    counts = _counts(extents, kernel_size, stride, dilation)
    columns = x.reshape(len(x), -1, math.prod(kernel_size), *counts)
    total = np.zeros((*columns.shape[:2], *extents))
    for index, (_, met) in enumerate(_taps(kernel_size, counts, stride, dilation)):
        total[met] += columns[:, :, index]
    return _trimmed(total, padding)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    kernel, counts = weight.shape[2:], x.shape[2:]
    extents = (np.array(counts) - 1) * stride + (np.array(kernel) - 1) * dilation + 1
    extents, padding = extents + output_padding, np.broadcast_to(padding, len(kernel))
    total = np.zeros((len(x), weight.shape[1] * groups, *extents))
    for tap, met in _taps(kernel, counts, stride, dilation):
        filters = weight[tap].reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
        values = x.reshape(len(x), groups, -1, math.prod(counts))
        total[met] += (filters @ values).reshape(len(x), -1, *counts)
    return _biased(_trimmed(total, padding), bias)


def _pooled(
    x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, *fills: float
) -> Any:
    """The windows, with one fill for the padding and another for what overhangs it."""
    stride = np.broadcast_to(kernel if stride is None else stride, len(kernel))
    extents, padding = np.array(x.shape[-len(kernel) :]), np.broadcast_to(padding, len(kernel))
    counts = _counts(extents + 2 * padding + (stride - 1) * ceil_mode, kernel, stride, dilation)
    counts -= ceil_mode & ((counts - 1) * stride >= extents + padding)
    x = _padded(_padded(x, padding, padding, fills[0]), 0 * stride, stride, fills[1])
    return _windows(x, kernel, counts, stride, dilation)


def max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    lowest = float(np.finfo(np.float32).min)
    return _pooled(x, kernel_size, stride, padding, dilation, ceil_mode, lowest, lowest).max(0)


def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    window = (kernel_size, stride, padding, 1, ceil_mode)
    counted = _pooled(np.ones(x.shape[-len(kernel_size) :]), *window, count_include_pad, 0).sum(0)
    return _pooled(x, *window, 0, 0).sum(0) / np.maximum(counted, 1)


def _kernel(distance: Any, cubic: bool, slope: float) -> Any:
    e = np.abs(distance)
    if not cubic:
        return np.maximum(1 - e, 0)
    pieces = [(slope + 2) * e**3 - (slope + 3) * e**2 + 1, slope * (e**3 - 5 * e**2 + 8 * e - 4)]
    return np.select([e <= 1, e <= 2], pieces)


def _resizing(
    inputs: int, outputs: int, step: float, mode: str, corners: bool, antialias: bool
) -> Any:
    """The matrix that resizes one axis."""
    o, j, cubic = np.arange(outputs)[:, None], np.arange(inputs), mode == "bicubic"
    if mode == "area":
        matrix = ((j + 1) * outputs > o * inputs) & (j * outputs < (o + 1) * inputs)
    elif antialias:
        matrix = _kernel((j + 0.5 - (o + 0.5) * step) / max(step, 1), cubic, -0.5)
    else:
        beyond = np.arange(-3, inputs + 3)
        weights = _kernel(beyond - (o * step if corners else (o + 0.5) * step - 0.5), cubic, -0.75)
        matrix = weights @ (beyond.clip(0, inputs - 1)[:, None] == j)
    return matrix / matrix.sum(1, keepdims=True)


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Any:
    sizes = size or [int(n * scale_factor) for n in x.shape[2:]]
    for axis, outputs in enumerate(sizes, x.ndim - len(sizes)):
        inputs = x.shape[axis]
        step = inputs / outputs if size else 1 / scale_factor
        step = (inputs - 1) / max(outputs - 1, 1) if align_corners else step
        if mode.startswith("nearest"):
            x = x.take(((np.arange(outputs) + 0.5 * (mode != "nearest")) * step).astype(int), axis)
        else:
            matrix = _resizing(inputs, outputs, step, mode, align_corners, antialias)
            x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def adaptive_avg_pool(x: Any, output_size: Any) -> Any:
    return interpolate(x, output_size, mode="area")


def timestep_embedding(timesteps: Any, dim: int, max_period: float = 10000.0) -> Any:
    angles = timesteps[:, None] * max_period ** (-np.arange(dim // 2) / (dim // 2))
    return np.hstack([np.cos(angles), np.sin(angles), np.zeros((len(timesteps), dim % 2))])
