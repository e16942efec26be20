"""`anygpu perplexity`: how well a model predicts a text."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygpu.cli import _options as options
from anygpu.cli._heading import announce
from anygpu.cli._reading import pieces_of
from anygpu.cli._terminal import note, show

_USUAL_WINDOW = 512


def perplexity(
    source: options.ModelSource,
    file: Annotated[Path, Argument(metavar="FILE", help="A text, in UTF-8 or UTF-16.")],
    device: options.DeviceName = None,
    context: Annotated[
        int | None, Option(min=2, help="The length of the pieces, each of which starts afresh.")
    ] = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    cache_type: options.CacheType = None,
    gpu_memory: options.GpuMemory = None,
    sequences: options.Sequences = None,
    lora: options.Lora = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure a model's perplexity on a text. It goes in pieces of 512 tokens, or of --context."""
    from anygpu import llm
    from anygpu.llm._perplexity import perplexity

    with file.open("rb") as stream:
        text = "".join(pieces_of(stream, file))
    rest = quantize, precision, cache_type, gpu_memory
    model = llm.load(source, device, context, *rest, sequences=sequences, lora=lora)
    window = context or min(model.context, _USUAL_WINDOW)
    announce(model)

    def report(done: int, total: int) -> None:
        if sys.stderr.isatty():
            note(f"{done:,} of {total:,} tokens", end="\r" if done < total else "\n")

    value, error, tokens = perplexity(model, text, window, report)
    if as_json:
        found = {"perplexity": value, "standard_error": error, "tokens": tokens, "context": window}
        show(json.dumps(found, indent=2) + "\n")
    else:
        show(f"perplexity {value:.4f} ± {error:.4f} over {tokens:,} tokens, context {window:,}\n")
