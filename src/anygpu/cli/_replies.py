"""Streaming a reply to a terminal."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

from anygpu.cli._terminal import note, show

if TYPE_CHECKING:
    from anygpu.llm import Reply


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
            if pieces.drafted_tokens:
                speed += f"; {pieces.accepted_tokens} of {pieces.drafted_tokens} drafted accepted"
            note(f"[{count}: the first in {first - started:.2f} s{speed}{ending}]")
