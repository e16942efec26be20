"""`anygpu tune`: find the fastest tile shapes for a model on this device."""

import os

from anygpu.cli import _options as options
from anygpu.cli._heading import announce
from anygpu.cli._terminal import show

_STEPS = ((1, 1), (16, 16), (512, 1))  # tokens and sequences: decode, a batch, and prefill


def _check_cache() -> None:
    """Elsewhere a cache that cannot be written only costs time. Here it would lose the result."""
    from anygpu._runtime import cache

    token = os.urandom(8)
    cache.store(token, "writable")
    if cache.load("writable") != token:
        raise ValueError(f"cannot keep the results in {cache.folder()}; set ANYGPU_CACHE_DIR")


def tune(
    source: options.ModelSource,
    device: options.DeviceName = None,
    context: options.Context = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    cache_type: options.CacheType = None,
    gpu_memory: options.GpuMemory = None,
    sequences: options.Sequences = None,
    lora: options.Lora = None,
) -> None:
    """Search for the model's fastest tile shapes. Later runs on this driver use them."""
    from anygpu import llm
    from anygpu._runtime.tuning import Finding, searching

    _check_cache()
    model = llm.load(
        source,
        device,
        context,
        quantize,
        precision,
        cache_type,
        gpu_memory,
        sequences=sequences,
        lora=lora,
    )
    announce(model)

    def report(found: Finding) -> None:
        times = f"{found.seconds * 1e6:,.1f} µs (default {found.default_seconds * 1e6:,.1f})"
        show(f"{found.problem}: {times} with {found.choice}\n")

    with searching(report), model._requests.alone() as engine:
        for tokens, rows in _STEPS:
            if rows <= engine.kv_budget.sequences:
                engine.step(engine.bucket(min(tokens, engine.sizes[-1]), rows))
