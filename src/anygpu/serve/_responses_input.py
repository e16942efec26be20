"""A request for /v1/responses, as a chat. Nothing is stored, so each holds its whole history."""

from typing import ClassVar, Literal

from pydantic import Field

from anygpu.serve import _fields as fields
from anygpu.serve._errors import ApiError
from anygpu.serve._fields import Body
from anygpu.serve._job import Json


class _NamedChoice(Body):
    type: Literal["function"]
    name: str


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(None, alias="schema")


class _Text(Body):
    format: _Format = _Format.model_validate({})


class _Reasoning(Body):
    effort: fields.Effort | None = None


class Request(fields.Generation):
    refused: ClassVar[dict[str, object]] = dict.fromkeys(
        ("previous_response_id", "conversation", "background", "prompt", "moderation")
    )
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: fields.Count | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: tuple[str, ...] = ()
    top_logprobs: int = 0
    metadata: Json = {}  # noqa: RUF012

    def options(self) -> Json:
        choice, form = self.tool_choice, self.text.format
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return {
            **self.sampling(),
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if scored else None,
            "tools": self.tools,
            "tool_choice": choice if isinstance(choice, str) else choice.name,
            "schema": fields.output_schema(form.type, form.definition),
            "reasoning": fields.reasoning(self.reasoning.effort),
        }

    def conversation(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            _add(messages, item)
        return messages


def _add(messages: list[Json], item: Json) -> None:
    def assistant(fresh: bool = False) -> Json:
        """One turn's reasoning, text and calls are separate items, but one message."""
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    match item.get("type") or "message", item.get("role"):
        case "message", "assistant":
            spoken = bool(messages) and "content" in messages[-1]
            assistant(fresh=spoken)["content"] = item.get("content")
        case "message", "user" | "system" | "developer" as role:
            messages.append({"role": role, "content": item.get("content")})
        case "function_call", _:
            assistant().setdefault("tool_calls", []).append({**item, "id": item.get("call_id")})
        case "function_call_output", _:
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool", **result})
        case "reasoning", _:
            parts = item.get("content") or item.get("summary") or []
            if texts := [part.get("text", "") for part in parts if isinstance(part, dict)]:
                assistant()["reasoning_content"] = "\n".join(texts)
        case kind, role:
            what = f"the role {role!r}" if kind == "message" else f"the type {kind!r}"
            raise ApiError(400, f"input items of {what} are not supported", param="input")
