"""/v1/responses"""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from anygpu.llm import Reply, ToolCall
from anygpu.serve import _fields as fields
from anygpu.serve._blocks import Blocks, Delta
from anygpu.serve._errors import ApiError
from anygpu.serve._job import Job, Json, Result
from anygpu.serve._responses_input import Request
from anygpu.serve._tools import TOOL_SEARCH, Toolbox

_ECHOED = {"instructions", "metadata", "tool_choice", "parallel_tool_calls"}


def answer(job: Job, body: object) -> Result:
    request = Request.model_validate(body)
    toolbox = request.toolbox()
    options = job.settings(**request.options(), **toolbox.options(request.tool_choice))
    reply = job.model.chat(request.conversation(), **options)
    writer = _Writer(job, request, toolbox, options)
    pieces = job.read(reply, request.parallel_tool_calls, request.include_reasoning)
    events = writer.events(reply, Blocks(pieces))
    if request.stream:
        job.failure_event = writer.failure
        return events
    deque(events, maxlen=0)
    return writer.response


class _Writer:
    """Gives the events of a stream, and completes `response` on the way."""

    def __init__(self, job: Job, request: Request, toolbox: Toolbox, options: Json) -> None:
        self._model, self._toolbox, self._numbers = job.model, toolbox, itertools.count()
        self._output: list[Json] = []
        self._reasoning_tokens = 0
        self.response: Json = {
            "id": fields.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "temperature": options["temperature"],
            "top_p": options.get("top_p", 1.0),
            "max_output_tokens": options["max_tokens"],
            "tools": [
                {"parameters": None, "strict": None, **tool}
                if tool.get("type") == "function"
                else tool
                for tool in request.tools
            ],
            **request.model_dump(include=_ECHOED),
        }

    def events(self, reply: Reply, blocks: Blocks) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)
        for kind, deltas in blocks:
            yield from (
                self._text(kind, deltas, blocks) if isinstance(kind, str) else self._call(kind)
            )
        self.response |= {"status": "completed", "usage": self._usage(reply)}
        if blocks.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            self.response |= {"status": "incomplete", "incomplete_details": details}
        yield self._event(self.response["status"], response=self.response)

    def failure(self, error: ApiError) -> Json:
        details = {"code": "server_error", "message": error.message}
        return self._event(
            "failed", response=self.response | {"status": "failed", "error": details}
        )

    def _event(self, name: str, /, **rest: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **rest}

    def _item_event(self, name: str, /, **rest: Any) -> Json:
        return self._event(name, output_index=len(self._output), **rest)

    def _close(self, item: Json, cut_short: bool = False) -> Iterator[Json]:
        item["status"] = "incomplete" if cut_short else "completed"
        yield self._item_event("output_item.done", item=item)
        self._output.append(item)

    def _text(self, kind: str, deltas: Iterator[Delta], blocks: Blocks) -> Iterator[Json]:
        item: Json = {"status": "in_progress", "content": []}
        part: Json = {"text": ""}
        if answering := kind == "text":
            item |= {"id": fields.new_id("msg_"), "type": "message", "role": "assistant"}
            part |= {"type": "output_text", "annotations": [], "logprobs": []}
        else:
            item |= {"id": fields.new_id("rs_"), "type": "reasoning", "summary": []}
            part |= {"type": "reasoning_text"}
        place = {"item_id": item["id"], "content_index": 0}
        yield self._item_event("output_item.added", item=item)
        yield self._item_event("content_part.added", **place, part=part)
        for delta in deltas:
            part["text"] += delta.text
            scored = {}
            if answering:
                scored["logprobs"] = [
                    e for p in delta.pieces for e in fields.scores(self._model, p)
                ]
                part["logprobs"] += scored["logprobs"]
            else:
                self._reasoning_tokens += len(delta.pieces)
            yield self._item_event(f"{part['type']}.delta", **place, delta=delta.text, **scored)
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._item_event(f"{part['type']}.done", **place, **whole)
        yield self._item_event("content_part.done", **place, part=part)
        item["content"] = [part]
        yield from self._close(item, blocks.exhausted and blocks.finish_reason == "length")

    def _call(self, call: ToolCall) -> Iterator[Json]:
        kind, name, namespace = self._toolbox.origin(call)
        item: Json = {"id": fields.new_id("fc_"), "status": "in_progress", "call_id": call.id}
        if kind == TOOL_SEARCH:
            item |= {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
            yield self._item_event("output_item.added", item=item)
        else:
            is_custom, text = kind == "custom", self._toolbox.written(call)
            key, item["type"] = (
                ("input", "custom_tool_call") if is_custom else ("arguments", "function_call")
            )
            item |= {"name": name, key: ""} | ({"namespace": namespace} if namespace else {})
            yield self._item_event("output_item.added", item=item)
            item[key] = text
            stem, named = f"{item['type']}_{key}", {} if is_custom else {"name": name}
            yield self._item_event(f"{stem}.delta", item_id=item["id"], delta=text)
            yield self._item_event(f"{stem}.done", item_id=item["id"], **named, **{key: text})
        yield from self._close(item)

    def _usage(self, reply: Reply) -> Json:
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.generated_tokens,
        }
