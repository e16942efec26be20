"""Which inputs each resampled element takes, and their weights. Made on the host in float64."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Filter(NamedTuple):
    """Both have the shape (taps, outputs). A filter without weights copies one input."""

    indices: NDArray[Any]
    weights: NDArray[Any] | None = None


def nearest(inputs: int, outputs: int, step: float, centred: bool) -> Filter:
    """In float32, so that a place on a boundary falls to the same side as in PyTorch."""
    places = (np.arange(outputs) + 0.5 * centred).astype(np.float32) * np.float32(step)
    exact = inputs > 1 << 24 or outputs > 1 << 23  # where float32 would skip elements
    places = (np.arange(outputs) + 0.5 * centred) * step if exact else places
    return Filter(np.minimum(places.astype(np.int64), inputs - 1)[None])


def _bump(distance: NDArray[Any], sharpness: float | None) -> Any:
    """A triangle, or Keys's cubic with this slope at distance 1."""
    e = np.abs(distance)
    if sharpness is None:
        return np.maximum(1 - e, 0)
    near = ((sharpness + 2) * e - sharpness - 3) * e * e + 1
    far = sharpness * (((e - 5) * e + 8) * e - 4)
    return np.where(e <= 1, near, np.where(e < 2, far, 0))


def interpolating(inputs: int, outputs: int, step: float, cubic: bool, corners: bool) -> Filter:
    places = np.arange(outputs) * step if corners else (np.arange(outputs) + 0.5) * step - 0.5
    places = places if cubic else np.maximum(places, 0)
    taps = np.floor(places) + np.array([-1, 0, 1, 2] if cubic else [0, 1])[:, None]
    return Filter(taps.clip(0, inputs - 1), _bump(taps - places, -0.75 if cubic else None))


def smoothing(inputs: int, outputs: int, step: float, cubic: bool) -> Filter:
    """Widens with the step, as Pillow's filters do, and leaves out what lies beyond the edge."""
    width = max(step, 1.0)
    reach, centres = width * (2 if cubic else 1), (np.arange(outputs) + 0.5) * step
    first = np.maximum(np.floor(centres - reach + 0.5), 0)
    taps = first + np.arange(min(math.ceil(2 * reach), inputs))[:, None]
    weights = _bump((taps + 0.5 - centres) / width, -0.5 if cubic else None) * (taps < inputs)
    return Filter(taps.clip(0, inputs - 1), weights / weights.sum(0))


def averaging(inputs: int, outputs: int) -> Filter:
    """The plain mean of the inputs that an output overlaps."""
    edges = np.arange(outputs + 1) * inputs
    first, end = edges[:-1] // outputs, (edges[1:] + outputs - 1) // outputs
    taps = first + np.arange((end - first).max())[:, None]
    return Filter(np.minimum(taps, end - 1), (taps < end) / (end - first))
