"""Matrices that are zero outside a band of diagonals."""

from __future__ import annotations

import functools
import operator
from typing import Any

from anygpu._autodiff.primitive import primitive
from anygpu._compiler.fused_io import Reader
from anygpu._compiler.splitting import batches
from anygpu._compiler.terms import Output
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate, check_arrays
from anygpu._core.complexes import choose
from anygpu._core.operator import apply
from anygpu._ops.index.producing import Operand, Produced, Run, Source
from anygpu._ops.index.views import broadcast_to
from anygpu._ops.launch_cache import launch_cached
from anygpu.lang import Const, Vector, helper, i32, struct

__all__ = ["diag_embed", "tril", "triu"]


@struct
class _Band(Source):
    kind: Const[Any]
    height: i32
    lowest: i32
    highest: i32
    source: Reader

    @helper
    def block(self, row: int, run: Run) -> list[Vector[Any]]:
        first, zero = run.start - row % self.height, self.kind(0)
        if (first > self.highest) | (first + run.reach <= self.lowest):
            return [Vector([zero] * run.width)]
        diagonals = Vector([first + run.lane + i for i in range(run.width)])
        kept = (diagonals >= self.lowest) & (diagonals <= self.highest)
        return [choose(kept, self.source.load(row, run.column, run.width), zero)]


def _of_band(
    gradient: Array, _: Array, name: str, x: Array, *band: int | None
) -> tuple[None, Array]:
    return None, _band(name, gradient, *band)


@primitive(_of_band)
def _band(name: str, x: Array, lowest: int | None, highest: int | None) -> Array:
    check_arrays(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} needs two dimensions or more, not shape {x.shape}")
    height, columns = x.shape[-2:]
    low, high = [
        widest if k is None else max(-height, min(operator.index(k), columns))
        for k, widest in ((lowest, -height), (highest, columns))
    ]
    make = functools.partial(_Band, dtypes.ELEMENT[x.dtype], height, low, high)
    result = allocate(x.shape, x.dtype, x.device)
    for out, source in batches([result, x], [x.ndim - 2, x.ndim - 1]) if x.size else ():
        apply(Produced(Output.plain(out), make, (Operand.of(source, fuses=True),), columns))
    return result


@launch_cached
def tril(x: Array, /, k: int = 0) -> Array:
    """Each matrix with zeros above its k-th diagonal; 0 is the main one, and 1 lies above it."""
    return _band("tril", x, None, k)


@launch_cached
def triu(x: Array, /, k: int = 0) -> Array:
    """Each matrix with zeros below its k-th diagonal; 0 is the main one, and 1 lies above it."""
    return _band("triu", x, k, None)


def diag_embed(x: Array, /) -> Array:
    """Square matrices with the last axis of `x` on their diagonals, and zeros elsewhere."""
    check_arrays("diag_embed", x)
    if not x.ndim:
        raise ValueError("diag_embed needs one dimension or more, not shape ()")
    return _band("diag_embed", broadcast_to(x[..., None], (*x.shape, x.shape[-1])), 0, 0)
