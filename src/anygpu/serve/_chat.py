"""/v1/chat/completions"""

import json
import time
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from anygpu.llm import Piece, Reply, ToolCall
from anygpu.serve import _fields as fields
from anygpu.serve._fields import Body
from anygpu.serve._job import Job, Json, Result


class _Message(Body, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]


class _Function(Body):
    name: str


class _NamedChoice(Body):
    type: Literal["function"] = "function"
    function: _Function


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}  # noqa: RUF012


class _Request(fields.Generation):
    refused: ClassVar[dict[str, object]] = {"n": 1, "modalities": ["text"]} | dict.fromkeys(
        ("audio", "functions", "function_call", "web_search_options", "moderation", "grammar")
    )
    messages: list[_Message]
    max_tokens: fields.Count | None = None
    max_completion_tokens: fields.Count | None = None
    stop: str | list[str] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format()
    reasoning_effort: fields.Effort | None = None
    chat_template_kwargs: Json | None = None
    stream_options: fields.StreamOptions = fields.StreamOptions()


def answer(job: Job, body: object) -> Result:
    request = _Request.model_validate(body)
    choice, form = request.tool_choice, request.response_format
    options = job.settings(
        **request.sampling(),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=request.stop or None,
        logprobs=request.top_logprobs if request.logprobs or request.top_logprobs else None,
        tools=request.tools,
        tool_choice=choice if isinstance(choice, str) else choice.function.name,
        schema=fields.output_schema(form.type, form.json_schema.get("schema")),
        reasoning=fields.reasoning(request.reasoning_effort),
        template_options=request.chat_template_kwargs,
    )
    reply = job.model.chat([dict(message) for message in request.messages], **options)
    pieces = job.read(reply, request.parallel_tool_calls)
    head = {"id": fields.new_id("chatcmpl-"), "created": int(time.time()), "model": job.model.name}
    if request.stream:
        head["object"] = "chat.completion.chunk"
        return _chunks(job, head, reply, pieces, request.stream_options.include_usage)
    only = _whole(job, list(pieces))
    return {**head, "object": "chat.completion", "choices": [only], "usage": fields.usage([reply])}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _choice(
    finish_reason: str | None = None, scores: list[Json] | None = None, **content: Any
) -> Json:
    logprobs = None if scores is None else {"content": scores, "refusal": None}
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _whole(job: Job, pieces: list[Piece]) -> Json:
    text = "".join(piece.text for piece in pieces)
    message: Json = {"role": "assistant", "content": text, "refusal": None}
    if reasoning := "".join(piece.reasoning for piece in pieces):
        message["reasoning_content"] = reasoning
    if calls := [_call(call) for piece in pieces for call in piece.tool_calls]:
        message |= {"content": text or None, "tool_calls": calls}
    scores = [entry for piece in pieces for entry in fields.scores(job.model, piece)]
    asked = pieces[0].logprob is not None
    return _choice(pieces[-1].finish_reason, scores if asked else None, message=message)


def _chunks(
    job: Job, head: Json, reply: Reply, pieces: Iterator[Piece], with_usage: bool
) -> Iterator[Json | str]:
    head = {**head, "usage": None} if with_usage else head
    yield {**head, "choices": [_choice(delta={"role": "assistant", "content": ""})]}
    called = 0
    for piece in pieces:
        calls = [{"index": at, **_call(call)} for at, call in enumerate(piece.tool_calls, called)]
        called += len(calls)
        parts = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
        delta = {name: part for name, part in parts.items() if part}
        scores = fields.scores(job.model, piece)
        if delta or scores:
            yield {**head, "choices": [_choice(None, scores or None, delta=delta)]}
        if piece.finish_reason:
            yield {**head, "choices": [_choice(piece.finish_reason, delta={})]}
    if with_usage:
        yield {**head, "choices": [], "usage": fields.usage([reply])}
    yield "[DONE]"
