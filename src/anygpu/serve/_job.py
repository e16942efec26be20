"""One request's use of the model, as a route sees it. Routes run on worker threads."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from anygpu.llm import Model, Piece, Reply
from anygpu.serve._errors import ApiError
from anygpu.serve._metrics import Metrics

Json = dict[str, Any]
Result = Json | Iterator[Json | str]
"""A whole body, or the events of a stream."""


class Job:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self.model, self._metrics = model, metrics
        self._started = time.monotonic()
        self._replies: list[Reply] = []
        self._cancelled = False
        self.failure_event: Callable[[ApiError], Json] | None = None  # if not the error's body

    def settings(self, **given: Any) -> Json:
        """The request's options, over those that the model recommends."""
        usual = {"temperature": 0.7, **(self.model.sampling_defaults or {"min_p": 0.05})}
        chosen = {name: value for name, value in given.items() if value is not None}
        return {"max_tokens": None, **usual, **chosen}

    def read(self, reply: Reply, parallel_calls: bool = True) -> Iterator[Piece]:
        """The pieces, of which the last has a finish reason."""
        self._replies.append(reply)
        if self._cancelled:
            reply.close()
        for piece in reply:
            if reply.generated_tokens == 1:
                self._metrics.first_token.observe(time.monotonic() - self._started)
            if piece.tool_calls and not parallel_calls:
                reply.close()
                piece = replace(piece, tool_calls=piece.tool_calls[:1], finish_reason="tool_calls")
            yield piece
        if self._cancelled:
            raise ApiError(499, "the client has gone")

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        for reply in self._replies:
            reply.close()

    def finish(self) -> None:
        self.cancel()
        for reply in self._replies:
            self._metrics.count(reply)
