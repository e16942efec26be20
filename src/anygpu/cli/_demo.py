"""`anygpu demo`: a tour that needs no download."""

from pathlib import Path

import numpy as np

import anygpu as ag
from anygpu._runtime.backend import Kind
from anygpu._runtime.discovery import get_device
from anygpu.cli import _options as options
from anygpu.cli._terminal import show
from anygpu.lang import Buffer, f32, global_id, i32

_SHADES = " .:-=+*#%@"


def mandelbrot(steps: Buffer[i32], xs: Buffer[f32], ys: Buffer[f32], most: i32) -> None:
    column, row = global_id(0), global_id(1)
    if column < xs.size and row < ys.size:
        x, y, count = 0.0, 0.0, 0
        while count < most and x * x + y * y < 4.0:
            x, y = x * x - y * y + xs[column], 2.0 * x * y + ys[row]
            count += 1
        steps[row * xs.size + column] = count


def demo(device: options.DeviceName = None) -> None:
    """Show arrays, a kernel and a small model's speed. Needs no download."""
    place = get_device(device)
    show(f"Running on {place} ({place.adapter.description})\n")
    _arrays(place)
    _kernel(place)
    _model(place)
    show('\nNext: anygpu run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"\n')


def _arrays(device: ag.Device) -> None:
    show("\n1. Arrays: tanh(x * y + 1) * x - y on a million numbers, fused by anygpu.jit\n")
    x, y = np.random.default_rng(0).standard_normal((2, 1000, 1000), np.float32)

    @ag.jit
    def fused(x: ag.Array, y: ag.Array) -> ag.Array:
        return ag.tanh(x * y + 1) * x - y

    result = np.asarray(fused(ag.asarray(x, device=device), ag.asarray(y, device=device)))
    difference = np.abs(result - (np.tanh(x * y + 1) * x - y)).max()
    if not difference < 1e-4:
        raise ag.DeviceError(f"{device} differs from NumPy by {difference}; run `anygpu check`")
    show(f"   The largest difference from NumPy is {difference:.1e}.\n")


def _kernel(device: ag.Device) -> None:
    import inspect
    import textwrap

    show("\n2. A kernel, written in Python and compiled by anygpu.kernel\n\n")
    show(textwrap.indent(inspect.getsource(mandelbrot), "   ") + "\n")
    xs, ys = np.linspace(-2.1, 0.7, 72), np.linspace(-1.1, 1.1, 19)
    axes = [ag.asarray(values, dtype=ag.float32, device=device) for values in (xs, ys)]
    steps = ag.empty((len(ys), len(xs)), dtype=ag.int32, device=device)
    ag.kernel(mandelbrot)(steps, *axes, 3 * len(_SHADES) - 1, threads=(len(xs), len(ys)))
    for row in steps.tolist():
        show(f"   {''.join(_SHADES[count // 3] for count in row).rstrip()}\n")


def _model(device: ag.Device) -> None:
    import tempfile

    from anygpu import llm
    from anygpu.llm._speed import Stopwatch
    from anygpu.llm._synthetic import write_model
    from anygpu.nn._sampling_settings import sampling_settings

    shape = "tiny" if device.adapter.kind is Kind.SOFTWARE else "smollm2-135m"
    show(f"\n3. A language model with random Q8_0 weights, in the shape of {shape}\n")
    with tempfile.TemporaryDirectory() as folder:
        model = llm.load(write_model(Path(folder, f"{shape}.gguf"), shape, types="Q8_0"), device)
    stopwatch = Stopwatch(model, sampling_settings(), depth=0, repeats=3)
    show(f"   It reads {stopwatch.prefill(128).median:,.0f} tokens a second")
    show(f" and writes {stopwatch.decode(32).median:,.0f}.\n")
