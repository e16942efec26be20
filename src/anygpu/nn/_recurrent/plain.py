"""Plain definitions of the recurrent layers, a token at a time, for float64 and gradients."""

from __future__ import annotations

from collections.abc import Callable

from anygpu._core.array import Array
from anygpu._numpy.elementary import exp
from anygpu._numpy.joining import concat, repeat, stack, tile
from anygpu._ops.map.creation import empty
from anygpu.nn._plain import softplus, wide
from anygpu.nn._recurrent.recurrence import check_snapshots

Step = Callable[..., tuple[Array, Array]]  # from a state and a token's inputs to both results


def _outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[..., None, :]).sum(-1)


def recur(
    name: str, step: Step, state: Array, values: Array, inputs: list[Array], snapshots: int = 1
) -> tuple[Array, Array]:
    """As the kernels' `recur`. The outputs have the shape and dtype of `values`."""
    check_snapshots(name, snapshots)
    history, inputs = [wide(state)] * snapshots, [wide(x) for x in inputs]
    outputs = [empty(values[:, :0].shape, values.dtype, device=values.device)]
    for token in range(values.shape[1]):
        new, y = step(history[0], *(x[:, token] for x in inputs))
        history = [new, *history[:-1]]
        outputs.append(y[:, None].astype(values.dtype, copy=False))
    return concat(outputs, 1), stack(history)


def ssm_scan(
    state: Array, x: Array, dt: Array, a: Array, b: Array, c: Array, sharing: int, snapshots: int
) -> tuple[Array, Array]:
    def step(s: Array, x: Array, dt: Array, b: Array, c: Array) -> tuple[Array, Array]:
        delta = softplus(dt)[..., None]
        s = s * exp(delta * a)[:, :, None] + _outer(delta * x, b)
        return s, _times(s, c)

    inputs = [x, dt, repeat(b, sharing, axis=2), repeat(c, sharing, axis=2)]
    return recur("ssm_scan", step, state, x, inputs, snapshots)


def _delta_step(
    s: Array, q: Array, k: Array, v: Array, g: Array, beta: Array
) -> tuple[Array, Array]:
    s = s * exp(g)[:, :, None]
    s = s + _outer(beta * (v - _times(s, k)), k)
    return s, _times(s, q) * max(q.shape[-1], 1) ** -0.5


def gated_delta_net(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, snapshots: int, grouped: bool
) -> tuple[Array, Array]:
    def for_each_head(x: Array) -> Array:
        x, sharing = repeat(x, len(v) // max(len(x), 1), axis=0), v.shape[2] // max(x.shape[2], 1)
        return repeat(x, sharing, axis=2) if grouped else tile(x, (sharing, 1))

    inputs = [for_each_head(q), for_each_head(k), v, g, beta]
    return recur("gated_delta_net", _delta_step, state, v, inputs, snapshots)


def gated_linear_step(scale: float, bonus: Array | None = None) -> Step:
    """With a `bonus`, RWKV-6's."""

    def step(s: Array, k: Array, v: Array, q: Array, w: Array) -> tuple[Array, Array]:
        new = w[..., None] * s + _outer(k, v)
        read = new if bonus is None else s + _outer(bonus * k, v)
        return new, _times(read.mT, q) * scale

    return step


def rwkv7_step(
    s: Array, r: Array, w: Array, k: Array, v: Array, a: Array, b: Array
) -> tuple[Array, Array]:
    s = s * w[:, :, None] + _outer(_times(s, a), b) + _outer(v, k)
    return s, _times(s, r)


def ssm_conv(x: Array, weight: Array, tokens: int) -> Array:
    terms = [wide(x)[..., j : j + tokens].mT * weight[:, j] for j in range(weight.shape[1])]
    return sum(terms[1:], terms[0]).astype(x.dtype, copy=False)
