"""A gated delta net's whole step for one token, as one launch in place of four."""

from __future__ import annotations

import math
from dataclasses import replace

from anygpu._compiler.fused_io import Strided
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import Kernel
from anygpu.lang import (
    Buffer,
    Const,
    Vector,
    barrier,
    exp,
    f32,
    group_id,
    i32,
    local_id,
    rsqrt,
    select,
    shared,
    unroll,
    workgroup_size,
    workgroup_sum,
)
from anygpu.nn._recurrent.recurrence import Place, Tiling, choose_tiling, restore, save
from anygpu.nn._recurrent.segments import Filter, remember

LENGTH_EPS = 1e-6  # under the root, when queries and keys are brought to unit length
_THREADS, _MOST_IN_REGISTERS = 512, 64


def one_workgroup_tiling(device: Device, heads: int, values: int, keys: int) -> Tiling | None:
    """If a head's state fits in the registers of one workgroup."""
    tiling, target = choose_tiling(device, (1, heads, values, keys), False), device.target
    teams = math.gcd(values, min(_THREADS, target.max_workgroup) // tiling.team)
    rows, threads = values // teams, teams * tiling.team
    # A team that is wider than a subgroup adds up its sums in shared memory.
    sums = 0 if tiling.team <= (target.subgroup_size or 0) and threads >= 128 else 3 + 2 * rows
    if (
        device.capabilities.simd_registers
        or tiling.ragged
        or rows * keys > _MOST_IN_REGISTERS * tiling.team
        or 4 * ((sums + 1) * threads + 2 * keys + values) > target.shared_bytes
    ):
        return None
    return replace(tiling, rows=rows)


@Kernel
def delta_step(
    out: Buffer[f32],
    states: Strided,
    runs: Buffer[i32],
    filter: Filter,
    history_layout: tuple[i32, ...],  # its origin and strides in the buffer of `states`
    decays: Strided,
    betas: Strided,
    gates: Strided,
    tiling: Tiling,
    key_heads: i32,
    eps: f32,
    keys: Const[int],
    values: Const[int],
    grouped: Const[bool],
) -> None:
    """A workgroup has a head of a sequence. Heads that share keys each have their own history."""
    head, token, thread, sharing = group_id(0), group_id(1), local_id(), tiling.heads // key_heads
    key_head = head // sharing if grouped else head % key_heads
    copy = head % sharing if grouped else head // key_heads
    history = Strided(states.data, history_layout[0], history_layout[1:], True, 1)
    _, _, source, target = runs.load(4 * token, 4)
    place = Place(tiling, source, head, thread // tiling.team * tiling.rows)
    own_values = [token, head, place.value]
    gate, beta = Vector(gates.load(own_values, tiling.rows)), betas.load([token, head], 1)[0]
    decay, state = decays.load([token, head], 1)[0], restore(states, place)

    count = 2 * keys + values
    qkv = shared(f32, count)
    for start in unroll(0, count, workgroup_size()):
        at = start + thread
        if at < count:
            is_value = at >= 2 * keys
            of_key = (at // keys * key_heads + key_head) * keys + at % keys
            channel = select(is_value, (key_heads - 1) * 2 * keys + head * values + at, of_key)
            own = select(is_value, 0, copy)
            window = [*filter.past(history, source, own, channel), filter.input(token, channel)]
            qkv[at] = filter.output(channel, window)[0]
            remember(history, target, own, channel, window[1:])
    barrier()

    channels = [start + i for start in tiling.starts() for i in range(tiling.width)]
    q, k = (Vector(qkv[first + channel] for channel in channels) for first in (0, keys))
    v = Vector(qkv[2 * keys + place.value + i] for i in range(tiling.rows))
    # All sums at once: the new state times q follows from the old one's.
    pairs = [(q, q), (k, k), (q, k), *((row, x) for x in (k, q) for row in state)]
    sums = list(workgroup_sum(Vector(sum(a * b) for a, b in pairs), tiling.team))
    q_factor, k_factor = rsqrt((sums[0] + LENGTH_EPS) * keys), rsqrt(sums[1] + LENGTH_EPS)
    recalled, seen = Vector(sums[3 : 3 + tiling.rows]), Vector(sums[3 + tiling.rows :])
    kept = exp(decay)
    change = (v - recalled * (kept * k_factor)) * (beta * k_factor)
    state = [row * kept + k * amount for row, amount in zip(state, change, strict=True)]
    save(states, [target, head], place, state)

    y, is_first = (seen * kept + change * sums[2]) * q_factor, thread % tiling.team == 0
    factor = rsqrt(workgroup_sum(select(is_first, sum(y * y), 0.0)) / values + eps)
    if is_first:
        for i in unroll(tiling.rows):
            out[(token * tiling.heads + head) * values + place.value + i] = y[i] * factor * gate[i]
