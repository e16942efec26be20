"""/v1/messages, for Anthropic's clients."""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any

from anygpu.llm import Reply
from anygpu.serve import _fields as fields
from anygpu.serve._blocks import Blocks, Delta, Kind
from anygpu.serve._job import Job, Json, Result
from anygpu.serve._messages_input import Request


def _start(job: Job, request: Request, **overrides: Any) -> Reply:
    messages, options = request.conversation(), request.options()
    last = messages[-1] if messages else {}
    options["continue_final_message"] = last.get("role") == "assistant" and not last.get(
        "tool_calls"
    )
    return job.model.chat(messages, **job.settings(**options | overrides))


def count_tokens(job: Job, body: object) -> Json:
    return {"input_tokens": _start(job, Request.model_validate(body)).prompt_tokens}


def answer(job: Job, body: object) -> Result:
    request = Request.model_validate(body)
    message: Json = {"id": fields.new_id("msg_"), "type": "message", "role": "assistant"}
    message |= {"model": job.model_name}
    if request.max_tokens == 0:  # which asks for the prompt to be cached
        events = _events_of_no_reply(job, message, _start(job, request, max_tokens=1))
    else:
        reply, in_parallel = _start(job, request), not request.tool_choice.disable_parallel_tool_use
        blocks = Blocks(job.read(reply, in_parallel, request.shows_reasoning))
        events = _events(message, reply, blocks, request.max_tokens)
    if request.stream:
        return events
    deque(events, maxlen=0)
    return message


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": reply.generated_tokens,
    }


def _stop_reason(reply: Reply, finish_reason: str | None, max_tokens: int | None) -> str:
    if finish_reason == "length":
        spent = reply.generated_tokens == max_tokens
        return "max_tokens" if spent else "model_context_window_exceeded"
    if finish_reason == "tool_calls":
        return "tool_use"
    return "end_turn" if reply.stop_string is None else "stop_sequence"


def _opening(message: Json, reply: Reply) -> Json:
    message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(reply)}
    return {"type": "message_start", "message": message}


def _ending(message: Json, reason: str, sequence: str | None, usage: Json) -> Iterator[Json]:
    ending = {"stop_reason": reason, "stop_sequence": sequence}
    message |= {**ending, "usage": usage}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _events(message: Json, reply: Reply, blocks: Blocks, max_tokens: int | None) -> Iterator[Json]:
    """Completes `message` on the way."""
    yield _opening(message, reply)
    for kind, deltas in blocks:
        yield from _block_events(message["content"], kind, deltas)
    reason = _stop_reason(reply, blocks.finish_reason, max_tokens)
    sequence = reply.stop_string if reason == "stop_sequence" else None
    yield from _ending(message, reason, sequence, _usage(reply))


def _events_of_no_reply(job: Job, message: Json, reply: Reply) -> Iterator[Json]:
    yield _opening(message, reply)
    deque(job.read(reply), maxlen=0)
    yield from _ending(message, "max_tokens", None, {**_usage(reply), "output_tokens": 0})


def _block_events(content: list[Json], kind: Kind, deltas: Iterator[Delta]) -> Iterator[Json]:
    def event(name: str, **rest: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(content), **rest}

    block: Json
    if isinstance(kind, str):
        key = "text" if kind == "text" else "thinking"
        block = {"type": key, key: ""} | ({} if kind == "text" else {"signature": ""})
        yield event("start", content_block=block)
        for delta in deltas:
            block[key] += delta.text
            yield event("delta", delta={"type": f"{key}_delta", key: delta.text})
    else:
        block = {"type": "tool_use", "id": kind.id, "name": kind.name, "input": {}}
        yield event("start", content_block=block)
        block["input"] = kind.arguments
        arguments = json.dumps(kind.arguments, ensure_ascii=False)
        yield event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
    yield event("stop")
    content.append(block)
