"""From a model's name to a model on a device."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anygpu as ag
from anygpu import Device
from anygpu._runtime.discovery import get_device
from anygpu.llm._budget import fit_context
from anygpu.llm._engine.engine import Engine
from anygpu.llm._engine.network import Precision
from anygpu.llm._families import family_of
from anygpu.llm._files import Progress, Source, open_checkpoint
from anygpu.llm._model import Model
from anygpu.llm._text import tokenizer_of
from anygpu.llm._weights import Weights

_CACHE_TYPES = {"f16": ag.float16, "f32": ag.float32}


def _choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value.lower()


def load(
    source: Source,
    device: Device | str | None = None,
    context: int | None = None,
    quantize: str | None = None,
    precision: Precision = "fast",
    cache_type: str | None = None,
    *,
    progress: Progress | bool = True,
) -> Model:
    """Load a GGUF file, a folder of safetensors files, or a model named on Hugging Face.

    `context` is the most tokens that a prompt and its reply may have together. By default it is
    the model's own limit, cut to 16,384 and to what the device's memory holds with ease.

    `quantize`, "q8_0" or "q4_0", converts each matrix that this makes smaller as it is read.

    `precision="fast"` lets matrix products round their activations, and `"exact"` keeps them in
    float32. `cache_type`, "f16" or "f32", follows the precision by default.

    `progress` is True for bars on stderr, False for none, or a function that gets a name, the
    bytes done and their total.
    """
    exact = _choice("precision", precision, ("fast", "exact")) == "exact"
    precision = "exact" if exact else "fast"
    if quantize is not None:
        quantize = _choice("quantize", quantize, ("q8_0", "q4_0")).upper()
    if cache_type is None:
        cache_type = "f32" if exact else "f16"
    cache_dtype = _CACHE_TYPES[_choice("cache_type", cache_type, _CACHE_TYPES)]
    if context is not None and operator.index(context) < 1:
        raise ValueError(f"context must be 1 or more, not {context}")
    place = get_device(device)

    checkpoint = open_checkpoint(source, progress)
    family, weights = family_of(checkpoint), Weights(checkpoint, place, quantize)
    outline = family(checkpoint, weights, precision)
    checkpoint.check_all_used()
    context = fit_context(checkpoint.name, outline, weights.nbytes, cache_dtype, place, context)
    with ThreadPoolExecutor(1) as meanwhile, _reporting(checkpoint.name, progress) as report:
        tokenizer = meanwhile.submit(tokenizer_of, checkpoint)
        weights.load(report)
    network = family(checkpoint, weights, precision)
    return Model(checkpoint, Engine(network, place, context, cache_dtype), context, tokenizer)


@contextmanager
def _reporting(name: str, progress: Progress | bool) -> Iterator[Callable[[int, int], None]]:
    if callable(progress):
        yield lambda done, total: progress(name, done, total)
    elif progress and sys.stderr is not None and sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        label = bars.TextColumn("Loading {task.description}", markup=False)
        columns, console = (label, bars.BarColumn(), bars.DownloadColumn()), Console(stderr=True)
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(name, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
    else:
        yield lambda done, total: None
