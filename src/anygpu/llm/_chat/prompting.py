"""From a checked conversation to ids, making up for what the model's template leaves out.

Templates drop or reject what they do not know, so each is first tried on small conversations.
"""

import hashlib
import itertools
import json
import secrets
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from anygpu.llm._chat import syntax
from anygpu.llm._chat.calls import ID_LENGTH
from anygpu.llm._chat.conversation import Message, checked_messages, checked_tools
from anygpu.llm._errors import ModelError
from anygpu.llm._prompt_size import characters, check_characters, check_size
from anygpu.llm._text import Tokenizer

if TYPE_CHECKING:
    from anygpu.llm._text.chat import Rendering

_PROBE = "zqprobe"
_SYSTEM = {"role": "system", "content": _PROBE}
_USER = {"role": "user", "content": "Hello"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
_INSTRUCTIONS = """You can use these tools, each described in JSON:
{tools}

To use one, write this, with its name and a JSON object of arguments, and wait for the result:
{example}"""


class Prompter:
    def __init__(self, tokenizer: Tokenizer, context: int, with_tools: bool) -> None:
        self._context = context
        self._tools = checked_tools([{"name": "a"}]) if with_tools else None
        self._source = tokenizer._template_source(with_tools)
        self.thinking = syntax.thinking_of(self._source)
        self._own_calling = syntax.calling_of(self._source)
        self.calling = self._own_calling or syntax.TAGGED_JSON
        self._tokenizer = tokenizer._with_prelude(self.calling.prelude)

    def encode(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        continues: bool,
    ) -> list[int]:
        """If the reply `continues` the last message, the prompt ends where that one's text does."""
        check_characters(characters([messages, tools, options]), self._context)
        # A template may leave out parts of the model's own turns, but not of others.
        shown = (each["content"] for each in messages if each["role"] != "assistant")
        check_size(self._tokenizer, "".join(shown), self._context)
        end = ""
        if continues:
            if (last := messages[-1])["role"] != "assistant" or "tool_calls" in last:
                raise ModelError("only an assistant's message with no tool calls can be continued")
            end = _PROBE + secrets.token_hex(12)
            messages = [*messages[:-1], {**last, "content": last["content"] + end}]
        if tools and self._tools_variable is None:
            messages = self._with_instructions(messages, tools)
        elif tools:
            options = {**options, str(self._tools_variable): tools}
        messages = self._with_known_roles(messages)
        for message in messages:
            self._suit_family(message)
        if self.calling is syntax.KIMI:
            _name_tools_in_ids(messages)
        try:
            text, controls = self._render(messages, options, end)
        except ModelError:
            if not any("tool_calls" in message for message in messages):
                raise
            text, controls = self._render(_with_quoted_arguments(messages), options, end)
        check_size(self._tokenizer, text, self._context)
        return self._tokenizer._encode(text, controls)

    def _render(self, messages: list[Message], options: dict[str, Any], end: str) -> "Rendering":
        variables = {"documents": None, "tools": None, **options, "messages": messages}
        template = self._tokenizer._template(variables["tools"])
        text, controls = template.render_with_controls(
            {**variables, "add_generation_prompt": not end}
        )
        if not end:
            return text, controls
        if (length := text.find(end)) < 0:
            raise ModelError("the chat template leaves out the message that was to be continued")
        return text[:length], [(start, token) for start, token in controls if start < length]

    def _shows(self, messages: list[Message], times: int = 1, **options: Any) -> bool:
        options = {"tools": self._tools, **options}
        for form in (messages, _with_quoted_arguments(messages)):
            with suppress(ModelError):
                return self._tokenizer.render_chat(form, **options).count(_PROBE) >= times
        return False

    @cached_property
    def _tools_variable(self) -> str | None:
        """None if the template shows no tools, or asks for calls in a syntax that is unknown."""
        names = ("tools", "xml_tools") if self._own_calling else ()  # the second is SmolLM3's
        tools = checked_tools([{"name": _PROBE}])
        return next((name for name in names if self._shows([_USER], 1, **{name: tools})), None)

    @cached_property
    def _shows_calls(self) -> bool:
        return bool(self._own_calling) and self._shows([_USER, *_call_and_result(_PROBE)])

    @cached_property
    def _shows_system(self) -> bool:
        # Some write it only before a last message that is the user's.
        used = _call_and_result("a") if self._tools and self._shows_calls else []
        return self._shows([_SYSTEM, _USER, *used])

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER], times=2)

    def _call_text(self, name: str, arguments: str) -> str:
        calling = self.calling
        before, after = calling.example.replace("INDEX", "0").split("ARGUMENTS")
        text = calling.opening + before.replace("NAME", name) + arguments + after + calling.closing
        return text.join(calling.around) if calling.around else text

    def _with_instructions(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> list[Message]:
        listed = "\n".join(_quoted(tool["function"]) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listed, example=self._call_text("NAME", "ARGUMENTS"))
        system = {"role": "system", "content": text}
        if messages[0]["role"] in ("system", "developer"):
            return [_joined(messages[0], system), *messages[1:]]
        return [system, *messages]

    def _with_known_roles(self, messages: list[Message]) -> list[Message]:
        result: list[Message] = []
        joins = False  # a message that changed its role joins its like, since roles must alternate
        for message in messages:
            if message["role"] == "developer":
                message = {**message, "role": "system"}
            changed = self._rewritten(message, result)
            if result and (changed or joins) and result[-1]["role"] == (changed or message)["role"]:
                result[-1] = _joined(result[-1], changed or message)
            else:
                result.append(changed or message)
            joins = changed is not None and changed["role"] == "user"
        return result

    def _rewritten(self, message: Message, before: list[Message]) -> Message | None:
        """None if the template can take the message as it is."""
        role, content = message["role"], message["content"]
        if role == "system":
            if self._shows_later_system if before else self._shows_system:
                return None
            leads = len(before) == 1 and before[0]["role"] == "system"
            return {"role": "system" if leads else "user", "content": content}
        if role == "tool" and not self._shows_calls:
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if "tool_calls" in message and not self._shows_calls:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = [
                self._call_text(each["name"], _quoted(each["arguments"])) for each in functions
            ]
            return {"role": role, "content": "\n".join(filter(None, [content, *calls]))}
        return None

    def _suit_family(self, message: Message) -> None:
        if self.calling is syntax.MISTRAL:
            for call in message.get("tool_calls", ()):
                call["id"] = _short_id(call["id"])
            if "tool_call_id" in message:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
        elif self.thinking is syntax.HARMONY_THINKING and "tool_calls" in message:
            # Its template takes either reasoning or content before a call, and shows both alike.
            keys = "reasoning_content", "thinking", "reasoning"
            reasoning = next(filter(None, [message.pop(key, "") for key in keys]), "")
            message["content"] = f"{reasoning}\n{message['content']}".strip()


def _call_and_result(argument: str) -> list[Message]:
    call = {"id": "a" * ID_LENGTH, "name": "a", "arguments": {"a": argument}}
    result = {"role": "tool", "content": "a", "tool_call_id": call["id"]}
    return checked_messages([{"role": "assistant", "tool_calls": [call]}, result])


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(first: Message, second: Message) -> Message:
    return {**first, "content": f"{first['content']}\n\n{second['content']}"}


def _short_id(given: str) -> str:
    fits = len(given) == ID_LENGTH and given.isalnum()
    return given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _name_tools_in_ids(messages: list[Message]) -> None:
    """Kimi's template writes a call's id and not its name, so ids from elsewhere are replaced."""
    renamed: dict[str, str] = {}
    count = itertools.count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            stem, number = f"functions.{call['function']['name']}:", next(count)
            if not call["id"].startswith(stem):
                renamed[call["id"]] = stem + str(number)
                call["id"] = stem + str(number)
        if message.get("tool_call_id") in renamed:
            message["tool_call_id"] = renamed[message["tool_call_id"]]


def _with_quoted_arguments(messages: list[Message]) -> list[Message]:
    """For the templates that add the arguments to a string."""

    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return {**call, "function": {**function, "arguments": _quoted(function["arguments"])}}

    return [
        {**each, "tool_calls": [*map(quoted, each["tool_calls"])]} if "tool_calls" in each else each
        for each in messages
    ]
