"""Norms. Their statistics, which only a backward pass needs, follow the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import anygpu as ag
from anygpu import nn
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu.torch._aten.memory_order import cast
from anygpu.torch._aten.table import maps
from anygpu.torch._aten.windows import Sizes


def _over_last(
    norm: Callable[..., Array], x: Array, shape: Sizes, learned: Sequence[Array | None], eps: float
) -> Array:
    rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    return norm(rows, *(a if a is None else a.reshape(-1) for a in learned), eps).reshape(x.shape)


def _statistics(x: Array, axes: tuple[int, ...], eps: float, keepdims: bool) -> Iterator[Array]:
    """The mean, and the inverse of the deviation."""
    x = cast(x, dtypes.widened(x.dtype))
    mean = ag.mean(x, axis=axes, keepdims=keepdims)
    yield mean if x.size else ag.zeros_like(mean)
    yield 1 / ag.sqrt(ag.var(x, axis=axes, keepdims=keepdims) + eps)


def _suits_kernel(x: Array, eps: float) -> bool:
    """`nn` refuses a negative `eps`, which PyTorch takes."""
    return x.size > 0 and eps >= 0


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    mean, factor = _statistics(x, axes, eps, keepdims=True)
    return (x - mean) * factor


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@maps("native_layer_norm")
def layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> Iterator[Array]:
    axes = tuple(range(-len(shape), 0))
    if _suits_kernel(x, eps):
        yield _over_last(nn.layer_norm, x, shape, [weight, bias], eps)
    else:
        yield _affine(_standardized(x, axes, eps), weight, bias)
    yield from _statistics(x, axes, eps, keepdims=True)


@maps("rms_norm")
def rms_norm(
    x: Array, shape: Sizes, weight: Array | None = None, eps: float | None = None
) -> Array:
    eps = float(np.finfo(dtypes.widened(x.dtype)).eps) if eps is None else eps
    if _suits_kernel(x, eps):
        return _over_last(nn.rms_norm, x, shape, [weight], eps)
    x = cast(x, dtypes.widened(x.dtype))
    squares = ag.mean(x * x, axis=tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(x / ag.sqrt(squares + eps), weight, None)


@maps("native_group_norm", keeps_float16=True)
def group_norm(
    x: Array, weight: Array | None, bias: Array | None, *sizes_and_eps: Any
) -> Iterator[Array]:
    batch, channels, places, groups, eps = sizes_and_eps
    grouped = batch, groups, channels // groups * places
    if _suits_kernel(x, eps):
        yield nn.group_norm(x, groups, weight, bias, eps)
    else:
        plain = _standardized(x.reshape(grouped), (2,), eps).reshape(batch, channels, places)
        learned = (a if a is None else a[:, None] for a in (weight, bias))
        yield _affine(plain, *learned).reshape(x.shape)
    yield from _statistics(x.reshape(grouped), (2,), eps, keepdims=False)
