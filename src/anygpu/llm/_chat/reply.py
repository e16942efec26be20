"""A reply whose pieces keep the answer, the reasoning and the tool calls apart."""

from collections.abc import Sequence
from dataclasses import replace

from anygpu.llm._chat.parsing import Builder, Parser
from anygpu.llm._engine.choosing import Choice
from anygpu.llm._engine.requests import Requests
from anygpu.llm._engine.scheduler import Request
from anygpu.llm._reply import Piece, Reply
from anygpu.llm._text import TextStream, Tokenizer


class _AnswerStream(TextStream):
    """Gives only the answer, so that stop strings apply to nothing else."""

    def __init__(self, tokenizer: Tokenizer, parser: Parser) -> None:
        controls, spelling = tokenizer._control.by_text.values(), parser.spelling
        hidden = {token.id for token in controls if token.text not in spelling}
        super().__init__(
            lambda token: b"" if token in hidden else tokenizer.token_bytes(token),
            drop_first_space=tokenizer._vocabulary.adds_space,
        )
        self._parser = parser
        self.parts: list[Builder] = []

    def push(self, token: int) -> str:
        self.parts.append(self._parser.push(super().push(token)))
        return self.parts[-1].text

    def finish(self) -> str:
        self.parts.append(self._parser.push(super().finish(), last=True))
        return self.parts[-1].text


class ParsedReply(Reply):
    def __init__(
        self,
        requests: Requests,
        request: Request,
        tokenizer: Tokenizer,
        parser: Parser,
        stops: Sequence[str],
    ) -> None:
        self._answer = _AnswerStream(tokenizer, parser)
        super().__init__(requests, request, self._answer, stops)
        self._called = False

    def _piece(self, choice: Choice) -> Piece:
        piece = super()._piece(choice)
        parts, self._answer.parts = self._answer.parts, []
        calls = tuple(call for part in parts for call in part.calls)
        self._called |= bool(calls)
        if self._called and piece.finish_reason == "stop":
            piece = replace(piece, finish_reason="tool_calls")
        return replace(piece, reasoning="".join(p.reasoning for p in parts), tool_calls=calls)
