"""From bits to the numbers that all distributions are made of, in f32 or f64 by the unit's size."""

from __future__ import annotations

import math
from typing import Any

from anygpu.lang import cos, f32, f64, log, polynomial, select, sin, sqrt
from anygpu.lang._angles import sin_cos_of_phase
from anygpu.random._philox import Unit

# Rejection loops stop here. None fails half of its attempts, so the chance of that is below 2^-64.
ATTEMPTS = 64


def unit_interval(unit: Unit) -> Any:
    """Uniform in [0, 1), and exact."""
    if len(unit) == 1:
        return f32(unit[0] >> 8) * 2.0**-24
    return f64(unit[0]) * 2.0**-32 + f64(unit[1] >> 11) * 2.0**-53


def standard_exponential(unit: Unit) -> Any:
    """Never zero, and accurate near it, where drivers bound only the absolute error of `log`."""
    if len(unit) == 2:
        return -log(f64(unit[0]) * 2.0**-32 + f64(unit[1] >> 11 | 1) * 2.0**-53)
    rest = f32(~unit[0]) * 2.0**-32 + 2.0**-33
    series = rest * polynomial(rest, [1 / n for n in range(1, 7)])
    return select(rest < 1 / 16, series, -log(f32(unit[0]) * 2.0**-32 + 2.0**-33))


def standard_normals(first: Unit, second: Unit) -> tuple[Any, Any]:
    """Two independent ones, by Box and Muller's transform."""
    radius = sqrt(2.0 * standard_exponential(first))
    if len(second) == 1:
        sine, cosine = sin_cos_of_phase(second[0])
    else:
        angle = unit_interval(second) * math.tau
        sine, cosine = sin(angle), cos(angle)
    return radius * cosine, radius * sine


def log_series_from(order: int, t: Any) -> Any:
    """log(1 + t) without the terms of its series below t ** order, which would cancel."""
    length = 12 if t.type.size == 4 else 26
    coefficients = [(-1) ** (n + 1) / n for n in range(1, order + length)]
    direct = log(1.0 + t) - sum(c * t**n for n, c in enumerate(coefficients[: order - 1], 1))
    return select(abs(t) < 0.25, t**order * polynomial(t, coefficients[order - 1 :]), direct)
