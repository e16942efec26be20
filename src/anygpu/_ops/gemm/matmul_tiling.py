"""Chooses the tile of a dense product, and its split-K count.

The costs were measured on an H100, in nanoseconds. Only their ratios matter.
"""

from __future__ import annotations

from typing import NamedTuple

from anygpu._core import dtypes
from anygpu._core.dtypes import DType
from anygpu._integers import ceil_div
from anygpu._ops.gemm.matmul_kernels import matrix_words
from anygpu._ops.gemm.matmul_tiles import PADDING, Tile, in_software
from anygpu._ops.sizing import shared_budget
from anygpu._runtime.devices import Device
from anygpu.lang._packed import is_emulated

_DEEPEST_SPLIT = 16384  # keeps an invocation's loops within every driver's limit
_SHALLOWEST_SPLIT = 128
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
_BOOKKEEPING = 48  # registers for operands, addresses and counters
_LAUNCH = 3500.0  # that adds up the splits
_PARTIAL_SUM = 0.003  # written, and read again
_PANEL_BYTES = 512 << 10  # stays in a core's second-level cache


class Sizes(NamedTuple):
    batches: int
    m: int
    n: int
    k: int


class Offer(NamedTuple):
    tile: Tile
    workgroup: int
    # For each unit of depth: a workgroup's share of a busy compute unit, and its time alone.
    busy: float
    alone: float
    ends: float  # to start, and to store the results
    pressure: float = 0  # registers for the sums, and for the next K step


def panel(device: Device, dtype: DType, columns: int) -> Tile:
    """For a CPU: as many sums as fit in the vector registers, beside one row of the panel."""
    lanes = device.target.subgroup_size
    registers = device.capabilities.simd_registers * 4 // dtype.itemsize
    vectors = 4 if registers >= 32 and columns > 2 * lanes else 2 if registers >= 16 else 1
    rows = max(1, min(6, (registers - 1) // vectors - 1))
    return Tile(rows, vectors * lanes, _PANEL_BYTES // (vectors * lanes * dtype.itemsize))


def fewest_splits(device: Device, dtype: DType, depth: int, columns: int) -> int:
    on_simd = device.capabilities.simd_registers
    return ceil_div(depth, panel(device, dtype, columns).depth if on_simd else _DEEPEST_SPLIT)


def matrix_offers(device: Device) -> list[Offer]:
    """There are none without matrix units.

    Larger tiles would fetch less, but leave no second workgroup to run while one waits.
    """
    target, profile = device.target, device.capabilities.profile
    if target.matrix is None:
        return []
    (m, n, k), lanes = target.matrix, target.subgroup_size

    def offer(tall: int, wide: int, deep: int, *costs: float, across: int = 2) -> Offer:
        tile, threads = Tile(tall * m, wide * n, deep * k, 2, across), 2 * across * lanes
        held = tile.rows * tile.columns + (tile.rows + tile.columns) * tile.depth // 2
        return Offer(tile, threads, *costs)._replace(pressure=held / threads)

    if is_emulated(target):
        offers = [offer(4, 4, 2, 1, 1, 0)]
    else:
        offers = [
            offer(8, 8, 4, 12.4, 13.4, 3500),
            offer(6, 8, 4, 10.3, 11.5, 2500),
            offer(8, 8, 2, 13.4, 14.4, 3500),
            offer(8, 8, 2, 14.4, 15.4, 3500, across=8),
            offer(4, 4, 4, 5.7, 6.1, 900),
            offer(4, 4, 2, 6.2, 6.6, 900),
            offer(2, 4, 4, 4.3, 4.4, 300),
            offer(2, 2, 2, 4.4, 4.5, 300),
        ]
    return [
        offer
        for offer in offers
        if offer.workgroup <= target.max_workgroup
        and offer.pressure + _BOOKKEEPING <= profile.registers
        and offer.tile.rows * offer.tile.columns <= offer.workgroup * profile.matrix_sums
        and 4 * matrix_words(offer.tile, m, (True, True)) <= shared_budget(device, offer.workgroup)
        and 4 * matrix_words(offer.tile, m, (False, False))
        <= shared_budget(device, offer.workgroup)
    ]


def register_offers(device: Device, dtype: DType) -> list[Offer]:
    """The last one fits any device."""
    offers = [
        Offer(Tile(128, 64, 16, 16, 8, 2), 128, 44, 53, 3500),
        Offer(Tile(64, 64, 16, 8, 16, 2), 128, 23.5, 32, 1500),
        Offer(Tile(32, 128, 16, 4, 32, 2), 128, 25, 35, 1500),
        Offer(Tile(32, 32, 32, 16, 8, 2), 128, 11, 12.5, 300),
    ]
    fitting, words = [], dtype.itemsize // 4
    for offer in offers[-1 if in_software(device.target, dtypes.ELEMENT[dtype]) else words - 1 :]:
        for tile in (
            offer.tile,
            offer.tile._replace(stages=1),
            offer.tile._replace(stages=1, depth=16),
        ):
            line = tile.rows + tile.columns + 2 * PADDING
            pressure = words * (tile.rows * tile.columns + line * tile.depth) / offer.workgroup
            spare = device.capabilities.profile.registers - _BOOKKEEPING - pressure
            size = tile.stages * tile.depth * line * dtype.itemsize
            if size <= shared_budget(device, offer.workgroup) and (
                spare >= 0 or offer is offers[-1]
            ):
                fitting.append(offer._replace(tile=tile, pressure=pressure))
                break
    return fitting


def cheapest(
    device: Device, offers: list[Offer], sizes: Sizes, fewest: int, most: int
) -> tuple[Offer, int]:
    """An offer, and a number of splits within these bounds."""
    (batches, m, n, k), units = sizes, device.capabilities.compute_units

    def cost(offer: Offer, splits: int) -> float:
        groups = batches * ceil_div(m, offer.tile.rows) * ceil_div(n, offer.tile.columns) * splits
        turns = ceil_div(groups, units)
        own = max(turns * offer.busy, offer.alone) * k / splits + turns * offer.ends
        return own + (splits > 1) * (_LAUNCH + _PARTIAL_SUM * splits * batches * m * n)

    counts = [fewest, *(p for p in _SPLITS if fewest < p <= min(most, k // _SHALLOWEST_SPLIT))]
    return min(((o, splits) for o in offers for splits in counts), key=lambda pair: cost(*pair))
