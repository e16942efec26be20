"""/v1/chat/completions"""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from anygpu.llm import Piece, ToolCall
from anygpu.serve import _fields as fields
from anygpu.serve._errors import ApiError
from anygpu.serve._fields import Body, List, also
from anygpu.serve._generation import Conversation, Replies, Verbosity, varied, with_verbosity
from anygpu.serve._job import Job, Json, Result
from anygpu.serve._tools import Choice, Toolbox, details, is_hosted, past_call


class _Message(Body, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: List[Json] | None = None

    def plain(self) -> Json:
        message = dict(self)
        for name in ("function_call", "audio"):
            if message.get(name):
                raise ApiError(400, f"a message's {name} is not supported", param="messages")
        calls = (
            past_call(c.get("id", ""), details(c), c.get("type")) for c in self.tool_calls or ()
        )
        return {"content": message.get("refusal"), **message, "tool_calls": list(calls)}


class Request(Conversation):
    messages: List[_Message]
    n: Replies = also("n", "n_cmpl", default=1)
    logprobs: bool = False
    top_logprobs: int = also("top_logprobs", "n_probs", default=0)
    tools: List[Json] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    verbosity: Verbosity | None = None
    include_stop_str_in_output: bool = False

    def conversation(self) -> list[Json]:
        return with_verbosity([message.plain() for message in self.messages], self.verbosity)

    def toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        for tool in self.tools:
            if is_hosted(kind := tool.get("type")):  # which this API does not have
                raise ApiError(400, f"a tool has the type {kind!r}; only functions are supported")
            toolbox.add(tool)
        return toolbox


def answer(job: Job, body: object) -> Result:
    request = Request.model_validate(body)
    if request.max_tokens == 0:
        raise ApiError(400, "max_tokens must be 1 or more, or -1 for no limit", param="max_tokens")
    toolbox, messages = request.toolbox(), request.conversation()
    options = job.settings(
        **request.options(),
        **toolbox.options(request.tool_choice),
        logprobs=request.top_logprobs if request.logprobs or request.top_logprobs else None,
    )
    first = job.model.chat(messages, **options)  # so that a stream's errors come before it starts
    others = (job.model.chat(messages, **varied(options, index)) for index in range(1, request.n))
    pieces = job.read_together(
        itertools.chain([first], others),
        parallel_calls=request.parallel_tool_calls,
        with_reasoning=request.include_reasoning,
    )
    writer = _Writer(job, request, toolbox)
    return writer.chunks(pieces) if request.stream else writer.whole(pieces)


def _choice(
    index: int, finish_reason: str | None = None, scores: list[Json] | None = None, **content: Any
) -> Json:
    logprobs = None if scores is None else {"content": scores, "refusal": None}
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


class _Writer:
    def __init__(self, job: Job, request: Request, toolbox: Toolbox) -> None:
        self._job, self._request, self._toolbox = job, request, toolbox
        self._head: Json = {"id": fields.new_id("chatcmpl-"), "created": int(time.time())}
        self._head["model"] = job.model_name

    def whole(self, pieces: Iterator[tuple[int, Piece]]) -> Json:
        replies: list[list[Piece]] = [[] for _ in range(self._request.n)]
        for index, piece in pieces:
            replies[index].append(piece)
        choices = [self._message(index, reply) for index, reply in enumerate(replies)]
        return {**self._head, "object": "chat.completion", "choices": choices, **self._usage()}

    def chunks(self, pieces: Iterator[tuple[int, Piece]]) -> Iterator[Json | str]:
        with_usage = self._request.stream_options.include_usage
        head = {**self._head, "object": "chat.completion.chunk"}
        head |= {"usage": None} if with_usage else {}
        called = [0] * self._request.n
        for index in range(self._request.n):
            yield {**head, "choices": [_choice(index, delta={"role": "assistant", "content": ""})]}
        for index, piece in pieces:
            numbered = enumerate(piece.tool_calls, called[index])
            calls = [{"index": at, **self._call(call)} for at, call in numbered]
            called[index] += len(calls)
            parts = {"reasoning_content": piece.reasoning, "content": self._text(index, piece)}
            delta = {name: part for name, part in {**parts, "tool_calls": calls}.items() if part}
            scores = fields.scores(self._job.model, piece)
            if delta or scores:
                yield {**head, "choices": [_choice(index, None, scores or None, delta=delta)]}
            if piece.finish_reason:
                yield {**head, "choices": [_choice(index, piece.finish_reason, delta={})]}
        if with_usage:
            yield {**head, "choices": [], **self._usage()}
        yield "[DONE]"

    def _usage(self) -> Json:
        return {"usage": fields.usage(self._job.replies, self._request.n)}

    def _text(self, index: int, piece: Piece) -> str:
        shows_stop = piece.finish_reason and self._request.include_stop_str_in_output
        return piece.text + ((self._job.replies[index].stop_string or "") if shows_stop else "")

    def _call(self, call: ToolCall) -> Json:
        kind = self._toolbox.origin(call).kind
        written = {"input" if kind == "custom" else "arguments": self._toolbox.written(call)}
        return {"id": call.id, "type": kind, kind: {"name": call.name, **written}}

    def _message(self, index: int, pieces: list[Piece]) -> Json:
        text = "".join(self._text(index, piece) for piece in pieces)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning_content"] = reasoning
        if calls := [self._call(call) for piece in pieces for call in piece.tool_calls]:
            message |= {"content": text or None, "tool_calls": calls}
        scores = [entry for piece in pieces for entry in fields.scores(self._job.model, piece)]
        asked = pieces[0].logprob is not None
        return _choice(index, pieces[-1].finish_reason, scores if asked else None, message=message)
