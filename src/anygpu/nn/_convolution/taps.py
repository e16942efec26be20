"""A resampling filter's taps on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import WIDEST
from anygpu._core.array import upload
from anygpu._runtime.devices import Device
from anygpu.lang import Buffer, Const, Vector, bitcast, f32, i32, select, struct
from anygpu.nn._convolution.filters import Filter

MOST_UNROLLED = 4  # taps along an axis


@struct
class Section:
    """An axis's place in the table, where a row of indices and one of weights follow each other."""

    first: i32
    pitch: i32
    count: Const[int]  # of taps in each turn


@struct
class Table:
    entries: Buffer[i32]
    axes: tuple[Section | None, ...]
    weighted: Const[bool]

    @staticmethod
    def of(by_axis: dict[int, Filter], order: Sequence[int], device: Device) -> Table:
        """Its axes are the image's in this order."""
        blocks: list[Any] = []
        sections = {}
        for axis, (indices, weights) in by_axis.items():
            taps, outputs = indices.shape
            count = min(taps, MOST_UNROLLED)
            block = np.zeros((taps + -taps % count, 2, outputs + -outputs % WIDEST), np.int32)
            block[:taps, 0, :outputs] = indices
            if weights is not None:
                block.view(np.float32)[:taps, 1, :outputs] = weights
            sections[axis] = Section(sum(map(len, blocks)), block.shape[2], count)
            blocks.append(block.reshape(-1))
        entries = fused_io.as_buffer(upload(np.concatenate(blocks), device))
        weighted = any(weights is not None for _, weights in by_axis.values())
        return Table(entries, tuple(map(sections.get, order)), weighted)

    def taps(self, axis: int, at: int, run: int | None = None, turn: int = 0) -> list[Any]:
        """The indices and weights for one result, or vectors of them for a `run` of results."""
        section = self.axes[axis]
        if section is None:
            return [(at, None)]

        def row(number: int) -> Any:
            loaded = self.entries.load(section.first + number * section.pitch + at, run or 1)
            return loaded if run else loaded[0]

        numbers = [2 * (turn * section.count + tap) for tap in range(section.count)]
        return [(row(n), bitcast(row(n + 1), f32) if self.weighted else None) for n in numbers]


def weighted_sum(taps: Sequence[tuple[Vector[Any], Any]]) -> Vector[Any]:
    """A tap that only fills the table has the weight zero, and must not spread an infinity."""
    terms = [
        values
        if weight is None
        else select(weight == 0.0, Vector([0.0] * len(values)), values * weight)
        for values, weight in taps
    ]
    return sum(terms[1:], terms[0])
