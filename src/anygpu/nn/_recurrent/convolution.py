"""The short causal convolution in front of a recurrent layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from anygpu._compiler.fused_io import Reader
from anygpu._compiler.splitting import batches
from anygpu._compiler.terms import Output
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.operator import apply
from anygpu._ops.index.producing import Operand, Produced, Run, Source
from anygpu._ops.map.transposing import SHORTEST_SIDE, transposed
from anygpu._runtime.launcher import Command
from anygpu.lang import Const, Vector, i32, struct
from anygpu.nn._plain import needs_plain
from anygpu.nn._recurrent import plain
from anygpu.nn._shapes import match_shapes

MOST_TAPS = 32
_TOKENS_AT_ONCE = 4


@struct
class _Convolved(Source):
    """`x` has a row for each sequence and position, and a column for each channel."""

    taps: Const[int]
    height: Const[int]
    tokens: i32
    x: Reader
    weight: Reader

    def block(self, row: int, run: Run) -> list[Vector[Any]]:
        top, taps = row + row // self.tokens * (self.taps - 1), range(self.taps)
        reach = range(self.height + self.taps - 1)
        window = [self.x.load(top + i, run.column, run.width) for i in reach]
        weights = [[self.weight.load(run.column + c, j)[0] for c in range(run.width)] for j in taps]
        return [
            _total(window[i + j] * Vector(weights[j]) for j in taps) for i in range(self.height)
        ]


def _total(vectors: Iterable[Vector[Any]]) -> Vector[Any]:
    return functools.reduce(lambda a, b: a + b, vectors)


@struct
class _ConvolvedInTime(Reader):
    """Has a row for each sequence and channel, and a column for each token."""

    taps: Const[int]
    channels: i32
    weight: Reader

    def load(self, row: int, column: int, count: int = 1) -> Vector[Any]:
        window = [Reader.load(self, row, column + i)[0] for i in range(count + self.taps - 1)]
        weights = [self.weight.load(row % self.channels, j)[0] for j in range(self.taps)]
        return _total(Vector(window[j : j + count]) * weights[j] for j in range(self.taps))


@dataclass(eq=False)
class _ThroughTiles(Produced):
    """For an input that is contiguous in time, while the result is so in channels."""

    def commands(self) -> Iterable[Command]:
        (sequences, channels, length), taps = self.inputs[0].shape, self.inputs[1].shape[1]
        x, weight = (operand.reader() for operand in self.inputs)
        source = _ConvolvedInTime(x.formula, taps, channels, weight)
        shape = sequences, length - taps + 1, channels
        yield transposed(self.writer(), source, dtypes.float32, shape, self.output.array.device)


def ssm_conv(x: Array, weight: Array) -> Array:
    """A convolution of each channel in time: `y[b, t, c] = sum(x[b, c, t : t + W] * weight[c])`.

    `x` is (B, C, T + W - 1), beginning with the previous W - 1 inputs, and `weight` is (C, W). The
    result is (B, T, C). Under `jit`, a bias and an activation after it take no further launch.
    """
    n = match_shapes("ssm_conv", x=(x, "B C L"), weight=(weight, "C W"))
    taps, tokens = n["W"], n["L"] - n["W"] + 1
    if not 1 <= taps <= MOST_TAPS or tokens < 0:
        raise ValueError(
            f"ssm_conv: weight {weight.shape} needs 1 to {MOST_TAPS} taps, "
            f"and at most one more than x {x.shape} has positions"
        )
    if needs_plain(x, weight):
        return plain.ssm_conv(x, weight, tokens)
    result = allocate((n["B"], tokens, n["C"]), x.dtype, x.device)
    height = math.gcd(tokens, _TOKENS_AT_ONCE)
    make = functools.partial(_Convolved, taps, height, tokens)
    in_time = x._layout.strides[2] == 1 and min(tokens, n["C"]) >= SHORTEST_SIDE
    for out, part in batches([result, x], [1, 2]) if result.size else ():
        inputs = Operand.of(part if in_time else part.mT), Operand.of(weight)
        kind = _ThroughTiles if in_time else Produced
        apply(kind(Output.plain(out), make, inputs, n["C"], height))
    return result
