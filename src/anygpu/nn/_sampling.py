"""Drawing tokens from logits, in two launches and without sorting.

A row of logits is read as a matrix whose columns are "strips". The first launch finds the maximum
of each strip. In the second, one workgroup makes a few passes over the row, skipping the strips
whose maximum is too low to matter:

- top-k is a bisection for the distance below the greatest logit within which k logits lie;
- a draw is a race of exponential clocks, first between strips and then within the winner;
- top-p and min-p reject a draw that they exclude, and draw again among the likelier tokens.

Distances are never negative, so they are compared as the integers that their bits spell.
"""

from __future__ import annotations

import numpy as np

from anygpu._core.array import Array, allocate
from anygpu._core.dtypes import float32, int32
from anygpu._core.kernel import launch
from anygpu._integers import ceil_div
from anygpu._ops.subgroup_probe import ProbedKernel
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    bitcast,
    exp2,
    f32,
    global_id,
    group_id,
    helper,
    i32,
    isnan,
    local_id,
    log,
    select,
    struct,
    u32,
    unroll,
    workgroup_max,
    workgroup_min,
    workgroup_size,
    workgroup_sum,
)
from anygpu.nn._sampling_settings import (
    COUNTER,
    HUGE,
    MIN_P_REACH,
    SEED_HIGH,
    SEED_LOW,
    SETTINGS_WORDS,
    SHARPNESS,
    TOP_K,
    TOP_P,
)

NO_TOKEN = -1  # for a row with NaN or +inf in it, or with nothing but -inf

_SCRATCH_BYTES = 32  # of shared memory for each invocation, to reduce without subgroups
_STRIP = 32
_UNROLLED = 8
_LINE = 16
_NOWHERE = 2**31 - 1
_TWO, _SIXTY_FOUR, _FARTHEST = map(int, np.array([2, 64, HUGE], np.float32).view(np.int32))
_DOUBLING = 1 << 23


@struct
class _Rows:
    logits: Buffer[f32]
    peaks: Buffer[f32]
    length: i32
    strips: i32

    @helper
    def logit(self, token: int) -> float:
        """Past the row's end, a value that no draw can choose."""
        value = -HUGE
        if token < self.length:
            value = self.logits[group_id(1) * self.length + token]
        return value

    def peak_index(self, strip: int) -> int:
        return group_id(1) * self.strips + strip


@Kernel
def _strip_peaks(rows: _Rows) -> None:
    strip = global_id(0)
    if strip < rows.strips:
        peak = -HUGE
        for first in range(0, _STRIP, _UNROLLED):
            for step in unroll(_UNROLLED):
                value = rows.logit((first + step) * rows.strips + strip)
                peak = max(peak, select(isnan(value), HUGE, value))
        rows.peaks[rows.peak_index(strip)] = peak


def _distance(top: float, logit: float) -> int:
    return select(logit > -HUGE, bitcast(top - logit, i32), _NOWHERE)


def _weight(distance: int, reach: int, sharpness: float) -> float:
    return select(distance <= reach, exp2(-bitcast(distance, f32) * sharpness), 0.0)


def _mix(word: int) -> int:
    word = (word ^ word >> 16) * u32(0x85EBCA6B)
    word = (word ^ word >> 13) * u32(0xC2B2AE35)
    return word ^ word >> 16


@helper
def _speed(weight: float, key: tuple[int, int], runner: int) -> float:
    """A weight over an exponential variate: each runner is fastest in proportion to its weight."""
    chance = (f32(_mix(_mix(key[0] + u32(runner)) ^ key[1]) >> 1) + 0.5) * 2.0**-31
    # Unlikely tokens win only with a tiny variate, where a driver's logarithm is too coarse.
    series = chance * (1.0 + chance * (0.5 + chance / 3))
    return weight / select(chance < 2.0**-5, series, -log(max(1.0 - chance, 2.0**-25)))


@helper
def _tally(rows: _Rows, top: float, reach: int) -> tuple[int, int]:
    """How many of this invocation's logits are within reach of the top, and the first of them."""
    count, earliest = 0, _NOWHERE
    for base in range(0, rows.strips, workgroup_size()):
        strip = base + local_id()
        if strip < rows.strips and _distance(top, rows.peaks[rows.peak_index(strip)]) <= reach:
            for first in range(0, _STRIP, _UNROLLED):
                for step in unroll(_UNROLLED):
                    token = (first + step) * rows.strips + strip
                    inside = _distance(top, rows.logit(token)) <= reach
                    count += select(inside, 1, 0)
                    earliest = min(earliest, select(inside, token, _NOWHERE))
    return count, earliest


@helper
def _reach_of(rows: _Rows, top: float, top_k: int) -> int:
    """A distance that takes in the `top_k` greatest logits, and others only if they tie."""
    short, enough = -1, _FARTHEST
    while enough - short > 1:
        probe = short + (enough - short) // 2
        if short < _SIXTY_FOUR:  # short reaches are cheap to try, and usually enough
            probe = min(probe, max(short + _DOUBLING, _TWO))
        count = workgroup_sum(_tally(rows, top, probe)[0])
        if count >= top_k:
            enough = probe
        if count <= top_k:
            short = probe
    return enough


@helper
def _race_of_strips(
    rows: _Rows, top: float, reach: int, sharpness: float, key: tuple[int, int]
) -> tuple[float, int]:
    """The weight of all tokens within reach, and a strip drawn by its share of that."""
    total, best, winner = 0.0, 0.0, _NOWHERE
    for base in range(0, rows.strips, workgroup_size()):
        strip = base + local_id()
        if strip < rows.strips and _distance(top, rows.peaks[rows.peak_index(strip)]) <= reach:
            weight = 0.0
            for first in range(0, _STRIP, _UNROLLED):
                for step in unroll(_UNROLLED):
                    logit = rows.logit((first + step) * rows.strips + strip)
                    weight += _weight(_distance(top, logit), reach, sharpness)
            total += weight
            speed = _speed(weight, key, ~strip)
            winner = select(speed > best, strip, winner)
            best = max(best, speed)
    return workgroup_sum(total), _fastest(best, winner)


@helper
def _race_within(
    rows: _Rows, top: float, reach: int, sharpness: float, key: tuple[int, int], strip: int
) -> int:
    best, winner = 0.0, _NOWHERE
    for place in range(local_id(), _STRIP, workgroup_size()):
        token = place * rows.strips + strip
        speed = _speed(_weight(_distance(top, rows.logit(token)), reach, sharpness), key, token)
        winner = select(speed > best, token, winner)
        best = max(best, speed)
    return _fastest(best, winner)


def _fastest(speed: float, runner: int) -> int:
    return workgroup_min(select(speed == workgroup_max(speed), runner, _NOWHERE))


@helper
def _draw(rows: _Rows, top: float, settings: Buffer[i32], at: int) -> int:
    sharpness, top_p = bitcast(settings[at + SHARPNESS], f32), bitcast(settings[at + TOP_P], f32)
    reach, min_p_reach = _FARTHEST, settings[at + MIN_P_REACH]
    if 0 < settings[at + TOP_K] < rows.length:
        reach = _reach_of(rows, top, settings[at + TOP_K])
    if top_p >= 1.0:  # otherwise, what min-p drops still counts towards top-p's total
        reach = min(reach, min_p_reach)
    low, high = _mix(u32(settings[at + SEED_LOW])), u32(settings[at + SEED_HIGH])
    state = _mix(_mix(low + u32(settings[at + COUNTER])) ^ high)
    token, nucleus, passes_min_p = NO_TOKEN, 0.0, False
    while reach >= 0:
        state += u32(0x9E3779B9)
        key = (_mix(state), _mix(state ^ low) + high)
        weight, strip = _race_of_strips(rows, top, reach, sharpness, key)
        if token == NO_TOKEN:
            nucleus = top_p * weight
        if passes_min_p and weight < nucleus:  # the weight is that of all likelier tokens
            break
        token = _race_within(rows, top, reach, sharpness, key, strip)
        distance = max(_distance(top, rows.logit(token)), 0)
        passes_min_p = distance <= min_p_reach
        reach = select(top_p >= 1.0, -1, min(distance - 1, min_p_reach))
    return token


@ProbedKernel
def _choose_token(tokens: Buffer[i32], rows: _Rows, settings: Buffer[i32]) -> None:
    top = -HUGE
    for base in range(0, rows.strips, workgroup_size()):
        if base + local_id() < rows.strips:
            top = max(top, rows.peaks[rows.peak_index(base + local_id())])
    top = workgroup_max(top)
    token, at = NO_TOKEN, group_id(1) * SETTINGS_WORDS
    if abs(top) < HUGE:
        if settings[at + SHARPNESS] == 0:
            token = workgroup_min(_tally(rows, top, 0)[1])
        else:
            token = _draw(rows, top, settings, at)
    if local_id() == 0:
        tokens[group_id(1)] = token


def sample(logits: Array, settings: Array, out: Array | None = None) -> Array:
    """One int32 token for each row of float32 `logits`, or `NO_TOKEN`.

    `settings` has a row from `sampling_settings` for each. They are data, so a jitted caller
    records nothing when they change. Temperature 0 gives the first of the greatest logits.
    """
    if logits.ndim != 2 or logits.dtype != float32 or not logits.shape[1]:
        raise ValueError(f"sample takes rows of float32, not {logits.dtype} of {logits.shape}")
    (count, length), device = logits.shape, logits.device
    out = allocate((count,), int32, device) if out is None else out
    for name, array, shape in (
        ("settings", settings, (count, SETTINGS_WORDS)),
        ("out", out, (count,)),
    ):
        if array.shape != shape or array.dtype != int32 or not array._layout.is_dense:
            raise ValueError(f"sample: {name} must be a contiguous int32 array of shape {shape}")
    # An odd number of cache lines: loads stay aligned, and a strip's do not evict one another.
    strips = (ceil_div(length, _STRIP * _LINE) | 1) * _LINE
    dense = logits if logits._layout.is_dense else logits.copy()
    rows = _Rows(dense, allocate((count, strips), float32, device), length, strips)  # type: ignore[arg-type]
    if device.capabilities.simd_registers:
        narrow = wide = device.target.subgroup_size or 16
    else:
        narrow, wide = 64, min(1024, device.target.max_workgroup)
        while (
            not device.target.subgroup_size and wide * _SCRATCH_BYTES > device.target.shared_bytes
        ):
            wide //= 2
    launch(_strip_peaks(rows, groups=(ceil_div(strips, narrow), count), workgroup=narrow))
    launch(_choose_token(out, rows, settings, groups=(1, count), workgroup=wide))
    return out
