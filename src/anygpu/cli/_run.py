"""`anygpu run`: one reply, or a chat."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from anygpu.cli import _options as options
from anygpu.cli._profiling import check_destination, profiled
from anygpu.cli._reading import lines_of
from anygpu.cli._terminal import note, show

if TYPE_CHECKING:
    from anygpu.llm import Model, Reply


def run(
    source: options.ModelSource,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="[PROMPT]",
            help="In quotes, and after -- if it starts with a dash. Without one, a chat starts.",
        ),
    ] = None,
    device: options.DeviceName = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="For each reply. By default, until it ends.")
    ] = None,
    temperature: Annotated[float | None, options.TEMPERATURE] = None,
    top_k: Annotated[int | None, options.TOP_K] = None,
    top_p: Annotated[float | None, options.TOP_P] = None,
    min_p: Annotated[float | None, options.MIN_P] = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = 0.0,
    frequency_penalty: options.FrequencyPenalty = 0.0,
    stop: options.Stop = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeatable.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    context: options.Context = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    cache_type: options.CacheType = None,
    gpu_memory: options.GpuMemory = None,
    sequences: options.Sequences = None,
    profile: options.Profile = None,
) -> None:
    """Answer a prompt, or chat. The reply goes to stdout, and all else to stderr.

    Sampling follows the model's own recommendation, or else is at temperature 0.7 with min-p 0.05.
    """
    from anygpu import llm
    from anygpu.llm._options import Sampling

    check_destination(profile)
    if raw and prompt is None:
        raise ValueError("--raw continues a text, so it needs a prompt")
    if prompt is not None and prompt.encode(errors="replace").decode() != prompt:
        raise ValueError(f"the prompt has bytes that are not {sys.getfilesystemencoding()} text")
    flags: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "stop": stop,
        "seed": seed,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    Sampling(**given)  # refuses bad ones before a long download

    model = llm.load(
        source, device, context, quantize, precision, cache_type, gpu_memory, sequences=sequences
    )
    usual = {"temperature": 0.7, **(model.sampling_defaults or {"min_p": 0.05})}
    sampling: dict[str, Any] = usual | given | {"max_tokens": max_tokens}
    _ = model._requests  # an embedding model refuses here
    if model.tokenizer is None:
        raise ValueError(f"{model.name} has no tokenizer, so it cannot read text")
    if not raw and not model.tokenizer.has_chat_template:
        raise ValueError(f"{model.name} has no chat template; continue a prompt with --raw")
    place = f"{model.device} ({model.device.adapter.description})"
    heading = f"{model.name} on {place}, context {model.context:,}"
    if prompt is None:
        note(heading)
        with profiled(profile):
            _chat(model, sampling)
        return
    messages = [{"role": "user", "content": prompt}]
    pieces = model.generate(prompt, **sampling) if raw else model.chat(messages, **sampling)
    note(heading)
    with profiled(profile):
        _show_reply(pieces, [], max_tokens)


def _show_reply(pieces: Reply, texts: list[str], max_tokens: int | None) -> None:
    """The texts are added to `texts`, where they outlast an interruption."""
    started = first = last = time.perf_counter()
    ending, reasoning = "", False
    try:
        with contextlib.closing(pieces):
            for piece in pieces:
                last = time.perf_counter()
                first = first if texts else last
                texts.append(piece.text)
                if piece.reasoning:
                    show(piece.reasoning, aside=True)
                    reasoning = True
                if piece.text and reasoning:
                    note("")
                    reasoning = False
                show(piece.text)
                if piece.finish_reason == "length":
                    limit = "--max-tokens" if len(texts) == max_tokens else "the end of the context"
                    ending = f"; stopped by {limit}"
    except KeyboardInterrupt:
        ending = "; interrupted"
        raise
    finally:
        if texts:
            show("\n")
            speed = (
                f", then {(len(texts) - 1) / (last - first):.1f} a second" if last > first else ""
            )
            count = f"{len(texts)} token{'s' * (len(texts) > 1)}"
            note(f"[{count}: the first in {first - started:.2f} s{speed}{ending}]")


def _chat(model: Model, sampling: dict[str, Any]) -> None:
    from anygpu.llm import ModelError

    messages: list[dict[str, str]] = []
    interactive = sys.stdin.isatty()
    lines = _typed_lines() if interactive else lines_of(cast(Any, sys.stdin.buffer), "stdin")
    if interactive:
        note("Ctrl-C stops a reply, /clear starts afresh, and /exit leaves.")
    while True:
        # While the user types, there is time to compile for prompts of any length.
        with model._requests.warming_up() if interactive else contextlib.nullcontext():
            line = next(lines, "/exit").strip()
        if line == "/exit":
            return
        if line == "/clear":
            messages.clear()
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            texts: list[str] = []
            try:
                _show_reply(model.chat(asked, **sampling), texts, sampling["max_tokens"])
            except (KeyboardInterrupt, ModelError) as error:
                if not interactive:
                    raise
                if isinstance(error, ModelError):
                    note(f"anygpu: {error} (/clear forgets the conversation)")
            if texts:
                messages = [*asked, {"role": "assistant", "content": "".join(texts)}]


def _typed_lines() -> Iterator[str]:
    if not sys.stdout.isatty():  # `input` would write its prompt among the replies
        while True:
            note("> ", end="")
            yield sys.stdin.readline() or "/exit"
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    note("")
