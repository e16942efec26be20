"""Chat templates in which only the template's own text can become a control token.

Templates trim, split, join and quote what they are given, so positions cannot be followed through
one. Instead, before rendering, every character of the caller's text that could help to spell a
control token is swapped for a stand-in. The control tokens in the result are then the template's
own, and swapping back moves none of them.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from anygpu.llm._errors import ModelError
from anygpu.llm._text.control import ControlToken, ControlTokens
from anygpu.llm._text.library import PICTURE_MARK
from anygpu.llm._text.sandbox import Template

Rendering = tuple[str, list[tuple[int, ControlToken]]]

_PROBE = "zqprobe"
_DELIMITERS = "<>[]|\uff5c"
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Rare ideographs: printable and caseless, so that repr() and lower() leave them alone.
_STAND_INS = range(0x20000, 0x2A6D0)
_ESCAPED_STAND_IN = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")


class ChatTemplate:
    def __init__(self, source: str, named: Mapping[str, str], control: ControlTokens) -> None:
        self._template = Template(source)
        self._source = source
        self._named = named
        self._control = control
        spelt = "\0".join(control.by_text)
        delimiters = [char for char in _DELIMITERS if char in spelt]
        # A template must still find the plain tags that it looks for, such as </think>.
        tags = [
            literal
            for literal in self._template.literals
            if 2 < len(literal) < 64
            and any(char in literal for char in delimiters)
            and literal not in spelt
            and not any(control.find(literal))
        ]
        self._tags = frozenset(tags)
        choices = [*sorted(tags, key=len, reverse=True), *delimiters]
        self._tag_or_delimiter = re.compile("|".join(map(re.escape, choices)) or "(?!)")

    def render(self, variables: Mapping[str, Any]) -> str:
        return self._template.render({**self._named, **self._prepared(variables)})

    def render_with_controls(self, variables: Mapping[str, Any]) -> Rendering:
        """The text, and the positions of the control tokens that the template wrote."""
        plain = self._prepared(variables)
        stand_ins = _StandIns(self._source + json.dumps(plain, ensure_ascii=False))
        light = _map_strings(plain, lambda text: self._hide_controls(text, stand_ins))
        for message in light["messages"]:
            # Some templates write '<|' + role + '|>', which the role "end" would abuse.
            role = message["role"]
            if role not in _USUAL_ROLES and role not in self._template.literals:
                message["role"] = stand_ins.hide(role[0]) + role[1:]
        full = _map_strings(light, lambda text: self._hide_delimiters(text, stand_ins))
        safe = self._render_hidden(full, stand_ins)
        if full == light:
            return safe
        # A template may quote or escape text that holds a "<". Let it see the delimiters, provided
        # that this assembles no control token.
        faithful = self._render_hidden(light, stand_ins)
        same = [token for _, token in faithful[1]] == [token for _, token in safe[1]]
        return faithful if same else safe

    def _prepared(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        plain = _prepare(variables)
        for message in plain["messages"]:
            text = message.get("content")
            if isinstance(text, str) and (PICTURE_MARK in text or self._reads_only_parts):
                message["content"] = _parts(text)
        return plain

    @cached_property
    def _reads_only_parts(self) -> bool:
        """Some templates for pictures write nothing of a message that is a plain string."""

        def shows(content: object) -> bool:
            variables = {**self._named, "messages": [{"role": "user", "content": content}]}
            with suppress(ModelError):
                return _PROBE in self._template.render(variables)
            return False

        return "image" in self._source and not shows(_PROBE) and shows(_parts(_PROBE))

    def _render_hidden(self, variables: dict[str, Any], stand_ins: "_StandIns") -> Rendering:
        text = stand_ins.reveal_escaped(self._template.render({**self._named, **variables}))
        return stand_ins.reveal(text), list(self._control.find(text))

    def _hide_controls(self, text: str, stand_ins: "_StandIns") -> str:
        pieces, position = [], 0
        for start, _ in self._control.find(text):
            pieces += [text[position:start], stand_ins.hide(text[start])]
            position = start + 1
        return "".join(pieces) + text[position:]

    def _hide_delimiters(self, text: str, stand_ins: "_StandIns") -> str:
        return self._tag_or_delimiter.sub(
            lambda match: match[0] if match[0] in self._tags else stand_ins.hide(match[0]), text
        )


class _StandIns:
    def __init__(self, text_in_use: str) -> None:
        used = set(text_in_use)
        self._free: Iterator[str] = itertools.filterfalse(used.__contains__, map(chr, _STAND_INS))
        self._of: dict[str, str] = {}
        self._originals: dict[int, str] = {}

    def hide(self, char: str) -> str:
        if ord(char) in self._originals:
            return char
        if char not in self._of:
            if (stand_in := next(self._free, None)) is None:
                raise ModelError("the conversation uses too many different rare characters")
            self._of[char], self._originals[ord(stand_in)] = stand_in, char
        return self._of[char]

    def reveal(self, text: str) -> str:
        return text.translate(self._originals)

    def reveal_escaped(self, text: str) -> str:
        """Undo what `tojson(ensure_ascii=True)` did to stand-ins, which still stay hidden."""

        def restore(match: re.Match[str]) -> str:
            char: str = json.loads(f'"{match[0]}"')
            if (original := self._originals.get(ord(char))) is None:
                return match[0]
            return char if original.isascii() else json.dumps(original)[1:-1]

        return _ESCAPED_STAND_IN.sub(restore, text)


def _prepare(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A checked copy that holds nothing but JSON's types, so that a template gets no object."""
    try:
        plain: dict[str, Any] = _map_strings(variables, str)
    except RecursionError:
        raise ModelError("the conversation is nested too deeply") from None
    messages = plain["messages"]
    if not isinstance(messages, list) or not messages:
        raise ModelError("a conversation must be a list of one or more messages")
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        if not role or not isinstance(role, str):
            raise ModelError(f"message {index} must be a dict with a 'role' and a 'content'")
        # Templates differ in the name that they read earlier reasoning under.
        if given := [message[key] for key in _REASONING_KEYS if message.get(key) is not None]:
            message.setdefault("thinking", given[0])
            message["reasoning_content"] = given[0]
    return plain


def _parts(text: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for piece in text.split(PICTURE_MARK):
        parts += [{"type": "text", "text": piece}] * bool(piece) + [{"type": "image"}]
    return parts[:-1] or [{"type": "text", "text": ""}]


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise ModelError(f"a conversation may hold only JSON's types, not {type(value).__name__}")
