"""/v1/messages, for Anthropic's clients."""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from anygpu.llm import Reply
from anygpu.llm._chat.conversation import text_of
from anygpu.serve import _fields as fields
from anygpu.serve._blocks import Blocks, Delta, Kind
from anygpu.serve._errors import ApiError
from anygpu.serve._fields import Body
from anygpu.serve._job import Job, Json, Result


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json


class _Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    type: str


class _Format(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _Output(Body):
    effort: fields.Effort | None = None
    format: _Format | None = None


class _Request(fields.Generation):
    refused: ClassVar[dict[str, object]] = dict.fromkeys(
        ("compaction", "container", "mcp_servers", "output_format", "thread")
    )
    messages: list[_Message]
    system: str | list[Json] = ""
    max_tokens: fields.Count | None = None
    stop_sequences: list[str] | None = None
    tools: tuple[_Tool, ...] = ()
    tool_choice: _Choice = _Choice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()


def _conversation(request: _Request) -> Iterator[Json]:
    if request.system:
        yield {"role": "system", "content": request.system}
    for message in request.messages:
        if isinstance(message.content, str):
            yield dict(message)
            continue
        parts, calls, thoughts = [], [], []
        for block in message.content:
            match block.get("type"):
                case "tool_result":
                    result = text_of(block.get("content"), "a tool result")
                    result = f"Error: {result}" if block.get("is_error") else result
                    asker = block.get("tool_use_id")
                    yield {"role": "tool", "tool_call_id": asker, "content": result}
                case "tool_use":
                    calls.append({**block, "arguments": block.get("input")})
                case "thinking" | "redacted_thinking":
                    thoughts.append(block.get("thinking", ""))
                case _:
                    parts.append(block)
        if parts or calls or thoughts:
            extra = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts) or None}
            yield {"role": message.role, "content": parts, **extra}


def _start(job: Job, request: _Request) -> Reply:
    choice, output = request.tool_choice, request.output_config
    reasoning = fields.reasoning(output.effort)
    if request.thinking is not None:
        reasoning = request.thinking.type != "disabled" and (reasoning or True)
    options = job.settings(
        **request.sampling(),
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        tools=[
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in request.tools
        ],
        tool_choice={"any": "required", "tool": choice.name}.get(choice.type, choice.type),
        schema=output.format and output.format.definition,
        reasoning=reasoning,
    )
    return job.model.chat(list(_conversation(request)), **options)


def count_tokens(job: Job, body: object) -> Json:
    return {"input_tokens": _start(job, _Request.model_validate(body)).prompt_tokens}


def answer(job: Job, body: object) -> Result:
    request = _Request.model_validate(body)
    if request.messages and request.messages[-1].role == "assistant":
        raise ApiError(400, "the last message is the assistant's, and cannot be continued")
    reply = _start(job, request)
    blocks = Blocks(job.read(reply, not request.tool_choice.disable_parallel_tool_use))
    message = {"id": fields.new_id("msg_"), "type": "message", "role": "assistant"}
    message |= {"model": job.model.name}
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


def _events(message: Json, reply: Reply, blocks: Blocks, max_tokens: int | None) -> Iterator[Json]:
    """Completes `message` on the way."""
    message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(reply)}
    yield {"type": "message_start", "message": message}
    for kind, deltas in blocks:
        yield from _block_events(message["content"], kind, deltas)
    reason = _stop_reason(reply, blocks.finish_reason, max_tokens)
    sequence = reply.stop_string if reason == "stop_sequence" else None
    ending = {"stop_reason": reason, "stop_sequence": sequence}
    message |= {**ending, "usage": _usage(reply)}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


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
