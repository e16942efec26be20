"""How a length is cut into passes, and a pass into stages."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from anygpu._integers import ceil_div
from anygpu._ops.sizing import full_workgroup, power_of_two, simd_lanes
from anygpu._runtime.devices import Device

_PRIMES = (13, 11, 7, 5, 3, 2)  # that butterflies exist for
_RADIX = 16
_RADIX_IN_LANES = 8  # a CPU has fewer registers
_EMULATED_RADIX = 4  # each operation is then over a hundred instructions
_TILE_BYTES = 49152
_LANE_BYTES = 8192  # of one transform on a CPU, so that a tile stays in the second cache
_TILE_ELEMENTS = 1024  # that a workgroup takes at least, of short transforms
_NEIGHBOURS = 4  # transforms side by side that make strided access worth its bytes
_BEST_NEIGHBOURS = 8
_WORKGROUP = 512
_LITTLE_WORK = 1 << 14  # elements


class Tile(NamedTuple):
    """What one workgroup does. It is compiled in."""

    radices: tuple[int, ...]
    pitches: tuple[int, ...]  # between neighbours of a butterfly, in each stage
    pitch: int  # between transforms
    transforms: int
    workgroup: int
    loads_across: bool
    stores_across: bool
    in_lanes: bool  # each transform has one SIMD lane to itself
    unfolds: bool = False  # the inputs are pairs of reals, whose own spectrum is wanted

    @property
    def size(self) -> int:
        return math.prod(self.radices)


@functools.lru_cache(1024)
def small_factors(length: int) -> tuple[int, ...] | None:
    """Its prime factors, largest first, if there is a butterfly for each."""
    found = []
    for prime in _PRIMES:
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return tuple(found) if length == 1 else None


def convolution_length(least: int) -> int:
    return min(odd * power_of_two(ceil_div(least, odd)) for odd in (1, 3, 5))


@functools.lru_cache(1024)
def _balanced(length: int, limit: int, fewest: int = 1) -> tuple[int, ...]:
    """A few factors of similar size, in rising order. Only a prime may pass `limit`."""
    primes = small_factors(length) or ()
    for count in itertools.count(min(fewest, len(primes)) or 1):
        factors = [1] * count
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        if all(factor <= limit or factor in _PRIMES for factor in factors):
            break
    return tuple(sorted(factors))


def _shared_elements(itemsize: int, device: Device) -> int:
    return min(_TILE_BYTES, device.target.shared_bytes) // itemsize


def _largest_radix(itemsize: int, device: Device, light: bool) -> int:
    if itemsize == 16 and not device.target.float64:
        return _EMULATED_RADIX
    return _RADIX_IN_LANES if light else _RADIX


def halves_the_work(length: int, signals: int) -> bool:
    """Whether to transform real signals as pairs, with kernels of their own."""
    worthwhile = length >= 32 and signals * length > 2 * _LITTLE_WORK
    return worthwhile and length % 2 == 0 and small_factors(length) is not None


def pass_sizes(
    length: int, outer: int, inner: int, itemsize: int, device: Device
) -> tuple[int, ...]:
    lanes = simd_lanes(device)
    if outer * length * inner <= _LITTLE_WORK and length != power_of_two(length):
        # Compiling would take far longer than the work, so use the kernels of one stage.
        return _balanced(length, _largest_radix(itemsize, device, light=lanes > 0))
    if lanes:
        idle_lanes = outer * inner < lanes // 2 and length > lanes * lanes
        return _balanced(length, _LANE_BYTES // itemsize, 2 if idle_lanes else 1)
    room = _shared_elements(itemsize, device) * 4 // 5  # the rest is for padding
    if length * min(inner, _NEIGHBOURS) <= room:
        return (length,)
    return _balanced(length, room // _NEIGHBOURS)


def _pitches(radices: tuple[int, ...], odd: bool) -> list[int]:
    """Between transforms, and then in each stage. Odd ones spread accesses over the banks."""
    pitches = [1]
    for radix in reversed(radices):
        pitches.insert(0, pitches[0] * radix | odd)
    return pitches


def tile_for(
    size: int,
    loads_across: bool,
    stores_across: bool,
    itemsize: int,
    device: Device,
    light: bool = False,
) -> Tile:
    """A `light` tile has smaller butterflies, which need fewer registers."""
    if lanes := simd_lanes(device):
        radices = _balanced(size, _RADIX_IN_LANES)
        pitch, *pitches = _pitches(radices, odd=False)
        return Tile(radices, tuple(pitches), pitch, lanes, lanes, True, True, True)
    # With one stage, neighbours would store far apart.
    radix = _largest_radix(itemsize, device, light)
    radices = _balanced(size, radix, 1 if stores_across or size < 4 else 2)
    pitch, *pitches = _pitches(radices, odd=True)
    if len(radices) == 1:
        workgroup = full_workgroup(device)
        return Tile(radices, (1,), pitch, workgroup, workgroup, True, True, False)
    wanted = max(_TILE_ELEMENTS // size, _BEST_NEIGHBOURS if loads_across or stores_across else 1)
    transforms = 1 << min(wanted, _shared_elements(itemsize, device) // pitch).bit_length() - 1
    butterflies = transforms * size // radices[-1]
    workgroup = min(_WORKGROUP, device.target.max_workgroup, ceil_div(butterflies, 32) * 32)
    return Tile(
        radices, tuple(pitches), pitch, transforms, workgroup, loads_across, stores_across, False
    )
