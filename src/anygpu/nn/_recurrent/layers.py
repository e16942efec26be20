"""State-space, delta-rule and RWKV layers. States are float32, unless an argument is float64."""

from __future__ import annotations

import math
from collections.abc import Callable

from anygpu._compiler.fused_io import Strided, strided
from anygpu._core.array import Array
from anygpu._ops.fast_paths import drawn, fast_path
from anygpu._ops.index.indexing import check_indices, on_device, take
from anygpu._runtime.devices import Device
from anygpu._runtime.launcher import device_of
from anygpu.nn._checking import check_floats
from anygpu.nn._plain import needs_plain
from anygpu.nn._recurrent import plain, rules
from anygpu.nn._recurrent.recurrence import Rule, recur
from anygpu.nn._shapes import match_shapes


@fast_path("recurrent layers")
def recurrence_probe(device: Device) -> Array:
    x = drawn(device, 3, 2, 64)
    return gated_linear_attn(x, x, x, x, drawn(device, 1, 2, 64, 64))[0]


def _ratio(name: str, many: int, few: int, what: str) -> int:
    if many and (not few or many % few):
        raise ValueError(f"{name}: {many} {what} cannot share {few} evenly")
    return many // few if many else 1


def _decays_by_key(name: str, role: str, decay: Array, keys: int) -> bool:
    if decay.shape[-1] not in (1, keys):
        raise ValueError(f"{name}: {role} has shape {decay.shape}, but must end in 1 or {keys}")
    return decay.shape[-1] > 1


def ssm_scan(
    state: Array,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    ids: Array | None = None,
    snapshots: int = 1,
) -> tuple[Array, Array]:
    """Mamba's scan: `δ = softplus(dt)`, `S = S * exp(δ * a) + δ * outer(x, b)` and `y = S @ c`.

    `x` is (B, T, H, P) and `dt` (B, T, H). `a` is (H, 1) in Mamba-2 and (H, N) in Mamba-1. `b` and
    `c` are (B, T, G, N), neighbouring heads sharing a group. `state` is (B, H, P, N), or a pool of
    any length from which `ids` names one for each sequence.

    Returns `y`, shaped as `x`, and states (snapshots, B, H, P, N). Slot 0 is the final state, and
    slot j the one with the last j tokens undone, or all of them if there are fewer.
    """
    name = "ssm_scan"
    n = match_shapes(
        name,
        x=(x, "B T H P"),
        dt=(dt, "B T H"),
        a=(a, "H A"),
        b=(b, "B T G N"),
        c=(c, "B T G N"),
        state=(state, "B H P N" if ids is None else "R H P N"),
    )
    options = _ratio(name, n["H"], n["G"], "heads"), _decays_by_key(name, "a", a, n["N"])
    if ids is not None:
        chosen: Array = on_device(ids, x)
        check_indices(name, chosen, n["R"])
        device_of(name, [x._storage, chosen._storage])
        if chosen.shape != (n["B"],):
            raise ValueError(f"{name}: ids has shape {chosen.shape}, not (B={n['B']},)")
        state = take(state, chosen, axis=0)
    if needs_plain(state, x, dt, a, b, c):
        return plain.ssm_scan(state, x, dt, a, b, c, options[0], snapshots)
    rule = rules.Selective(
        strided(x), strided(dt[..., None]), strided(a), strided(b), strided(c), *options
    )
    with recurrence_probe.verified(x.device):
        return recur(name, rule, state, n["T"], x.dtype, snapshots)


def gated_delta_net(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    snapshots: int = 1,
    *,
    grouped: bool = False,
) -> tuple[Array, Array]:
    """The gated delta rule: `S *= exp(g)`, `S += beta * outer(v - S @ k, k)`, `y = S @ q / √K`.

    `v` is (B, T, H, V), `g` (B, T, H, 1 or K), `beta` (B, T, H, 1) and `state` (B, H, V, K).
    `q` and `k` are (B, T, Hk, K): head h reads head `h % Hk`, or `h // (H // Hk)` if `grouped`.
    They may also have fewer sequences, each serving neighbouring ones.

    Returns `y`, shaped as `v`, and states (snapshots, B, H, V, K), as `ssm_scan` does.
    """
    name = "gated_delta_net"
    n = match_shapes(
        name,
        v=(v, "B T H V"),
        q=(q, "Bk T Hk K"),
        k=(k, "Bk T Hk K"),
        g=(g, "B T H G"),
        beta=(beta, "B T H 1"),
        state=(state, "B H V K"),
    )
    heads_per_key = _ratio(name, n["H"], n["Hk"], "heads")
    rule = rules.GatedDelta(
        strided(q),
        strided(k),
        strided(v),
        strided(g),
        strided(beta),
        max(n["K"], 1) ** -0.5,
        _ratio(name, n["B"], n["Bk"], "sequences"),
        heads_per_key if grouped else 1,
        n["Hk"],
        _decays_by_key(name, "g", g, n["K"]),
    )
    if needs_plain(q, k, v, g, beta, state):
        return plain.gated_delta_net(q, k, v, g, beta, state, snapshots, grouped)
    with recurrence_probe.verified(v.device):
        return recur(name, rule, state, n["T"], v.dtype, snapshots)


def _over_flat_tokens(
    name: str,
    make: Callable[..., Rule],
    step: plain.Step,
    state: Array,
    bonus: Array | None = None,
    **inputs: Array,
) -> tuple[Array, Array]:
    """For inputs (B * T, H, D), which `make` gets in order and as (B, T, H, D); `step` is plain."""
    described = {role: (array, "BT H D") for role, array in inputs.items()}
    if bonus is not None:
        described["u"] = (bonus, "H D")
    n = match_shapes(name, **described, state=(state, "B H D D"))
    if n["BT"] and (not n["B"] or n["BT"] % n["B"]):
        raise ValueError(f"{name}: {n['BT']} tokens do not make {n['B']} equal sequences")
    shape = n["B"], n["BT"] // (n["B"] or 1), n["H"], n["D"]
    if needs_plain(state, bonus, *inputs.values()):
        arrays = [array.reshape(shape) for array in inputs.values()]
        y, states = plain.recur(name, step, state, inputs["v"].reshape(shape), arrays)
        return y.reshape(n["BT"], n["H"] * n["D"]), states[0]
    rule = make(*(strided(array.reshape(shape)) for array in inputs.values()))
    is_rwkv7 = isinstance(rule, rules.Rwkv7)
    with recurrence_probe.verified(state.device):
        y, states = recur(
            name,
            rule,
            state,
            shape[1],
            inputs["v"].dtype,
            keys_first=not is_rwkv7,
            one_buffer=is_rwkv7,
        )
    return y.reshape(n["BT"], n["H"] * n["D"]), states[0]


def gated_linear_attn(
    k: Array, v: Array, q: Array, w: Array, state: Array, scale: float | None = None
) -> tuple[Array, Array]:
    """Gated linear attention: `S = w[:, None] * S + outer(k, v)`, then `y = scale * q @ S`.

    The inputs are (B * T, H, D), and `state` is (B, H, D, D), keys by values. `scale` is 1 / √D by
    default. Returns `y` of shape (B * T, H * D), and the final state.
    """
    check_floats("gated_linear_attn", k=k)
    factor = max(math.prod(k.shape[-1:]), 1) ** -0.5 if scale is None else scale

    def make(*arrays: Strided) -> Rule:
        keys, values, queries, decays = arrays
        return rules.GatedLinear(keys, values, queries, decays, None, factor)

    step = plain.gated_linear_step(factor)
    return _over_flat_tokens("gated_linear_attn", make, step, state, k=k, v=v, q=q, w=w)


def wkv6(k: Array, v: Array, r: Array, u: Array, w: Array, state: Array) -> tuple[Array, Array]:
    """RWKV-6: `y = r @ (S + outer(u * k, v))`, then `S = w[:, None] * S + outer(k, v)`.

    `u` is (H, D). All else is shaped as in `gated_linear_attn`.
    """

    def make(*arrays: Strided) -> Rule:
        keys, values, queries, decays = arrays
        return rules.GatedLinear(keys, values, queries, decays, strided(u), 1.0)

    step = plain.gated_linear_step(1.0, u)
    return _over_flat_tokens("wkv6", make, step, state, u, k=k, v=v, r=r, w=w)


def wkv7(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array
) -> tuple[Array, Array]:
    """RWKV-7: `S = S * w + outer(S @ a, b) + outer(v, k)`, then `y = S @ r`.

    All is shaped as in `gated_linear_attn`, but the state is values by keys.
    """
    return _over_flat_tokens(
        "wkv7", rules.Rwkv7, plain.rwkv7_step, state, r=r, w=w, k=k, v=v, a=a, b=b
    )
