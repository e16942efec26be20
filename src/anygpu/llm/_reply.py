"""A reply as its reader sees it: pieces of text, and why they ended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from anygpu.llm._chat.calls import ToolCall
from anygpu.llm._engine.choosing import Choice
from anygpu.llm._engine.request import Request
from anygpu.llm._engine.requests import Requests
from anygpu.llm._text.decoding import TextStream


@dataclass(frozen=True, slots=True)
class Piece:
    """One generated token, and the text that it completes, which may be empty.

    Only the last piece has a `finish_reason`: "stop" for an end token or a stop string, neither of
    which is part of the text, or "length" if `max_tokens` or the context ran out. If `logprobs` was
    given, `logprob` is the token's, and `top_logprobs` has the likeliest tokens with theirs.

    In a chat, `text` is the answer alone. What the model thinks first is in `reasoning`, and each
    call is in the `tool_calls` of the piece that completes it; "stop" is then "tool_calls".
    """

    token: int
    text: str
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Stops:
    """Holds back text for as long as it may be the start of a stop string.

    The first `unchecked` pieces pass as they are.
    """

    def __init__(self, stops: Sequence[str], unchecked: int = 0) -> None:
        self._stops, self._unchecked = stops, unchecked
        self.held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """What can be shown. The stop that ends first wins, however the text is cut into pieces."""
        if self._unchecked > 0:
            self._unchecked -= 1
            return text
        text = self.held + text
        hits = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if hits:
            _, start, self.found = min(hits)
            self.held = ""
            return text[:start]
        starts = (at for at in range(len(text)) if self._begins_a_stop(text[at:]))
        start = next(starts, len(text)) if self._stops else len(text)
        self.held = text[start:]
        return text[:start]

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class Reply(Iterator[Piece]):
    """An iterator of pieces, from `Model.generate` or `Model.chat`.

    It starts when it is first read. From then on it shares the model's steps with other replies,
    and runs at most a few dozen tokens ahead of its reader.
    """

    __slots__ = ("__del__", "__dict__", "__weakref__")

    def __init__(
        self, requests: Requests, request: Request, stream: TextStream | None, stops: Stops
    ) -> None:
        self._requests, self._request, self._stream = requests, request, stream
        self._stops = stops
        self._count = 0
        self._started = self._closed = False
        # In C, where Ctrl-C is not swallowed. It takes no lock, since its thread may hold one.
        self.__del__ = partial(setattr, request, "done", True)

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt."""
        return self._request.prompt_length

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt was found in the cache; 0 before the first piece."""
        return self._request.reused or 0

    @property
    def generated_tokens(self) -> int:
        """The pieces read so far."""
        return self._count

    @property
    def drafted_tokens(self) -> int:
        """How many tokens speculative decoding has proposed."""
        return self._request.drafted

    @property
    def accepted_tokens(self) -> int:
        """How many of the drafted tokens the model chose too. Each saved a step."""
        return self._request.accepted

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply, if any did."""
        return self._stops.found

    def __next__(self) -> Piece:
        try:
            if not (self._started or self._closed):
                self._started = True
                self._requests.submit(self._request)
            choice = None if self._closed else self._requests.next_choice(self._request)
            if choice is None or self._closed:
                raise StopIteration
            return self._piece(choice)
        except BaseException:
            self.close()
            raise

    def _piece(self, choice: Choice) -> Piece:
        request, stream, stops = self._request, self._stream, self._stops
        self._count += 1
        ends = choice.token in request.end_ids
        last = ends or request.prompt_length + self._count == request.limit
        text = stream.push(choice.token) if stream and not ends else ""
        text = stops.push(text + stream.finish() if stream and last else text)
        reason: Literal["stop", "length"] | None = None
        if last or stops.found is not None:
            text += stops.held
            reason = "stop" if ends or stops.found is not None else "length"
            self.close()
        return Piece(choice.token, text, reason, choice.logprob, choice.alternatives)

    def close(self) -> None:
        """End the reply and free its memory. Any thread may call this, even while another reads."""
        if not self._closed:
            self._closed = True
            self._requests.cancel(self._request)
