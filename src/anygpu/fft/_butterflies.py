"""Short transforms in registers, and the roots of unity that join them."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import Any

from anygpu._core.complexes import Complex
from anygpu.lang import f32, i32, rint
from anygpu.lang._angles import sin_cos_in_quadrant


def times_root(z: Complex, power: int, order: int) -> Complex:
    if 4 * power % order:
        return z * cmath.exp(-2j * math.pi * power / order)
    for _ in range(4 * power // order % 4):
        z = Complex(z.imag, -z.real)
    return z


def _total(values: Sequence[Complex]) -> Complex:
    return sum(values[1:], values[0])


def _of_odd_prime(values: Sequence[Complex]) -> list[Complex]:
    """Outputs `k` and `-k` share their products."""
    size, first = len(values), values[0]
    half = range(1, size // 2 + 1)
    sums, gaps = [values[j] + values[-j] for j in half], [values[j] - values[-j] for j in half]
    results = [_total([first, *sums])] * size
    for k in half:
        angles = [math.tau * (j * k % size) / size for j in half]
        even = _total([first, *(z * math.cos(a) for z, a in zip(sums, angles, strict=True))])
        odd = _total([z * math.sin(a) for z, a in zip(gaps, angles, strict=True)])
        results[k], results[-k] = even + times_root(odd, 1, 4), even - times_root(odd, 1, 4)
    return results


def butterfly(values: Sequence[Complex]) -> list[Complex]:
    """The discrete Fourier transform of a few values."""
    size = len(values)
    if size <= 2:
        return [values[0] + values[1], values[0] - values[1]] if size == 2 else list(values)
    radix = next((r for r in (4, 2, 3) if size % r == 0 and r < size), None)
    if radix is None:
        return _of_odd_prime(values)
    span = size // radix
    columns = [butterfly(values[j::span]) for j in range(span)]
    rows = [
        butterfly([times_root(column[k], j * k, size) for j, column in enumerate(columns)])
        for k in range(radix)
    ]
    return [rows[k % radix][k // radix] for k in range(size)]


def root_of_unity(power: int, order: int, quarter: Any) -> Complex:
    """`exp(-2πi * power / order)`, where `quarter` is `π / (2 * order)` in the wanted type.

    Whole quadrants are taken off in integers, so the error does not grow with the order.
    """
    quadrant = i32(rint(f32(power) * (f32(quarter) * (8 / math.pi))))
    sine, cosine = sin_cos_in_quadrant((4 * power - quadrant * order) * quarter, quadrant)
    return Complex(cosine, -sine)


def twiddled(
    values: Sequence[Complex], first: int | None, step: int, order: int, quarter: Any
) -> list[Complex]:
    """Value `k` times the root of power `first + k * step`: a product of few computed roots."""
    roots: list[Any] = [None if first is None else root_of_unity(first, order, quarter)]
    while len(roots) < len(values):
        leap = root_of_unity(len(roots) * step, order, quarter)
        roots += [leap if root is None else root * leap for root in roots]
    return [z if root is None else z * root for z, root in zip(values, roots, strict=False)]


def unfolded(
    own: Sequence[Complex],
    mirrored: Sequence[Complex],
    first: int,
    step: int,
    half: int,
    quarter: Any,
) -> list[Complex]:
    """Twice the spectrum of a real signal, from that of its pairs at `k` and `-k`."""
    pairs = [(z, mirror.conjugate()) for z, mirror in zip(own, mirrored, strict=True)]
    odd = twiddled([z - mirror for z, mirror in pairs], first, step, 2 * half, quarter)
    return [z + mirror + times_root(o, 1, 4) for (z, mirror), o in zip(pairs, odd, strict=True)]
