"""Recurrent layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anygpu import nn
from anygpu._checks.case import Case, Draw, Inputs, Large, Tier
from anygpu._core import dtypes


def _outer(a: Any, b: Any) -> Any:
    return a[..., None] * b[..., None, :]


def _times(state: Any, vector: Any) -> Any:
    return (state @ vector[..., None])[..., 0]


def _walk(step: Callable[..., Any], state: Any, inputs: list[Any], snapshots: int) -> Any:
    history, outputs = [state] * snapshots, []
    for token in range(inputs[0].shape[1]):
        state, y = step(state, *(array[:, token] for array in inputs))
        history = [state, *history[:-1]]
        outputs.append(y)
    return np.stack(outputs, 1), np.stack(history)


def ssm_conv(x: Any, weight: Any) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[1], -1)
    return np.einsum("bctj,cj->btc", windows, weight)


def ssm_scan(
    state: Any, x: Any, dt: Any, a: Any, b: Any, c: Any, ids: Any = None, snapshots: int = 1
) -> Any:
    def step(s: Any, x: Any, dt: Any, b: Any, c: Any) -> Any:
        delta = np.logaddexp(0, dt)[..., None]
        s = s * np.exp(delta * a)[:, :, None] + _outer(delta * x, b)
        return s, _times(s, c)

    b, c = (np.repeat(array, x.shape[2] // b.shape[2], 2) for array in (b, c))
    return _walk(step, state if ids is None else state[ids], [x, dt, b, c], snapshots)


def gated_delta_net(
    q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, snapshots: int = 1, grouped: bool = False
) -> Any:
    def step(s: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        s = s * np.exp(g)[:, :, None]
        s = s + _outer(beta * (v - _times(s, k)), k)
        return s, _times(s, q) / np.sqrt(q.shape[-1])

    def stretched(x: Any) -> Any:
        x, ratio = np.repeat(x, len(v) // len(x), 0), v.shape[2] // x.shape[2]
        return np.repeat(x, ratio, 2) if grouped else np.tile(x, (ratio, 1))

    return _walk(step, state, [stretched(q), stretched(k), v, g, beta], snapshots)


def _flat_walk(step: Callable[..., Any], state: Any, *inputs: Any) -> Any:
    y, states = _walk(step, state, [x.reshape(len(state), -1, *x.shape[1:]) for x in inputs], 1)
    return y.reshape(len(inputs[0]), -1), states[0]


def wkv6(k: Any, v: Any, r: Any, u: Any, w: Any, state: Any) -> Any:
    def step(s: Any, k: Any, v: Any, r: Any, w: Any) -> Any:
        return w[..., None] * s + _outer(k, v), _times((s + _outer(u * k, v)).mT, r)

    return _flat_walk(step, state, k, v, r, w)


def gated_linear_attn(
    k: Any, v: Any, q: Any, w: Any, state: Any, scale: float | None = None
) -> Any:
    def step(s: Any, k: Any, v: Any, q: Any, w: Any) -> Any:
        s = w[..., None] * s + _outer(k, v)
        return s, _times(s.mT, q) * (k.shape[-1] ** -0.5 if scale is None else scale)

    return _flat_walk(step, state, k, v, q, w)


def wkv7(r: Any, w: Any, k: Any, v: Any, a: Any, b: Any, state: Any) -> Any:
    def step(s: Any, r: Any, w: Any, k: Any, v: Any, a: Any, b: Any) -> Any:
        s = s * w[:, :, None] + _outer(_times(s, a), b) + _outer(v, k)
        return s, _times(s, r)

    return _flat_walk(step, state, r, w, k, v, a, b)


def ssm_inputs(b: int, t: int, h: int, p: int, groups: int, n: int, decays: int = 1) -> Inputs:
    def inputs(d: Draw) -> list[Any]:
        given = [d.normal(b, h, p, n), d.normal(b, t, h, p), d.normal(b, t, h, scale=2) - 2]
        return [*given, d.uniform(-2, -0.1, h, decays), *(d.normal(b, t, groups, n) for _ in "bc")]

    return inputs


def delta_inputs(
    b: int, t: int, h: int, values: int, key_heads: int, keys: int, decays: int = 1, shared: int = 1
) -> Inputs:
    def inputs(d: Draw) -> list[Any]:
        q, k = (d.normal(b // shared, t, key_heads, keys) for _ in "qk")
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        gates = d.uniform(-0.5, 0, b, t, h, decays), d.uniform(0, 1, b, t, h, 1)
        return [q, k, d.normal(b, t, h, values), *gates, d.normal(b, h, values, keys)]

    return inputs


def rwkv_inputs(roles: str, b: int, t: int, h: int, width: int, dtype: Any = np.float32) -> Inputs:
    def one(d: Draw, role: str) -> Any:
        if role == "w":
            return d.uniform(0.5, 0.9, b * t, h, width, dtype=dtype)
        shape = (h, width) if role == "u" else (b * t, h, width)
        return d.normal(*shape, dtype=dtype, scale=0.3 * width**-0.5 if role in "ab" else 1)

    return lambda d: [*(one(d, role) for role in roles), d.normal(b, h, width, width)]


def _case(
    reference: Callable[..., Any],
    variant: str,
    inputs: Inputs,
    tier: Tier = Tier.FULL,
    large: Large | None = None,
    limit: float = 1e-12,
    launches: int = 1,
    **options: Any,
) -> Case:
    name = reference.__name__
    calls = partial(getattr(nn, name), **options), partial(reference, **options)
    return Case(
        name, variant, inputs, *calls, limit=limit, tier=tier, launches=launches, large=large
    )


def _silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def _pooled(d: Draw) -> list[Any]:
    _, *rest = ssm_inputs(3, 2, 2, 4, 1, 16)(d)
    return [d.normal(5, 2, 4, 16), *rest, np.array([4, 0, 4], np.int32)]


def _tiny_steps(d: Draw) -> list[Any]:
    state, x, dt, *rest = ssm_inputs(1, 3, 2, 4, 1, 16)(d)
    return [state * 0, x, dt - 9, *rest]


_STATE = 4 * 32 * 128 * 128  # bytes, of 32 heads of 128 by 128
_CONVOLVED = 8 * 8192 * 8192

CASES = [
    _case(ssm_conv, "one token", lambda d: (d.normal(2, 36, 4), d.normal(36, 4)), Tier.DEFAULT),
    _case(
        ssm_conv,
        "a prompt",
        lambda d: (d.normal(2, 36, 42), d.normal(36, 3)),
        large=Large(lambda d: (d.normal(2, 8192, 4099), d.normal(8192, 4)), _CONVOLVED),
    ),
    Case(
        "fusion",
        "silu(ssm_conv + bias), channels last",
        lambda d: (d.normal(2, 15, 37), d.normal(37, 4), d.normal(37)),
        lambda x, w, bias: nn.silu(nn.ssm_conv(x.mT, w) + bias),
        lambda x, w, bias: _silu(ssm_conv(x.mT, w) + bias),
        launches=1,
        tier=Tier.FULL,
        large=Large(
            lambda d: (d.normal(2, 4099, 8192), d.normal(8192, 4), d.normal(8192)), _CONVOLVED
        ),
    ),
    Case(
        "fusion",
        "silu(ssm_conv)",
        lambda d: (d.normal(2, 20, 43), d.normal(20, 4)),
        lambda x, w: nn.silu(nn.ssm_conv(x, w)),
        lambda x, w: _silu(ssm_conv(x, w)),
        launches=1,
        tier=Tier.FULL,
    ),
    _case(ssm_scan, "Mamba-2, snapshots", ssm_inputs(2, 5, 4, 3, 2, 16), Tier.DEFAULT, snapshots=3),
    _case(
        ssm_scan,
        "Mamba-2, wide",
        ssm_inputs(1, 3, 2, 64, 1, 128),
        large=Large(ssm_inputs(1, 512, 64, 64, 1, 128), 2 * _STATE + 2**24, 5 * 512 * _STATE // 4),
    ),
    _case(ssm_scan, "Mamba-1", ssm_inputs(2, 5, 37, 1, 1, 16, decays=16)),
    _case(ssm_scan, "from a pool", _pooled, launches=2),
    _case(ssm_scan, "tiny steps", _tiny_steps, limit=1e-11),
    _case(
        gated_delta_net, "tiled heads", delta_inputs(2, 5, 4, 3, 2, 16), Tier.DEFAULT, snapshots=2
    ),
    _case(gated_delta_net, "vector gate, odd width", delta_inputs(2, 5, 2, 6, 2, 37, decays=37)),
    _case(gated_delta_net, "grouped", delta_inputs(4, 3, 4, 4, 2, 20, shared=2), grouped=True),
    _case(
        gated_delta_net, "more snapshots than tokens", delta_inputs(2, 2, 4, 3, 2, 16), snapshots=4
    ),
    _case(
        gated_delta_net,
        "several launches",
        delta_inputs(1, 4100, 1, 3, 1, 16),
        launches=2,
        snapshots=9,
    ),
    _case(
        gated_delta_net,
        "a prompt",
        delta_inputs(1, 9, 2, 128, 1, 128),
        large=Large(
            delta_inputs(1, 512, 32, 128, 16, 128), 2 * _STATE + 3 * 2**23, 7 * 512 * _STATE // 4
        ),
    ),
    _case(
        gated_delta_net,
        "one token",
        delta_inputs(3, 1, 2, 128, 1, 128),
        large=Large(delta_inputs(128, 1, 32, 128, 16, 128), 256 * _STATE),
    ),
    _case(wkv6, "narrow", rwkv_inputs("kvruw", 2, 5, 3, 7), Tier.DEFAULT),
    _case(
        wkv6,
        "64 wide",
        rwkv_inputs("kvruw", 2, 3, 2, 64),
        large=Large(rwkv_inputs("kvruw", 256, 1, 64, 64), 256 * _STATE),
    ),
    _case(gated_linear_attn, "narrow", rwkv_inputs("kvqw", 2, 5, 3, 7), Tier.DEFAULT),
    _case(
        gated_linear_attn,
        "scaled, bf16",
        rwkv_inputs("kvqw", 1, 5, 2, 64, dtypes.bfloat16),
        limit=1e-6,
        scale=0.3,
    ),
    _case(wkv7, "narrow", rwkv_inputs("rwkvab", 2, 5, 3, 7), Tier.DEFAULT),
    _case(
        wkv7,
        "64 wide",
        rwkv_inputs("rwkvab", 2, 3, 2, 64),
        large=Large(rwkv_inputs("rwkvab", 256, 1, 64, 64), 256 * _STATE),
    ),
]
