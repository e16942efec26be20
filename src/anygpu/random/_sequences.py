"""Low-discrepancy sequences."""

from __future__ import annotations

import functools
import math
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu._compiler.fused_io import Reader
from anygpu._compiler.terms import Output
from anygpu._core.array import Array, allocate, upload
from anygpu._core.dtypes import ELEMENT
from anygpu._core.operator import apply
from anygpu._ops.index.producing import Operand, Produced, Run, Source
from anygpu._ops.map.creation import DeviceLike
from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device
from anygpu._runtime.launcher import binding_limit
from anygpu.lang import Const, Vector, helper, i32, leading_zeros, select, struct, u32
from anygpu.random._parameters import float_dtype, shape_of, whole_number

_BITS = 32
_SOBOL_DIMENSIONS = 4096
_HALTON_DIMENSIONS = 100_000


@functools.lru_cache(maxsize=4)
def _directions(dimensions: int) -> NDArray[np.uint32]:
    """For each bit of a point's number, the word that it flips in each dimension."""
    with (resources.files(__package__) / "sobol.npz").open("rb") as file, np.load(file) as data:
        polynomials = data["polynomials"][:dimensions].astype(np.int64)
        initial = data["initial"][:, :dimensions]
    degrees, columns = np.frexp(polynomials)[1] - 1, np.arange(dimensions)
    odd = np.zeros((_BITS, dimensions), np.int64)
    odd[: len(initial)] = initial
    for bit in range(_BITS):
        value = odd[bit - degrees, columns]
        for back in range(1, min(bit, len(initial)) + 1):
            tapped = (back <= degrees) & polynomials >> np.maximum(degrees - back, 0)
            value ^= tapped * odd[bit - back] << back
        odd[bit] = np.where(degrees == 0, 1, np.where(bit < degrees, odd[bit], value))
    return (odd << np.arange(_BITS)[::-1, None]).astype(np.uint32)


def _primes(count: int) -> NDArray[np.uint32]:
    limit = 16 + int(2 * count * math.log(count + 1))
    prime = np.arange(limit) > 1
    for factor in range(2, math.isqrt(limit) + 1):
        prime[factor * factor :: factor] = False
    return np.flatnonzero(prime)[None, :count].astype(np.uint32)


@struct
class _Points(Source):
    element: Const[Any]
    first: u32
    table: Reader

    def coordinates(self, number: int, run: Run) -> list[Any]:
        raise NotImplementedError

    def block(self, row: int, run: Run) -> list[Vector[Any]]:
        below_one = 1 - 2.0 ** (-24 if self.element.stored.size == 4 else -53)
        values = self.coordinates(self.first + u32(row), run)
        return [Vector(select(x < 1.0, x, below_one) for x in values)]


@struct
class _Sobol(_Points):
    @helper
    def coordinates(self, number: int, run: Run) -> list[Any]:
        gray, words = number ^ number >> 1, Vector([u32(0)] * run.width)
        while gray != 0:
            bit = 31 - leading_zeros(gray)
            words ^= self.table.load(i32(bit), run.column, run.width)
            gray ^= u32(1) << bit
        return [self.element(word) * 2.0**-_BITS for word in words]


@struct
class _Halton(_Points):
    def coordinates(self, number: int, run: Run) -> list[Any]:
        return [self.mirrored(number, base) for base in self.table.load(0, run.column, run.width)]

    @helper
    def mirrored(self, number: int, base: int) -> Any:
        """The digits of `number`, reflected in the point. Smallest first, for accuracy."""
        power, total = u32(1), self.element(0)
        while number // power >= base:
            power *= base
        while power != 0:
            total = (total + self.element(number // power)) / self.element(base)
            number, power = number % power, power // base
        return total


def _points(
    name: str,
    kind: type[_Points],
    table: NDArray[Any],
    n: int,
    skip: int,
    dtype: Any,
    device: Device,
) -> Array:
    n, d = whole_number(name, "n", n), table.shape[1]
    skip = whole_number(name, f"skip, with n = {n},", skip, 2**_BITS - n)
    result = allocate(shape_of(name, (n, d)), float_dtype(name, dtype), device)
    if result.size:
        operand = Operand.of(upload(table, device))
        step = binding_limit(device) // (d * result.dtype.itemsize)
        for start in range(0, n, step):
            make = functools.partial(kind, ELEMENT[result.dtype], skip + start)
            apply(Produced(Output.plain(result[start : start + step]), make, (operand,), d))
    return result


def sobol(n: int, d: int, *, skip: int = 0, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`n` points of the unscrambled Sobol sequence in `d` dimensions, after the first `skip`."""
    table = _directions(whole_number("sobol", "d", d, _SOBOL_DIMENSIONS))
    return _points("sobol", _Sobol, table, n, skip, dtype, get_device(device))


def halton(n: int, d: int, *, skip: int = 0, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`n` points of the unscrambled Halton sequence in `d` dimensions, after the first `skip`."""
    table = _primes(whole_number("halton", "d", d, _HALTON_DIMENSIONS))
    return _points("halton", _Halton, table, n, skip, dtype, get_device(device))
