"""Activation functions."""

from __future__ import annotations

from anygpu._array.arithmetic import compute
from anygpu._array.array import Array
from anygpu._array.layout import axis_index
from anygpu.lang import exp


def _sigmoid(x: float) -> float:
    return 1.0 / (1.0 + exp(-x))


def _silu(x: float) -> float:
    return x * _sigmoid(x)


def sigmoid(x: Array, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return compute("sigmoid", _sigmoid, x, takes="F")


def silu(x: Array, /) -> Array:
    """`x * sigmoid(x)`. Times a second projection, this is the SwiGLU of Llama."""
    return compute("silu", _silu, x, takes="F")


def glu(x: Array, /, axis: int = -1) -> Array:
    """The first half of `x` along an axis, times the sigmoid of the second half."""
    axis = axis_index("glu", axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"glu: axis {axis} of shape {x.shape} is odd")
    before = (slice(None),) * axis
    return x[(*before, slice(half))] * sigmoid(x[(*before, slice(half, None))])
