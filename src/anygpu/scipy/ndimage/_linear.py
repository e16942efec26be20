"""Filters that are weighted sums."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import DType
from anygpu._core.layout import axis_index
from anygpu._ops.operands import beside
from anygpu._runtime.devices import Device
from anygpu.scipy.ndimage._calling import (
    axes_of,
    delivered,
    for_each,
    mirrored_origin,
    modes_of,
    offsets_of,
    output_dtype,
    working_dtype,
)
from anygpu.scipy.ndimage._stencil import correlated, table


def _dtypes_for(x: Array, weights: Any, output: Any) -> tuple[DType, DType]:
    """The result's if no output is named, and the one to work in."""
    own = dtypes.complex_of(working_dtype(x.dtype)) if weights.dtype.kind == "c" else x.dtype
    return own, working_dtype(own, output_dtype(output, own))


def _weights_of(x: Array, weights: Any) -> Any:
    return beside("a filter", x, weights) if isinstance(weights, Array) else np.asarray(weights)


def _on_device(weights: Any, dtype: DType, device: Device) -> Array:
    """Flat, and conjugated as correlation needs."""
    is_complex = weights.dtype.kind == "c"
    flat = (weights.conj() if is_complex else weights).reshape(-1)
    return flat if isinstance(flat, Array) else table(flat, dtype, device)


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The sum of the conjugated weights times the elements under them."""
    x = ag.asarray(input)
    weights, axes = _weights_of(x, weights), axes_of("correlate", x, axes)
    offsets = offsets_of("correlate", x, np.ones(weights.shape, bool), origin, axes)
    own, dtype = _dtypes_for(x, weights, output)
    if isinstance(weights, np.ndarray) and weights.any():
        weights, offsets = weights[weights != 0], offsets[weights.reshape(-1) != 0]
    modes, row = modes_of("correlate", x, mode, axes), _on_device(weights, dtype, x.device)
    skips_zeros = isinstance(weights, Array)
    return delivered(correlated(x, row, offsets, modes, cval, dtype, 0, skips_zeros), output, own)


def _turned(name: str, x: Array, weights: Any, origin: Any) -> tuple[Any, list[int]]:
    weights = _weights_of(x, weights)
    turned = weights[(slice(None, None, -1),) * weights.ndim]
    return turned.conj() if turned.dtype.kind == "c" else turned, mirrored_origin(
        name, origin, weights.shape
    )


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The convolution with the weights."""
    weights, origin = _turned("convolve", x := ag.asarray(input), weights, origin)
    return correlate(x, weights, output, mode, cval, origin, axes=axes)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
) -> Array:
    """As `correlate`, along one axis."""
    x = ag.asarray(input)
    weights, axes = _weights_of(x, weights), axes_of("correlate1d", x, axis)
    offsets = offsets_of("correlate1d", x, np.ones(weights.shape, bool), origin, axes)
    own, dtype = _dtypes_for(x, weights, output)
    parity, half = 0, len(weights) // 2
    if isinstance(weights, np.ndarray) and len(weights) % 2:
        parity = next(
            (p for p in (1, -1) if (weights[:half] == p * 1.0 * weights[:half:-1]).all()), 0
        )
    if parity:  # halves the multiplications, and rounds as SciPy does
        order = [half, *(tap for first in range(half) for tap in (first, -1 - first))]
        weights, offsets = weights[order], offsets[order]
    modes, row = modes_of("correlate1d", x, mode, axes), _on_device(weights, dtype, x.device)
    return delivered(correlated(x, row, offsets, modes, cval, dtype, parity), output, own)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """As `convolve`, along one axis."""
    weights, origins = _turned("convolve1d", x := ag.asarray(input), weights, origin)
    return correlate1d(x, weights, axis, output, mode, cval, origins)


def separably(
    name: str, x: Array, axes: Any, output: Any, along: Callable[..., Array | None], **options: Any
) -> Array:
    """`along` filters one axis, or gives None. Each step is rounded to the output's dtype."""
    axes, result = axes_of(name, x, axes), x
    each = {option: for_each(name, option, value, len(axes)) for option, value in options.items()}
    for number, axis in enumerate(axes):
        own = {option: values[number] for option, values in each.items()}
        step = along(result, axis=axis, output=output_dtype(output, x.dtype), **own)
        result = result if step is None else step
    return delivered(x.copy() if result is x else result, output, x.dtype)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """A Gaussian, or its derivative of some order, along one axis."""
    sigma = float(sigma)
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if not (sigma > 0 and order >= 0 and isinstance(radius, int | np.integer) and radius >= 0):
        raise ValueError(f"no Gaussian has sigma {sigma}, order {order} and radius {radius}")
    places = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / (sigma * sigma) * places**2)
    hermite = np.polynomial.hermite_e.hermeval(places / sigma, [0] * order + [1]) / sigma**order
    return correlate1d(input, bell / bell.sum() * hermite, axis, output, mode, cval)


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """A Gaussian, or its derivatives, along each axis."""

    def along(x: Array, sigma: float, **options: Any) -> Array | None:
        return (
            gaussian_filter1d(x, sigma, cval=cval, truncate=truncate, **options)
            if sigma > 1e-15
            else None
        )

    return separably(
        "gaussian_filter",
        ag.asarray(input),
        axes,
        output,
        along,
        sigma=sigma,
        order=order,
        mode=mode,
        radius=radius,
    )


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """The mean of `size` neighbours along one axis."""
    x = ag.asarray(input)
    dtype = working_dtype(x.dtype, output_dtype(output, x.dtype))
    return delivered(
        correlate1d(x, np.ones(size), axis, dtype, mode, cval, origin) / size, output, x.dtype
    )


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The mean of a box of neighbours."""

    def along(x: Array, size: int, **options: Any) -> Array | None:
        return uniform_filter1d(x, int(size), cval=cval, **options) if size > 1 else None

    return separably(
        "uniform_filter",
        ag.asarray(input),
        axes,
        output,
        along,
        size=size,
        mode=mode,
        origin=origin,
    )


def _edges(
    name: str, smoothing: list[int], input: Any, axis: int, output: Any, mode: Any, cval: float
) -> Array:
    x = ag.asarray(input)
    axis, modes = axis_index(name, axis, x.ndim), modes_of(name, x, mode, range(x.ndim))
    result = correlate1d(x, [-1, 0, 1], axis, output_dtype(output, x.dtype), modes[axis], cval)
    for other in (each for each in range(x.ndim) if each != axis):
        result = correlate1d(result, smoothing, other, None, modes[other], cval)
    return delivered(result, output, x.dtype)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0
) -> Array:
    """Sobel's derivative along an axis."""
    return _edges("sobel", [1, 2, 1], input, axis, output, mode, cval)


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0
) -> Array:
    """Prewitt's derivative along an axis."""
    return _edges("prewitt", [1, 1, 1], input, axis, output, mode, cval)


def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *, axes: Any = None
) -> Array:
    """The sum of the second differences along each axis."""
    x = ag.asarray(input)
    axes, dtype = axes_of("laplace", x, axes), output_dtype(output, x.dtype)
    modes = modes_of("laplace", x, mode, axes)
    terms = [correlate1d(x, [1, -2, 1], axis, dtype, modes[axis], cval) for axis in axes]
    return delivered(functools.reduce(ag.add, terms or [x.copy()]), output, x.dtype)


def _derivatives(
    name: str,
    x: Array,
    sigma: Any,
    order: int,
    output: Any,
    mode: Any,
    cval: float,
    axes: Any,
    options: dict[str, Any],
) -> list[Array]:
    axes, dtype = axes_of(name, x, axes), output_dtype(output, x.dtype)
    modes = modes_of(name, x, mode, axes)
    return [
        gaussian_filter(
            x,
            sigma,
            [order * (a == axis) for a in axes],
            dtype,
            modes[axis],
            cval,
            axes=axes,
            **options,
        )
        for axis in axes
    ]


def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """The Laplacian of the image smoothed by a Gaussian."""
    x = ag.asarray(input)
    terms = _derivatives("gaussian_laplace", x, sigma, 2, output, mode, cval, axes, kwargs)
    return delivered(functools.reduce(ag.add, terms or [x.copy()]), output, x.dtype)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """The length of the gradient of the image smoothed by a Gaussian."""
    x = ag.asarray(input)
    terms = _derivatives(
        "gaussian_gradient_magnitude", x, sigma, 1, output, mode, cval, axes, kwargs
    )
    length = ag.sqrt(functools.reduce(ag.add, [t * t for t in terms])) if terms else x.copy()
    return delivered(length, output, x.dtype)
