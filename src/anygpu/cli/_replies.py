"""Replies in a terminal: streaming one, and the turns of a chat."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from anygpu.cli._reading import lines_of
from anygpu.cli._terminal import note, show

if TYPE_CHECKING:
    from anygpu.llm import Model, Reply


def show_reply(pieces: Reply, texts: list[str], max_tokens: int | None) -> None:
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


def chat(model: Model, sampling: dict[str, Any]) -> None:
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
                show_reply(model.chat(asked, **sampling), texts, sampling["max_tokens"])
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
