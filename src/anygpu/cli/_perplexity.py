"""`anygpu perplexity`: how well a model predicts a text."""

import codecs
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygpu.cli import _options as options
from anygpu.cli._terminal import note, show

_USUAL_WINDOW = 512


def _read(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: see byte {error.start:,}") from None


def perplexity(
    source: options.ModelSource,
    file: Annotated[Path, Argument(metavar="FILE", help="A text.")],
    device: options.DeviceName = None,
    context: Annotated[
        int | None, Option(min=2, help="The length of the pieces, each of which starts afresh.")
    ] = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    cache_type: options.CacheType = None,
    gpu_memory: options.GpuMemory = None,
    sequences: options.Sequences = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure perplexity on a text, in pieces of 512 tokens unless --context says otherwise."""
    from anygpu import llm
    from anygpu.llm._perplexity import perplexity

    text = _read(file)
    rest = quantize, precision, cache_type, gpu_memory
    model = llm.load(source, device, context, *rest, sequences=sequences)
    window = context or min(model.context, _USUAL_WINDOW)
    note(f"{model.name} on {model.device} ({model.device.adapter.description})")

    def report(done: int, total: int) -> None:
        if sys.stderr.isatty():
            note(f"{done:,} of {total:,} tokens", end="\r" if done < total else "\n")

    value, error, tokens = perplexity(model, text, window, report)
    if as_json:
        found = {"perplexity": value, "standard_error": error, "tokens": tokens, "context": window}
        show(json.dumps(found, indent=2) + "\n")
    else:
        show(f"perplexity {value:.4f} ± {error:.4f} over {tokens:,} tokens, context {window:,}\n")
