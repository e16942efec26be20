"""The sinusoidal embedding of a diffusion model's time."""

from __future__ import annotations

import operator

import numpy as np

from anygpu._compiler.terms import Call
from anygpu._core import dtypes
from anygpu._core.array import Array, upload
from anygpu._ops.map import elementwise
from anygpu._ops.map.creation import as_term
from anygpu.lang import cos, select, sin


def _wave(time: float, frequency: float) -> float:
    """A negative frequency asks for the cosine."""
    angle = time * abs(frequency)
    return select(frequency < 0.0, cos(angle), sin(angle))


def timestep_embedding(timesteps: Array, dim: int, max_period: float = 10000.0) -> Array:
    """For each timestep `dim` values: cosines, then sines, then 0 if `dim` is odd.

    With `half = dim // 2`, the frequencies are `max_period ** (-j / half)` for `j` below `half`.
    The result is float32, unless the timesteps are float64.
    """
    name = "timestep_embedding"
    if not isinstance(timesteps, Array):
        raise TypeError(f"{name} takes an anygpu array, not {type(timesteps).__name__}")
    if operator.index(dim) < 2 or not 1e-30 < max_period < 1e30:
        raise ValueError(
            f"{name}: dim is {dim} and max_period {max_period}; "
            "they must be at least 2, and between 1e-30 and 1e30"
        )
    half, device, shape = dim // 2, timesteps.device, (*timesteps.shape, dim)
    frequencies = float(max_period) ** (-np.arange(half) / half)
    dtype = dtypes.float64 if timesteps.dtype == dtypes.float64 else dtypes.float32
    table = np.concatenate([-frequencies, frequencies, [0.0] * (dim % 2)]).astype(dtype)
    arrays = (timesteps[..., None], upload(table, device))
    operands = tuple(as_term(array, shape, dtype, device) for array in arrays)
    return elementwise.evaluate(name, Call(_wave, operands, dtype), shape, device)
