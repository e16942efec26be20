"""The inner products of a tiled GEMM: float32 FMA, int8 dots, and matrix units.

Both factors lie in shared memory as lines along K: one for each column of the result, then one for
each row. A line is made of groups of 32 values, in the form that the inner product multiplies.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from anygpu._ops.gemm.matmul_tiles import PADDING, RUN, Tile, outer_add
from anygpu.lang import (
    Buffer,
    bitcast,
    dot_bytes,
    f32,
    fma,
    helper,
    i32,
    local_id,
    matrix_fill,
    matrix_load,
    matrix_multiply_add,
    matrix_store,
    u32,
    unroll,
)
from anygpu.lang._packed import matrix_range

GROUP = 32
Sums = list[list[Any]]  # an invocation's floats, or a subgroup's matrix tiles

# An integer sum that starts from these bits is a float too: 1.5 * 2**23, plus the sum.
_ORIGIN_BITS, _ORIGIN = 0x4B400000, 1.5 * 2**23


@dataclass(frozen=True)
class InnerProduct:
    """One way to sum a tile. `tile.down * tile.across` teams each keep a block of the sums."""

    tile: Tile
    # Whether the next K step waits in registers. If they are few, other workgroups hide its loads.
    prefetches: bool = field(default=True, kw_only=True)
    group_words: ClassVar[int]

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def registers(self) -> int:
        """About how many an invocation needs for its sums and operands."""
        raise NotImplementedError

    @property
    def turn_rows(self) -> int:
        """How many rows of results one row of every team's sums makes."""
        raise NotImplementedError

    def zeros(self) -> Sums:
        raise NotImplementedError

    def add(self, sums: Sums, words: Buffer[u32], stage: int) -> Sums:
        """The sums after one K step, whose lines start at the word `stage`."""
        raise NotImplementedError

    def hand_over(self, sums: list[Any], words: Buffer[u32]) -> None:
        """Write one row of a team's sums among the `turn_rows` lines of `result_stride` words."""
        raise NotImplementedError

    def result_row(self, turn: int, line: int) -> int:
        """Which of the tile's rows is in a line that was handed over."""
        raise NotImplementedError

    @property
    def line_words(self) -> int:
        return self.tile.depth // GROUP * self.group_words

    @property
    def stride(self) -> int:
        """An odd number of 16-byte vectors, so that neighbouring lines lie in different banks."""
        return self.line_words | PADDING

    @property
    def right_words(self) -> int:
        return self.tile.columns * self.stride

    def right_line(self, column: int) -> int:
        return column * self.stride

    def left_line(self, row: int) -> int:
        return self.right_words + row * self.stride

    @property
    def stage_words(self) -> int:
        return self.left_line(self.tile.rows)

    @property
    def result_stride(self) -> int:
        return self.tile.columns + PADDING

    @property
    def shared_words(self) -> int:
        return max(self.tile.stages * self.stage_words, self.turn_rows * self.result_stride)


@dataclass(frozen=True)
class MatrixUnits(InnerProduct):
    """Lines hold float16, and a team is a subgroup."""

    shape: tuple[int, int, int]
    lanes: int
    group_words = 16

    @property
    def threads(self) -> int:
        return self.tile.down * self.tile.across * self.lanes

    @property
    def _block(self) -> tuple[int, int]:
        return self.tile.rows // self.tile.down, self.tile.columns // self.tile.across

    @property
    def registers(self) -> int:
        (rows, columns), (m, _, k) = self._block, self.shape
        return (rows * columns + (m + columns) * k // 2) // self.lanes

    @property
    def turn_rows(self) -> int:
        return self.tile.down * self.shape[0]

    def _team(self) -> tuple[int, int]:
        subgroup = local_id() // self.lanes
        return subgroup % self.tile.down, subgroup // self.tile.down

    def zeros(self) -> Sums:
        (rows, columns), (m, n, _) = self._block, self.shape
        return [[matrix_fill(0.0)] * (columns // n) for _ in range(rows // m)]

    @helper
    def add(self, sums: Sums, words: Buffer[u32], stage: int) -> Sums:
        (m, n, k), (down, across), stride = self.shape, self._team(), self.stride
        left = stage + self.left_line(down * self._block[0])
        right = stage + self.right_line(across * self._block[1])
        for word in matrix_range()(0, self.line_words, k // 2):
            rights = [
                matrix_load("right", words, right + j * n * stride + word, stride, True)
                for j in range(len(sums[0]))
            ]
            lefts: Any = (  # loaded one at a time, as they are used
                matrix_load("left", words, left + i * m * stride + word, stride)
                for i in range(len(sums))
            )
            sums = outer_add(matrix_multiply_add, lefts, rights, sums)
        return sums

    def hand_over(self, sums: list[Any], words: Buffer[u32]) -> None:
        (m, n, _), (down, across), stride = self.shape, self._team(), self.result_stride
        for j, total in enumerate(sums):
            matrix_store(total, words, down * m * stride + across * self._block[1] + j * n, stride)

    def result_row(self, turn: int, line: int) -> int:
        m = self.shape[0]
        return line // m * self._block[0] + turn * m + line % m


@dataclass(frozen=True)
class InRegisters(InnerProduct):
    """A team is one invocation, with every `down`-th row, and every `across`-th run of columns."""

    @property
    def threads(self) -> int:
        return self.tile.down * self.tile.across

    @property
    def block(self) -> tuple[int, int]:
        return self.tile.rows // self.tile.down, self.tile.columns // self.tile.across

    @property
    def turn_rows(self) -> int:
        return self.tile.down

    @property
    def _plane_words(self) -> int:
        """The first columns of all runs lie together, then the second, and so on.

        With two vectors between those planes, neither writing neighbouring columns nor reading
        neighbouring runs meets a bank twice.
        """
        return self.tile.columns // RUN * self.stride + 2 * PADDING

    @property
    def right_words(self) -> int:
        return RUN * self._plane_words

    def right_line(self, column: int) -> int:
        return column % RUN * self._plane_words + column // RUN * self.stride

    def _team(self) -> tuple[int, int]:
        """Invocations stand in squares, whose pairs read the same values at half the cost."""
        across = self.tile.across
        return local_id() // (2 * across) * 2 + local_id() % 2, local_id() // 2 % across

    def _lines(self, stage: int) -> tuple[list[int], list[int]]:
        """Where this invocation's rows and its columns start."""
        tile, (down, across) = self.tile, self._team()
        left, right = stage + self.left_line(down), stage + across * self.stride
        firsts = range(0, tile.columns, RUN * tile.across)
        return (
            [left + row * self.stride for row in range(0, tile.rows, tile.down)],
            [right + self.right_line(first + i) for first in firsts for i in range(RUN)],
        )

    def zeros(self) -> Sums:
        return [[0.0] * self.block[1]] * self.block[0]

    def hand_over(self, sums: list[Any], words: Buffer[u32]) -> None:
        down, across = self._team()
        for i in range(0, len(sums), RUN):
            at = down * self.result_stride + across * RUN + i * self.tile.across
            words.store(at, [bitcast(total, u32) for total in sums[i : i + RUN]])

    def result_row(self, turn: int, line: int) -> int:
        return turn * self.tile.down + line


@dataclass(frozen=True)
class FloatFma(InRegisters):
    """Lines hold float32."""

    group_words = GROUP

    @property
    def registers(self) -> int:
        rows, columns = self.block
        return rows * columns + RUN * (columns + 2)

    @helper
    def add(self, sums: Sums, words: Buffer[u32], stage: int) -> Sums:
        lefts, rights = self._lines(stage)
        # Unrolled, the loads move ahead of the sums, which takes registers as a prefetch does.
        for word in (unroll if self.prefetches else range)(0, self.line_words, RUN):
            columns: Any = [bitcast(words.load(at + word, RUN), f32) for at in rights]
            sums = [
                self._add_row(totals, bitcast(words.load(at + word, RUN), f32), columns)
                for at, totals in zip(lefts, sums, strict=True)
            ]
        return sums

    @staticmethod
    def _add_row(totals: list[float], row: Any, columns: list[Any]) -> list[float]:
        for k, value in enumerate(row):
            totals = [fma(value, c[k], total) for c, total in zip(columns, totals, strict=True)]
        return totals


@dataclass(frozen=True)
class Int8Dots(InRegisters):
    """A group is eight words of signed bytes, and four of what turns them into values.

    For a row, those are its scale, the scale times the sum of its bytes, and the sum of each half.
    For a column they are the scales of its `segments`, and from the third word their offsets.
    """

    segments: int = 1
    offsets: bool = False
    group_words = 12

    @property
    def registers(self) -> int:
        rows, columns = self.block
        return rows * columns + (8 + self.segments * (2 + self.offsets)) * columns + 16

    @staticmethod
    def column_words(codes: list[int], scales: list[float], offsets: list[float]) -> list[int]:
        """One group of a column. Scales lose two bits, so that `_ORIGIN` times one is exact."""
        factors = [bitcast(scale, u32) & 0xFFFFFFFC for scale in scales], offsets
        return codes + [bitcast(x, u32) for pair in factors for x in [*pair, u32(0), u32(0)][:2]]

    @helper
    def add(self, sums: Sums, words: Buffer[u32], stage: int) -> Sums:
        lefts, rights = self._lines(stage)
        for word in range(0, self.line_words, self.group_words):
            columns = [self._group(words, at + word) for at in rights]
            sums = [
                self._add_row(totals, self._group(words, at + word), columns)
                for at, totals in zip(lefts, sums, strict=True)
            ]
        return sums

    @staticmethod
    def _group(words: Buffer[u32], at: int) -> list[int]:
        return [word for i in range(0, 12, RUN) for word in words.load(at + i, RUN)]

    def _add_row(
        self, totals: list[float], row: list[int], columns: list[list[int]]
    ) -> list[float]:
        scale, length = bitcast(row[8], f32), 8 // self.segments
        halves = [scale * f32(bitcast(word, i32)) for word in row[10:]]
        row_sums = [bitcast(row[9], f32)] if self.segments == 1 else halves
        totals = list(totals)
        for j, column in enumerate(columns):
            for s in range(self.segments):
                own, factor = slice(s * length, (s + 1) * length), bitcast(column[8 + s], f32)
                # Taking the origin off in the multiplication spares a conversion from integer.
                dot = bitcast(dot_bytes(column[own], row[own], _ORIGIN_BITS), f32)
                totals[j] = fma(fma(dot, factor, factor * -_ORIGIN), scale, totals[j])
                if self.offsets:
                    totals[j] = fma(bitcast(column[10 + s], f32), row_sums[s], totals[j])
        return totals
