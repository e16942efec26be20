"""Chooses the inner product, tile and split-K count of a GEMM with packed weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from anygpu._integers import ceil_div
from anygpu._ops.gemm.inner_products import (
    FloatFma,
    InnerProduct,
    InRegisters,
    Int8Dots,
    MatrixUnits,
)
from anygpu._ops.gemm.matmul_tiles import Tile
from anygpu._ops.gemm.matmul_tiling import Offer, Sizes, cheapest
from anygpu._ops.sizing import shared_budget
from anygpu._runtime.devices import Device
from anygpu.nn._linear.staging import Form
from anygpu.quant._format import GROUP, Format

MOST_SPLITS = 16
_FEW_REGISTERS = 128  # up to here, sums in registers leave no room for a prefetch
_BOOKKEEPING = 24  # registers for addresses, counters and the decoding of weights

# Tokens, rows of weights, and invocations; the first that fits is best.
_WIDE_MATRIX_TILES = ((128, 128, 128), (128, 128, 256), (64, 128, 256), (64, 64, 128))
_NARROW_MATRIX_TILES = ((128, 128), (64, 128), (32, 128), (32, 64))
# Tokens, rows of weights, and the invocations along each.
_REGISTER_TILES = (
    (64, 128, 8, 16),
    (64, 128, 4, 32),
    (64, 128, 8, 32),
    (32, 128, 4, 32),
    (64, 64, 8, 16),
    (32, 64, 8, 16),
    (16, 128, 4, 32),
    (16, 64, 8, 16),
)


class Plan(NamedTuple):
    inner: InnerProduct
    splits: int = 1

    @property
    def pressure(self) -> float:
        """On the registers."""
        return self.inner.registers + self.inner.prefetches * self.inner.tile.depth / 2


def _fits(device: Device, format: Format, inner: InnerProduct) -> bool:
    tile, profile = inner.tile, device.capabilities.profile
    weights = ceil_div(format.chunk_words * tile.depth, format.chunk) + 4
    prefetched = weights + 5 * ceil_div(tile.rows * inner.line_words, 4 * inner.threads)
    return (
        inner.threads <= device.target.max_workgroup
        and 4 * inner.shared_words <= shared_budget(device, inner.threads)
        and inner.registers + inner.prefetches * prefetched + _BOOKKEEPING <= profile.registers
    )


def _lightened(inner: InnerProduct) -> InnerProduct:
    return replace(inner, tile=inner.tile._replace(depth=GROUP), prefetches=False)


def _deepest(device: Device, format: Format, inners: Iterable[InnerProduct]) -> list[InnerProduct]:
    """Those that fit, if need be with shorter steps or no prefetch."""
    fitting = []
    for inner in inners:
        forms = [inner, replace(inner, tile=inner.tile._replace(depth=GROUP)), _lightened(inner)]
        if (
            isinstance(inner, InRegisters)
            and device.capabilities.profile.registers <= _FEW_REGISTERS
        ):
            forms = forms[-1:]
        fitting += [each for each in forms if _fits(device, format, each)][:1]
    return fitting


def _on_matrix_units(
    device: Device, format: Format, tiles: Iterable[tuple[int, int, int]]
) -> Iterator[InnerProduct]:
    """Each tile that the device's own divides, with the squarest block for a subgroup."""
    shape, lanes = device.target.matrix, device.target.subgroup_size
    assert shape is not None
    m, n, k = shape
    for tokens, rows, threads in tiles:
        tokens, subgroups = max(tokens, m), threads // lanes
        layouts = [(1 << i, subgroups >> i) for i in range(subgroups.bit_length())]
        layouts = [(a, b) for a, b in layouts if tokens % (a * m) == rows % (b * n) == 0]
        sums = tokens * rows // threads
        if layouts and GROUP % k == 0 and sums <= device.capabilities.profile.matrix_sums:
            down, across = min(layouts, key=lambda both: tokens // both[0] + rows // both[1])
            tile = Tile(tokens, rows, min(64, format.chunk), down, across)
            yield MatrixUnits(tile, shape, lanes)


def _narrow_on_matrix_units(device: Device, format: Format, tokens: int) -> list[InnerProduct]:
    tiles = [(n, *rest) for n in (32, 16)[tokens <= 16 :] for rest in _NARROW_MATRIX_TILES]
    return _deepest(device, format, _on_matrix_units(device, format, tiles))


def takes_matrix_units(device: Device, format: Format) -> bool:
    if device.target.matrix is None:
        return False
    return bool(_narrow_on_matrix_units(device, format, 1))


def _neighbours(usual: Plan, inners: Iterable[InnerProduct], chunks: int) -> list[Plan]:
    counts = [usual.splits, usual.splits // 2, usual.splits * 2]
    counts = [count for count in counts if 1 <= count <= min(MOST_SPLITS, chunks)]
    inners = [*inners, _lightened(usual.inner)]
    return list(dict.fromkeys([usual, *(Plan(inner, n) for n in counts for inner in inners)]))


def matrix_plans(device: Device, format: Format, tokens: int, rows: int, chunks: int) -> list[Plan]:
    """The default first, then its neighbours for the search."""
    units = device.capabilities.compute_units
    narrow = _narrow_on_matrix_units(device, format, tokens)
    wide = _deepest(device, format, _on_matrix_units(device, format, _WIDE_MATRIX_TILES))
    inner, wanted = (wide or narrow)[0], units + 1

    def groups() -> int:
        return ceil_div(rows, inner.tile.columns) * ceil_div(tokens, inner.tile.rows)

    if tokens <= 64 or 4 * groups() < units:
        # With few tokens the weights' bandwidth is the limit, and it takes many loads in flight.
        inner, wanted = narrow[0], 3 * units if tokens <= 64 else wanted
    splits = 1
    while splits < MOST_SPLITS and groups() * splits < wanted:
        if chunks * format.chunk < (1024 if tokens <= 64 else 2048) * splits:
            break
        splits *= 2
    others = [inner, *wide[:3] * (tokens > 32), narrow[0], narrow[-1]]
    doubled = replace(inner, tile=inner.tile._replace(depth=GROUP, stages=2))
    others += [doubled] * _fits(device, format, doubled)
    return _neighbours(Plan(inner, splits), others, chunks)


def _offer(inner: InRegisters) -> Offer:
    """Costs in the units of the dense product's, fitted to an H200's times."""
    (tokens, rows), tile = inner.block, inner.tile
    # For each group: a sum, the loads for a token and for a row of weights, and a row's decoding.
    costs = (18, 6, 16, 60) if isinstance(inner, Int8Dots) else (32, 24, 40, 200)
    each = costs[0] * tokens * rows + costs[1] * tokens + costs[2] * rows
    busy = (inner.threads * each + tile.columns * costs[3]) / 7500
    return Offer(tile, inner.threads, busy, 1.5 * busy, tile.rows * tile.columns / 3)


def register_plans(
    device: Device, format: Format, form: Form, tokens: int, rows: int, chunks: int, split: bool
) -> list[Plan]:
    """As `matrix_plans`, without matrix units. There are none if no tile fits the device."""
    tiles = [Tile(n, columns, GROUP, down, across) for n, columns, down, across in _REGISTER_TILES]
    inners: list[InnerProduct] = [FloatFma(tile) for tile in tiles]
    if form is Form.INT8:
        depth = min(64, format.chunk)
        inners = [Int8Dots(tile._replace(depth=depth), *format.segments) for tile in tiles]
    offers = {_offer(each): each for each in _deepest(device, format, inners)}  # type: ignore[arg-type]
    if not offers:
        return []
    sizes, most = Sizes(1, tokens, rows, chunks * format.chunk), min(MOST_SPLITS, chunks)
    offer, splits = cheapest(device, list(offers), sizes, 1, most if split else 1)
    return _neighbours(Plan(offers[offer], splits), offers.values(), chunks if split else 1)
