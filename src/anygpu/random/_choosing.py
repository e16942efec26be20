"""Orders and choices, made of draws, sorts and sums."""

from __future__ import annotations

import math
from typing import Any

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.dtypes import float32, int32
from anygpu._core.layout import Shape
from anygpu._integers import ceil_div
from anygpu._numpy.joining import concat, stack
from anygpu._numpy.ranges import arange
from anygpu._ops.index.along_axis import take_along_axis
from anygpu._ops.index.indexing import take
from anygpu._ops.index.padding import pad
from anygpu._ops.map.arithmetic import where
from anygpu._ops.requiring import require
from anygpu._ops.sort.selection import topk
from anygpu._ops.sort.sorting import argsort, sort
from anygpu.lang import Buffer, f32, helper, log, select, unroll
from anygpu.random import _discrete
from anygpu.random._counter import Counter
from anygpu.random._draw import Sampler, draw
from anygpu.random._parameters import shape_of
from anygpu.random._philox import Bits
from anygpu.random._variates import standard_exponential, unit_interval

_FANOUT = 16
_SPARSE = 16  # a sample this many times smaller than its population is not cut from a permutation


def orders(counter: Counter, shape: Shape) -> Array:
    """Independent permutations along the last axis. Two sorts, as 32-bit keys would tie."""
    first, second = (argsort(draw(counter, _discrete.WORD, shape, dtypes.uint32)) for _ in range(2))
    return take_along_axis(first, second, -1)


def below(counter: Counter, shape: Shape, population: int) -> Array:
    dtype = dtypes.int64
    sampler = _discrete.INTEGERS if population <= 2**32 else _discrete.FAR_INTEGERS
    return draw(counter, sampler, shape, dtype, [(0, dtype), (max(population - 1, 0), dtype)])


def distinct(counter: Counter, count: int, population: int) -> Array:
    """`count` different numbers below `population`, in random order."""
    if population < _SPARSE * count:
        return orders(counter, shape_of("choice", population))[:count]
    tries = 2 * count + 64  # too few of them differ with a chance below 2^-190
    values = below(counter, shape_of("choice", tries), population)
    order = argsort(values)
    ascending = take(values, order)
    first_seen = concat([order[:1], where(ascending[1:] == ascending[:-1], tries, order[1:])])
    return take(values, sort(first_seen)[:count])


def _grouped(weights: Array, fanout: int) -> Array:
    *outer, length = weights.shape
    if length % fanout:
        weights = pad(weights, [(0, 0)] * len(outer) + [(0, -length % fanout)])
    return weights.reshape(*outer, ceil_div(length, fanout), fanout)


def _sum_tree(weights: Array, fanout: int) -> list[Array]:
    """From the root down, each level as (..., groups, fanout).

    Unlike a running sum in float32, it neither loses a small weight nor gives a zero one a chance.
    """
    levels = [_grouped(weights, fanout)]
    while levels[-1].shape[-2] > 1:
        levels.append(_grouped(levels[-1].sum(axis=-1), fanout))
    return levels[::-1]


@helper
def _child(bits: Bits, level: Buffer[f32], row: Any, groups: Any, parent: Any) -> Any:
    weights = [level[(row * groups + parent) * _FANOUT + i] for i in range(_FANOUT)]
    mark = unit_interval(bits.own()) * sum(weights)
    chosen, before = 0, 0.0
    for i in unroll(_FANOUT):
        chosen = select((weights[i] > 0.0) & (before <= mark), i, chosen)
        before += weights[i]
    return parent * _FANOUT + chosen


def _finishing_time(bits: Bits, weight: Any) -> Any:
    """Its logarithm. Items that race at their weights finish in the order of successive draws."""
    return select(weight > 0.0, log(standard_exponential(bits.own())) - log(weight), math.inf)


_CHILD = Sampler(_child, loops=True)
_FINISHING_TIME = Sampler(_finishing_time)


def weighted(name: str, counter: Counter, weights: Array, count: int, replace: bool) -> Array:
    """`count` indices for each row of weights, which are at most 1 or so."""
    *outer, length = weights.shape
    device, shape = counter.device, (*outer, count)
    if not replace:
        enough = count <= length and (weights > 0).sum(axis=-1) >= count
        require(enough, f"{name}: {count} draws without replacement need as many weights above 0")
        times = draw(counter, _FINISHING_TIME, weights.shape, float32, [(weights, float32)])
        return topk(times, count, largest=False).indices
    rows = arange(math.prod(outer), dtype=int32, device=device).reshape(*outer, 1) if outer else 0
    chosen: Any = 0
    for level in _sum_tree(weights, _FANOUT):
        parameters = [(value, int32) for value in (rows, level.shape[-2], chosen)]
        table = level if level._layout.is_dense else level.copy()
        chosen = draw(counter, _CHILD, shape, dtypes.int64, parameters, table)
    result: Array = chosen
    return result


def tallies(counter: Counter, trials: Array, weights: Array) -> Array:
    """Multinomial counts: each node of a binary tree divides its trials between its children."""
    counts = trials[..., None]
    for level in _sum_tree(weights, 2):
        counts = counts[..., : level.shape[-2]]
        odds = [(counts, int32), (level[..., 0], float32), (level[..., 1], float32)]
        left = draw(counter, _discrete.BINOMIAL, counts.shape, counts.dtype, odds)
        counts = stack([left, counts - left], axis=-1).reshape(*trials.shape, 2 * level.shape[-2])
    return counts[..., : weights.shape[-1]]
