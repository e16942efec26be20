"""Hyper-connections: a residual of several streams, mixed around each sub-layer."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from anygpu._compiler import fused_io
from anygpu._compiler.fused_io import Reader, Strided, Writer
from anygpu._compiler.splitting import batches
from anygpu._compiler.terms import Call, Output
from anygpu._core import dtypes
from anygpu._core.array import Array, allocate
from anygpu._core.kernel import launch
from anygpu._core.operator import apply
from anygpu._ops.index.producing import Operand, Produced, Run, Source
from anygpu._ops.map.creation import as_term, assign
from anygpu._ops.reduce.reducing import fold_of
from anygpu._ops.reduce.reduction import reduce_into
from anygpu._ops.rows import row_reader, row_writer
from anygpu._ops.sizing import simd_lanes
from anygpu._runtime.launcher import Kernel
from anygpu.lang import Const, Vector, exp, f32, global_id, i32, struct, unroll
from anygpu.nn import _plain
from anygpu.nn._shapes import match_shapes

_MOST_STREAMS = 8
_MOST_ITERATIONS = 1000


def _gated(x: float, gate: float, scale: float) -> float:
    return scale * x / (1.0 + exp(-gate))


def _weighted(x: float, weight: float, scale: float) -> float:
    return x * (weight * scale)


def hc_pre(x: Array, weight: Array, *, gated: bool = False, scale: float = 1.0) -> Array:
    """A sub-layer's input (T, D): `scale` times the weighted sum of the streams `x` (T, n, D).

    `weight` is (T, n). If `gated` it is (T, n, D), and its sigmoid does the weighting.
    """
    n = match_shapes("hc_pre", x=(x, "T n D"), weight=(weight, "T n D" if gated else "T n"))
    if _plain.needs_plain(x, weight):
        return _plain.hc_pre(x, weight, gated, scale)
    result = allocate((n["T"], 1, n["D"]), x.dtype, x.device)
    if x.size:
        values = x, weight if gated else weight[..., None], float(scale)
        parts = tuple(as_term(value, x.shape, dtypes.float32, x.device) for value in values)
        term = Call(_gated if gated else _weighted, parts, dtypes.float32)
        reduce_into(result, fold_of("sum", dtypes.float32), term, x.shape, (1,))
    else:
        assign(result, 0.0)
    return result.reshape(n["T"], n["D"])


def _check_streams(name: str, streams: int) -> None:
    if not 1 <= streams <= _MOST_STREAMS:
        raise ValueError(f"{name} takes 1 to {_MOST_STREAMS} streams, not {streams}")


@Kernel
def _sinkhorn(
    out: Writer,
    mix: Reader,
    scale: Strided,
    base: Strided,
    eps: f32,
    iterations: i32,
    tokens: i32,
    n: Const[int],
) -> None:
    """A token's whole matrix fits in one invocation's registers."""

    def columns_divided(rows: list[Any]) -> list[Any]:
        factors = 1.0 / (sum(rows) + eps)
        return [row * factors for row in rows]

    def softmax(first: int) -> Any:
        places = [first + j for j in range(n)]
        row = Vector([mix.load(token, j)[0] for j in places]) * scale.load([2], 1)[0]
        row += Vector([base.load([j], 1)[0] for j in places])
        powers = exp(row - max(row))
        return powers / sum(powers)

    token = global_id()
    if token < tokens:
        rows = columns_divided([softmax((2 + i) * n) + eps for i in range(n)])
        for _ in range(1, iterations):
            rows = columns_divided([row * (1.0 / (sum(row) + eps)) for row in rows])
        flat, run = [value for row in rows for value in row], math.gcd(n * n, fused_io.WIDEST)
        for start in unroll(0, n * n, run):
            out.store(token, start, Vector(flat[start : start + run]))


def hc_comb(
    mix: Array, scale: Array, base: Array, eps: float = 1e-6, iterations: int = 20
) -> Array:
    """Nearly doubly stochastic matrices (T, n, n) that mix streams, sources by destinations.

    `mix` is (T, 2n + n²), `scale` (3,) and `base` (2n + n²,). The last n² columns of
    `scale[2] * mix + base` pass a softmax by rows, gain `eps`, and go through Sinkhorn's iteration.
    """
    sizes = match_shapes("hc_comb", mix=(mix, "T M"), scale=(scale, "S"), base=(base, "M"))
    n, tokens = math.isqrt(sizes["M"] + 1) - 1, sizes["T"]
    if n * (n + 2) != sizes["M"] or scale.shape != (3,):
        raise ValueError(
            f"hc_comb: mix {mix.shape} and scale {scale.shape} are not (T, 2n + n²) and (3,)"
        )
    _check_streams("hc_comb", n)
    if not eps >= 0 or not isinstance(iterations, int) or not 1 <= iterations <= _MOST_ITERATIONS:
        raise ValueError(
            f"hc_comb takes eps from 0 and 1 to {_MOST_ITERATIONS} iterations, "
            f"not {eps} and {iterations!r}"
        )
    if _plain.needs_plain(mix, scale, base):
        return _plain.hc_comb(mix, scale, base, eps, iterations, n)
    result = allocate((tokens, n * n), mix.dtype, mix.device)
    for out, part in batches([result, mix], [1]) if tokens else ():
        arrays = row_writer(out), row_reader(part), fused_io.strided(scale), fused_io.strided(base)
        grid = {"threads": len(out), "workgroup": simd_lanes(mix.device) or 64}
        launch(
            _sinkhorn(*arrays, eps, iterations, len(out), n, **grid, work=8 * out.size * iterations)
        )
    return result.reshape(tokens, n, n)


@struct
class _Folded(Source):
    """One block is all streams of a token, so that each input is read once."""

    streams: Const[int]
    y: Reader
    x: Reader
    post: Reader
    comb: Reader | None = None

    def block(self, row: int, run: Run) -> list[Vector[Any]]:
        token, streams = row // self.streams, range(self.streams)
        y = self.y.load(token, run.column, run.width)
        old = [self.x.load(row + s, run.column, run.width) for s in streams]
        new = [y * self.post.load(token, d)[0] for d in streams]
        if self.comb is None:
            return list(map(operator.add, new, old))
        for s in streams:
            new = [new[d] + old[s] * self.comb.load(row + s, d)[0] for d in streams]
        return new


def hc_post(y: Array, x: Array, post: Array, comb: Array | None = None) -> Array:
    """The new streams: `post[t, d] * y[t]`, plus the streams `x` (T, n, D) mixed by `comb`.

    `y` is (T, D), `post` (T, n), and `comb` (T, n, n) or None for no mixing. Under `jit`, a gate on
    `post` such as `2 * sigmoid(post / n)` takes no further launch.
    """
    mixing = {} if comb is None else {"comb": (comb, "T n n")}
    n = match_shapes("hc_post", x=(x, "T n D"), y=(y, "T D"), post=(post, "T n"), **mixing)
    _check_streams("hc_post", n["n"])
    if _plain.needs_plain(y, x, post, comb):
        return _plain.hc_post(y, x, post, comb)
    result = allocate(x.shape, x.dtype, x.device)
    arrays = [result, y, x, post, *([] if comb is None else [comb])]
    for out, *parts in batches(arrays, [1, 2]) if x.size else ():
        inputs = tuple(Operand.of(part, fuses=i < 3) for i, part in enumerate(parts))
        apply(
            Produced(Output.plain(out), functools.partial(_Folded, n["n"]), inputs, n["D"], n["n"])
        )
    return result
