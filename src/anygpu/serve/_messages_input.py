"""A request for /v1/messages, as a chat."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from anygpu.serve._errors import ApiError
from anygpu.serve._fields import Body, List
from anygpu.serve._foreign import log_once
from anygpu.serve._generation import Conversation, Effort, reasoning
from anygpu.serve._job import Json

# These run on Anthropic's machines. Agents offer them unasked, and work without them.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
# Claude Code starts the system prompt with this. It differs in each request, and tells a model
# nothing, but no part of a prompt after it could ever be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*+\w++=[^;\n]*+;)*+\s*")


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | List[Json]


class _Tool(Body, extra="ignore"):
    name: str
    description: str = ""
    input_schema: Json
    input_examples: List[Json] | None = None
    strict: bool = False

    def function(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        function = {"name": self.name, "description": self.description}
        strict = {"strict": True} if self.strict else {}
        return {**function, "parameters": self.input_schema | examples, **strict}


class _Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    type: str
    budget_tokens: int | None = None
    display: str = ""


class _Format(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _Output(Body):
    effort: Effort | None = None
    format: _Format | None = None


class _Turns(Body):
    type: Literal["thinking_turns", "all"] = "all"
    value: int = Field(1, ge=1)


class _Edit(Body):
    type: str = Field(pattern="^clear_thinking")
    keep: Literal["all"] | _Turns = _Turns(type="thinking_turns", value=1)


class _Management(Body):
    edits: List[_Edit] = []  # noqa: RUF012


class Request(Conversation):
    messages: List[_Message]
    system: str | List[Json] = ""
    tools: List[Json] = []  # noqa: RUF012
    tool_choice: _Choice = _Choice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    context_management: _Management = _Management()

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.thinking and self.thinking.display == "omitted")

    def forms(self) -> list[tuple[str, str, Any]]:
        form = self.output_config.format
        return [*super().forms(), ("output_config.format", "schema", form and form.definition)]

    def options(self) -> Json:
        options, choice, thinking = super().options(), self.tool_choice, self.thinking
        if self.output_config.effort:
            options["reasoning"] = reasoning(self.output_config.effort)
        if thinking is not None:
            options["reasoning"] = thinking.type != "disabled" and (options["reasoning"] or True)
            if thinking.budget_tokens is not None:
                options["reasoning_budget"] = thinking.budget_tokens
        return {
            **options,
            "tools": list(self._functions()),
            "tool_choice": {"any": "required", "tool": choice.name}.get(choice.type, choice.type),
        }

    def _functions(self) -> Iterator[Json]:
        for tool in self.tools:
            if (kind := str(tool.get("type") or "custom")) == "custom":
                yield _Tool.model_validate(tool).function()
            elif kind.startswith(_HOSTED):
                log_once("leaving out the hosted tool", kind)
            else:
                raise ApiError(400, f"tools of the type {kind!r} are not supported", param="tools")

    def conversation(self) -> list[Json]:
        system = _parts(self.system)
        for part in system:
            if isinstance(text := part.get("text"), str):
                part["text"] = _BILLING_HEADER.sub("", text)
        system = [part for part in system if part.get("text") != ""]
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (each for message in self.messages for each in _split(message))
        for edit in self.context_management.edits:
            if isinstance(edit.keep, _Turns) and edit.keep.type != "all":
                _clear_thinking(messages, edit.keep.value)
        return messages


def _clear_thinking(messages: list[Json], kept: int) -> None:
    """Of all but the last turns that have any. A turn goes on through tools' results."""
    turns, is_counted = 0, False
    for message in reversed(messages):
        is_counted &= message["role"] != "user"
        if message.get("reasoning_content"):
            turns, is_counted = turns + (not is_counted), True
            if turns > kept:
                del message["reasoning_content"]


def _split(message: _Message) -> Iterator[Json]:
    """Each tool's result is a message of its own."""
    if isinstance(message.content, str):
        yield dict(message)
        return
    parts, calls, thoughts = [], [], []
    for block in message.content:
        match str(block.get("type")):
            case "tool_result":
                result = _parts(block.get("content"))
                result = _parts("Error:") + result if block.get("is_error") else result
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case "tool_use":
                calls.append({**block, "arguments": block.get("input")})
            case "thinking" | "redacted_thinking":
                thoughts.append(block.get("thinking", ""))
            case kind if kind == "server_tool_use" or (
                kind.endswith("_tool_result") and any(name in kind for name in _HOSTED[:-1])
            ):
                pass  # the work of a hosted tool, which is left out with it
            case _:
                parts += _parts([block])
    if parts or calls or thoughts:
        extra = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts) or None}
        yield {"role": message.role, "content": parts, **extra}


def _parts(content: object) -> list[Json]:
    """Blocks as OpenAI's parts. Those that have no such form stay, and are refused by name."""
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise ApiError(400, "a content must be a string or a list of blocks", param="messages")
    parts = []
    for block in content:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts += _parts(f"The tool {name} can now be called.")
            case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
                parts.append(_image(f"data:{kind};base64,{data}"))
            case {"type": "image", "source": {"url": str(url)}}:
                parts.append(_image(url))
            case (
                {"type": "document", "source": {"type": "text", "data": inner}}
                | {"type": "document", "source": {"type": "content", "content": inner}}
                | {"type": "search_result", "content": inner}
            ):
                about = (block.get(key) for key in ("title", "source", "context"))
                parts += _parts("\n".join(each for each in about if isinstance(each, str)))
                parts += _parts(inner)
            case _:
                parts.append(block)
    return parts


def _image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
