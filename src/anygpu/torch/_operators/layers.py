"""Products, convolutions, attention, norms, pooling and resizing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import anygpu as ag
from anygpu import nn
from anygpu._core.array import Array
from anygpu._ops.sizing import simd_lanes
from anygpu._runtime.devices import Device
from anygpu.nn._attention.options import WIDEST_HEAD
from anygpu.nn._convolution.pooling import pool
from anygpu.nn._convolution.window import window_of
from anygpu.torch._memory_order import arranged
from anygpu.torch._operators.shapes import along
from anygpu.torch._operators.table import Limit, maps, neural

Sizes = Sequence[int]

product = functools.partial(maps, rounds=(0, 1), keeps_float16=True)
product("mm bmm matmul")(ag.matmul)


@product("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    result = x @ weight.T
    return result if bias is None else result + bias


@product("addmm", rounds=(1, 2))
def addmm(x: Array, mat1: Array, mat2: Array, beta: float = 1, alpha: float = 1) -> Array:
    result = mat1 @ mat2 if alpha == 1 else mat1 @ mat2 * alpha
    return result + (x if beta == 1 else x * beta) if beta else result


def wants_channels_last(device: Device) -> bool:
    """A CPU's vectors run along lines, and a GPU's along channels."""
    return not simd_lanes(device)


def _per_axis(sizes: Sizes, axes: int) -> tuple[int, ...]:
    return tuple(sizes) * (axes if len(sizes) == 1 else 1)


@product(
    "convolution",
    takes_float64=False,
    limit=Limit(
        "of integers, or transposed in 3 dimensions",
        lambda x, *rest: not x.is_floating_point() or (x.ndim == 5 and rest[5]),
    ),
)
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
    """The weights may have been padded with channels that `x` lacks."""
    axes = x.ndim - 2
    stride, padding, dilation = (_per_axis(sizes, axes) for sizes in (stride, padding, dilation))
    if transposed:
        transpose = (nn.conv_transpose1d, nn.conv_transpose2d)[axes - 1]
        extra = _per_axis(output_padding, axes)
        return transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    if missing := weight.shape[1] * groups - x.shape[1]:
        widths = [(0, 0)] * (axes + 1) + [(0, missing)]
        x = ag.moveaxis(ag.pad(ag.moveaxis(x, 1, -1), widths), -1, 1)
    order = (0, *range(2, x.ndim), 1) if wants_channels_last(x.device) else tuple(range(x.ndim))
    convolve = (nn.conv1d, nn.conv2d, nn.conv3d)[axes - 1]
    return convolve(arranged(x, order, x.dtype), weight, bias, stride, padding, dilation, groups)


def _unusual(
    q: Any, k: Any, v: Any, attn_mask: Any = None, dropout_p: Any = 0, *_: Any, **__: Any
) -> Any:
    return dropout_p or max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD


@product(
    "scaled_dot_product_attention",
    rounds=(0, 1, 2),
    takes_float64=False,
    limit=Limit(f"with dropout, or heads of over {WIDEST_HEAD} channels", _unusual),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if not enable_gqa:
        batch = ag.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
        q, k, v = (ag.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    return nn.attention(q, k, v, attn_mask, causal=is_causal, scale=scale)


def _over_last(
    norm: Callable[..., Array], x: Array, shape: Sizes, learned: Sequence[Array | None], eps: float
) -> Array:
    rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    return norm(rows, *(a if a is None else a.reshape(-1) for a in learned), eps).reshape(x.shape)


@neural("native_layer_norm", first_result_only=True)
def layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    return _over_last(nn.layer_norm, x, shape, [weight, bias], eps)


@neural("rms_norm")
def rms_norm(
    x: Array, shape: Sizes, weight: Array | None = None, eps: float | None = None
) -> Array:
    usual = torch.finfo(torch.float32).eps
    return _over_last(nn.rms_norm, x, shape, [weight], usual if eps is None else eps)


@neural("native_group_norm", first_result_only=True, keeps_float16=True)
def group_norm(x: Array, weight: Array | None, bias: Array | None, *sizes_and_eps: Any) -> Array:
    *_, groups, eps = sizes_and_eps
    return nn.group_norm(x, groups, weight, bias, eps)


def _pooled(x: Array, axes: int, kind: Any, sizes: Sequence[Sizes], ceil_mode: bool) -> Array:
    kernel, stride, padding, dilation = (_per_axis(each, axes) for each in sizes)
    window = window_of("pooling", axes, kernel, stride or kernel, padding, dilation)
    return pool("pooling", x, kind, window, ceil_mode)


def _max_pool(
    axes: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Array:
    return _pooled(x, axes, "max", (kernel_size, stride, padding, dilation), ceil_mode)


def _avg_pool(
    axes: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: None = None,
) -> Array:
    kind = "mean with padding" if count_include_pad else "mean"
    return _pooled(x, axes, kind, (kernel_size, stride, padding, (1,)), ceil_mode)


def _adaptive_avg_pool(x: Array, output_size: Sizes) -> Array:
    if not all(output_size):
        return ag.zeros((*x.shape[: -len(output_size)], *output_size), device=x.device)
    images = x if x.ndim == len(output_size) + 2 else x[None]
    result = nn.interpolate(images, tuple(output_size), mode="area")
    return result if images is x else result[0]


def _adaptive_max_pool(x: Array, output_size: Sizes) -> Array:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        length = x.shape[axis]
        if length % count:
            windows = (
                slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)
            )
            x = ag.stack([ag.max(x[along(x, axis, w)], axis=axis) for w in windows], axis=axis)
        else:
            split = *x.shape[:axis], count, length // count, *x.shape[axis + 1 :]
            x = ag.max(x.reshape(split), axis=axis + 1)
    return x


_OF_INTEGERS = Limit("of integers", lambda x, *_, **__: not x.is_floating_point())
_DIVISOR = Limit(
    "of integers, or with `divisor_override`",
    lambda x, *rest, divisor_override=None, **_: (
        not x.is_floating_point() or any(rest[5:]) or divisor_override
    ),
)
images = functools.partial(neural, keeps_float16=True, limit=_OF_INTEGERS)
for _n in (2, 3):
    images(f"max_pool{_n}d_with_indices", first_result_only=True)(functools.partial(_max_pool, _n))
    images(f"avg_pool{_n}d", limit=_DIVISOR)(functools.partial(_avg_pool, _n))
    images(f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d")(_adaptive_avg_pool)
    images(f"adaptive_max_pool{_n}d", first_result_only=True)(_adaptive_max_pool)


def _resize(
    mode: Any, antialias: bool, x: Array, size: Sizes | None, corners: bool, factors: Any
) -> Array:
    return nn.interpolate(x, size, factors, mode, corners, antialias=antialias)


def _resize_nearest(mode: Any, x: Array, size: Sizes | None, factors: Any) -> Array:
    return nn.interpolate(x, size, factors, mode)


for _n in (1, 2, 3):
    for _name, _mode in (
        ("upsample_nearest", "nearest"),
        ("_upsample_nearest_exact", "nearest-exact"),
    ):
        images(f"{_name}{_n}d.vec", limit=None)(functools.partial(_resize_nearest, _mode))
for _mode, _n in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
    images(f"upsample_{_mode}{_n}d.vec")(functools.partial(_resize, _mode, False))
    if _n == 2:
        images(f"_upsample_{_mode}2d_aa.vec")(functools.partial(_resize, _mode, True))


@neural("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Array, grid: Array, mode: int, padding_mode: int, align_corners: bool) -> Array:
    modes: Any = ("bilinear", "nearest", "bicubic")
    paddings: Any = ("zeros", "border", "reflection")
    return nn.grid_sample(x, grid, modes[mode], paddings[padding_mode], align_corners)
