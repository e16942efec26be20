"""A few seconds of timing that fits any GPU and needs no download. Every result is checked."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu import nn, quant
from anygpu._core.compare import nmse
from anygpu._runtime.devices import Device
from anygpu._runtime.masking import masked, turned_off
from anygpu.quant._formats import FORMATS
from anygpu.quant._samples import random_blocks

_WARM_UP_SECONDS = 0.3  # an idle GPU is slow to raise its clocks
_REPEATS = 5
_CHECKED_ROWS = 16
_FEATURES = ((), ("no-matrix",), ("no-matrix", "no-dot"))


class _Trial(NamedTuple):
    name: str
    call: Callable[[], ag.Array]  # gives a matrix
    last_rows: NDArray[Any]  # of the right result
    limit: float  # of their NMSE
    amount: float
    unit: str  # in billions a second
    uses_features: bool = True


def _trials(device: Device, side: int) -> Iterator[_Trial]:
    random, last = np.random.default_rng(0), slice(-_CHECKED_ROWS, None)

    def normal(*shape: int, dtype: Any = np.float32) -> tuple[NDArray[Any], ag.Array]:
        values = random.standard_normal(shape, np.float32).astype(dtype)
        return values, ag.asarray(values, device=device)

    x, on_device = normal(4 * side, 2 * side)
    yield _Trial("add", lambda: on_device + 1, x[last] + 1, 1e-12, 2 * x.nbytes, "GB/s", False)
    for dtype, limit in ((np.float32, 1e-11), (np.float16, 1e-6)):
        x, square = normal(side, side, dtype=dtype)
        wanted, name = x[last].astype(float) @ x, f"{square.dtype} matmul"
        call = partial(ag.matmul, square, square)
        yield _Trial(name, call, wanted, limit, 2 * side**3, "GFLOP/s", dtype is np.float16)

    # The rows of weights repeat, to keep the reference short.
    raw, shape = random_blocks(FORMATS["Q4_K"], random, 64, 2 * side), (8 * side, 2 * side)
    rows = np.asarray(quant.from_bytes(raw, "Q4_K", (64, shape[1]), device).dequantize(), float)
    weight = quant.from_bytes(np.tile(raw, (shape[0] // 64, 1)), "Q4_K", shape, device)
    for tokens, amount, unit in (
        (1, weight.nbytes, "GB/s"),
        (side // 8, 4 * side**3, "GFLOP/s"),
    ):
        x, activations = normal(tokens, shape[1])
        call = partial(nn.linear, activations, weight, precision="fast")
        wanted = np.tile(x[last] @ rows.T, shape[0] // 64)
        yield _Trial(f"Q4_K linear, {tokens} x {shape[1]}", call, wanted, 1e-4, amount, unit)

    x, heads = normal(16, side // 2, 128, dtype=np.float16)
    keys = x[-1].astype(float) / 16
    weights = np.exp(keys[last] @ keys.T)
    wanted = weights @ x[-1] / weights.sum(1, keepdims=True)
    amount = 4 * x.size * x.shape[1]
    yield _Trial(
        "float16 attention",
        lambda: nn.attention(heads, heads, heads, scale=1 / 256)[-1],
        *(wanted, 1e-5, amount, "GFLOP/s"),
    )


def _seconds(call: Callable[[], ag.Array], device: Device) -> float:
    until, times = time.perf_counter() + _WARM_UP_SECONDS, []
    while time.perf_counter() < until and not device.capabilities.simd_registers:
        call()
        device.synchronize()
    for _ in range(_REPEATS):
        with ag.profile() as profile:
            call()
        times.append(sum(event.duration for event in profile.events))
    return statistics.median(times)


def benchmark(device: Device, side: int = 2048) -> list[dict[str, Any]]:
    """Each trial with and without the device's optional hardware. A wrong result has no time."""
    variants = {masked(device.capabilities, *off).target: off for off in reversed(_FEATURES)}
    results = []
    for trial in _trials(device, side):
        for off in sorted(variants.values()) if trial.uses_features else [()]:
            with turned_off(*off):
                error = nmse(np.asarray(trial.call()[-_CHECKED_ROWS:]), trial.last_rows)
                seconds = _seconds(trial.call, device) if error <= trial.limit else None
            rate = seconds and round(trial.amount / seconds / 1e9, 1)
            row = {"name": trial.name, "options": off, "right": seconds is not None}
            results.append(row | {"seconds": seconds, "rate": rate, "unit": trial.unit})
    return results
