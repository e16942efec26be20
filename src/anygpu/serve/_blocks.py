"""A reply as a series of blocks, which is how /v1/messages and /v1/responses give it."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from anygpu.llm import Piece, ToolCall

Kind = str | ToolCall  # "reasoning", "text", or a call


class Delta(NamedTuple):
    kind: Kind
    text: str
    pieces: list[Piece]  # read since the delta before


class Blocks:
    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = pieces
        self.finish_reason: str | None = None
        self.exhausted = False  # so the block that was just read is the last

    def __iter__(self) -> Iterator[tuple[Kind, Iterator[Delta]]]:
        return groupby(self._deltas(), lambda delta: delta.kind)

    def _deltas(self) -> Iterator[Delta]:
        read, empty = [], True
        for piece in self._pieces:
            self.finish_reason = piece.finish_reason
            read.append(piece)
            texts = ("reasoning", piece.reasoning), ("text", piece.text)
            parts: list[tuple[Kind, str]] = [part for part in texts if part[1]]
            for kind, text in [*parts, *((call, "") for call in piece.tool_calls)]:
                yield Delta(kind, text, read)
                read, empty = [], False
        if empty:
            yield Delta("text", "", read)
        self.exhausted = True
