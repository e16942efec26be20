"""Rotary position embedding."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu._array import dtypes, elementwise, hooks, terms
from anygpu._array.array import Array, allocate, upload
from anygpu._array.creation import as_term
from anygpu._array.hooks import Strided
from anygpu._array.kernel import launch
from anygpu._array.terms import Call, Input
from anygpu._runtime.device import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Buffer, Const, f32, fma, global_id, i32, mul_high, select, u32
from anygpu.lang._math import sin_cos_of_phase
from anygpu.nn._checking import check_floats


@dataclass(frozen=True, eq=False)
class Rotation:
    """The angles of some positions, as `rotary` computes them for `rope`."""

    # (2, *positions, channels): each channel's cosine, and the factor on its partner.
    _table: Array
    _interleaved: bool


@Kernel
def _angles(
    table: Buffer[f32],
    positions: Strided,
    turns: Buffer[u32],
    count: i32,
    pairs: i32,
    scale: f32,
    interleaved: Const[bool],
) -> None:
    pair, token = global_id(0), global_id(1)
    if pair < pairs and token < count:
        position = i32(positions.load([token], 1)[0])
        distance = u32(abs(position))
        # Whole turns overflow away, so the angle is as precise at any position.
        phase = distance * turns[pairs + pair] + mul_high(distance, turns[pair])
        sine, cosine = sin_cos_of_phase(select(position < 0, -phase, phase))
        first = token * 2 * pairs + (2 * pair if interleaved else pair)
        second = first + (1 if interleaved else pairs)
        table[first], table[second] = scale * cosine, scale * cosine
        partners = count * 2 * pairs
        table[partners + first], table[partners + second] = -scale * sine, scale * sine


@functools.lru_cache(maxsize=32)
def _turns(frequencies: tuple[float, ...], device: Device) -> Array:
    """Turns per position, as the low words and then the high words of 64-bit fractions."""
    fixed = [round(frequency / math.tau * 2**64) % 2**64 for frequency in frequencies]
    return upload(np.array(fixed, np.uint64).view(np.uint32).reshape(-1, 2).T, device)


def rotary(
    positions: Array, frequencies: Any, *, interleaved: bool = False, scale: float = 1.0
) -> Rotation:
    """The rotation of each position, given each pair of channels' radians per position.

    A pair is channels (2i, 2i + 1) if `interleaved`, and else (i, i + pairs).
    """
    if not isinstance(positions, Array) or positions.dtype.kind not in "iu":
        raise TypeError("rotary: positions must be an anygpu array of integers")
    rates = np.asarray(frequencies, np.float64)
    if rates.ndim != 1 or not rates.size or not np.isfinite(rates).all():
        raise ValueError(f"rotary: frequencies must be a row of finite numbers, not {rates!r}")
    device, count, pairs = positions.device, positions.size, rates.size
    table = allocate((2, *positions.shape, 2 * pairs), dtypes.float32, device)
    flat, turns = hooks.strided(positions.reshape(-1)), _turns(tuple(rates.tolist()), device)
    launch(_angles(table, flat, turns, count, pairs, scale, interleaved, threads=(pairs, count)))
    return Rotation(table, interleaved)


def _rotated(x: float, cosine: float, partner: float, sine: float) -> float:
    return fma(x, cosine, partner * sine)


def rope(x: Array, rotation: Rotation) -> Array:
    """Rotate the first channels of `x`, of shape (..., tokens, heads, channels); copy the rest."""
    check_floats("rope", x=x)
    table = rotation._table
    tokens, width = table.shape[1:-1], table.shape[-1]
    if x.ndim < len(tokens) + 2 or x.shape[-1] < width or x.shape[-2 - len(tokens) : -2] != tokens:
        raise ValueError(
            f"rope: x of shape {x.shape} does not go with positions of shape {tokens} "
            f"and {width} rotating channels"
        )
    result = allocate(x.shape, x.dtype, x.device)
    own, target, factors = x[..., :width], result[..., :width], table[..., None, :]
    partner = Input(own, swapped=True)
    if not rotation._interleaved:
        own, target, factors = (
            a.reshape(*a.shape[:-1], 2, width // 2) for a in (own, target, factors)
        )
        partner = Input(own[..., ::-1, :])
    cosine, sine = (as_term(factors[i], own.shape, dtypes.float32, x.device) for i in (0, 1))
    term = Call(_rotated, (Input(own), cosine, partner, sine), x.dtype)
    elementwise.write("rope", terms.Output(target, term))
    if width < x.shape[-1]:
        result[..., width:] = x[..., width:]
    return result
