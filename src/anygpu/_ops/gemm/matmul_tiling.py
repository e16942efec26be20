"""Chooses the tile of a dense product, and its split-K count.

The costs were measured on an H100, in nanoseconds. Only their ratios matter.
"""

from __future__ import annotations

from typing import NamedTuple

from anygpu._core.dtypes import DType
from anygpu._integers import ceil_div
from anygpu._ops.gemm.matmul_kernels import matrix_words
from anygpu._ops.gemm.matmul_tiles import PADDING, Tile
from anygpu._runtime.devices import Device
from anygpu.lang._packed import is_emulated

_DEEPEST_SPLIT = 16384  # keeps an invocation's loops within every driver's limit
_SHALLOWEST_SPLIT = 128
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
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
    target = device.target
    if target.matrix is None:
        return []
    (m, n, k), lanes = target.matrix, target.subgroup_size

    def offer(down: int, across: int, deep: int, *costs: float) -> Offer:
        return Offer(Tile(down * m, across * n, deep * k, 2, 2), 4 * lanes, *costs)

    if is_emulated(target):
        offers = [offer(4, 4, 2, 1, 1, 0)]
    else:
        offers = [
            offer(8, 8, 4, 12.4, 13.4, 3500),
            offer(6, 8, 4, 10.3, 11.5, 2500),
            offer(4, 4, 4, 5.7, 6.1, 900),
            offer(2, 4, 4, 4.3, 4.4, 300),
        ]
    return [
        offer
        for offer in offers
        if offer.workgroup <= target.max_workgroup
        and 4 * matrix_words(offer.tile, m, (True, True)) <= target.shared_bytes
        and 4 * matrix_words(offer.tile, m, (False, False)) <= target.shared_bytes
    ]


def register_offers(device: Device, dtype: DType) -> list[Offer]:
    """The last one fits any device."""
    offers = [
        Offer(Tile(128, 64, 16, 16, 8, 2), 128, 44, 53, 3500),
        Offer(Tile(64, 64, 16, 8, 16, 2), 128, 23.5, 32, 1500),
        Offer(Tile(32, 128, 16, 4, 32, 2), 128, 25, 35, 1500),
        Offer(Tile(32, 32, 32, 16, 8, 2), 128, 11, 12.5, 300),
    ]
    fitting = []
    for offer in offers[dtype.itemsize > 4 :]:
        for tile in (
            offer.tile,
            offer.tile._replace(stages=1),
            offer.tile._replace(stages=1, depth=16),
        ):
            line = tile.rows + tile.columns + 2 * PADDING
            if tile.stages * tile.depth * line * dtype.itemsize <= device.target.shared_bytes:
                fitting.append(offer._replace(tile=tile))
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
