"""Layers that act differently in training."""

from __future__ import annotations

from anygpu._autodiff.control import stop_gradient
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.map.arithmetic import where
from anygpu.nn._checking import check_floats
from anygpu.random._generator import Generator


def dropout(x: Array, generator: Generator, p: float = 0.5, training: bool = True) -> Array:
    """Zeros each value with probability `p`, and scales the others so that the mean stays."""
    check_floats("dropout", x=x)
    if not isinstance(generator, Generator):
        raise TypeError(f"dropout takes a Generator to draw from, not {type(generator).__name__}")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p is {p}, not from 0 to 1")
    if not training or p == 0:
        return x
    kept = generator.random(x.shape, dtype=dtypes.float32) >= p
    return where(kept, x / (1 - p) if p < 1 else x, 0)


def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises each channel of `x`, whose shape is (batch, channels, ...).

    In `training` it uses the batch's own statistics, and moves the running ones towards them in
    place. Otherwise it uses the running ones.
    """
    given = {
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
    }
    check_floats("batch_norm", x=x, **given)
    for role, array in given.items():
        if x.ndim < 2 or (array is not None and array.shape != x.shape[1:2]):
            raise ValueError(f"batch_norm: x of shape {x.shape} needs one {role} for each channel")
    y, spread = x.astype(dtypes.widened(x.dtype), copy=False), (..., *[None] * (x.ndim - 2))
    if training:
        axes, count = (0, *range(2, x.ndim)), x.size // max(1, x.shape[1])
        if count < 2:
            raise ValueError(f"batch_norm: x of shape {x.shape} has under 2 values in a channel")
        mean = y.mean(axes)
        variance = ((y - mean[spread]) ** 2).mean(axes)
        for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                running[...] = running * (1 - momentum) + stop_gradient(new) * momentum
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm needs running statistics unless it is training")
    else:
        mean, variance = running_mean, running_var.astype(y.dtype, copy=False)
    y = (y - mean[spread]) * ((variance + eps) ** -0.5)[spread]
    y = y if weight is None else y * weight[spread]
    return (y if bias is None else y + bias[spread]).astype(x.dtype, copy=False)
