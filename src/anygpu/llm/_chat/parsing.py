"""A reply's text, sorted as it arrives into the answer, the reasoning and tool calls.

The result is the same however the text is cut. What looks like a call but cannot be read as one
becomes part of the answer, so nothing is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from anygpu.llm._chat.calls import Parameters, ToolCall, new_id
from anygpu.llm._chat.syntax import HARMONY_MARKERS, Calling, Thinking

State = Literal["start", "reasoning", "answer", "call"]


@dataclass
class Builder:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Parser:
    """For the families that put markers around their reasoning and their calls."""

    def __init__(
        self, thinking: Thinking | None, calling: Calling | None, tools: Parameters, reasons: bool
    ) -> None:
        """`reasons` says that the prompt has opened the reasoning already."""
        self._thinking, self._calling, self._tools = thinking, calling, tools
        self._state: State = "reasoning" if reasons else "start"
        self._unread = ""  # may be the start of a marker
        self._space = ""  # dropped if a marker comes next
        self._after_marker = reasons
        self._call: list[str] = []
        self._shards = Builder()

    @property
    def spelling(self) -> str:
        """All the markers. The control tokens among them must reach `push` as their text."""
        thinking, calling = self._thinking, self._calling
        markers = [thinking.opening, thinking.closing] if thinking else []
        if calling:
            markers += [calling.opening, calling.closing, *calling.inner, *calling.around]
        return " ".join(markers)

    def push(self, text: str, last: bool = False) -> Builder:
        text = self._unread + text
        while text:
            markers = self._markers()
            at, marker = _first_marker(text, markers, whole_only=last)
            if self._state == "start" and text[:at].strip():
                self._begin_answer(text.lstrip()[0])
                continue
            self._take(text[:at])
            text = text[at + len(marker) :]
            if not marker:
                break
            self._meet(marker)
        self._unread = text
        if last:
            self._finish()
        parts, self._shards = self._shards, Builder()
        return parts

    def _markers(self) -> Sequence[str]:
        thinking, calling = self._thinking, self._calling
        if self._state == "reasoning":
            return [thinking.closing] if thinking else []
        # Reasoning comes first or not at all, so an answer can speak of its markers.
        markers = [thinking.opening] if thinking and self._state == "start" else []
        if calling is None or not calling.opening:
            return markers
        if self._state == "call":
            return [calling.closing or calling.opening]
        return [*markers, calling.opening, *calling.around]

    def _begin_answer(self, first: str) -> None:
        unmarked = self._calling is not None and not self._calling.opening
        self._state = "call" if unmarked and first == "{" else "answer"

    def _meet(self, marker: str) -> None:
        if self._state == "call":
            if not self._read_call():
                self._call.append(marker)  # it may be inside an argument
            elif self._calling and self._calling.closing:
                self._enter("answer")
        elif self._state == "reasoning":
            self._enter("start")
            self._thinking = None
        elif self._thinking and marker == self._thinking.opening:
            self._enter("reasoning")
        elif self._calling and marker == self._calling.opening:
            self._state = "call"

    def _enter(self, state: State) -> None:
        self._state, self._space, self._after_marker = state, "", True

    def _take(self, text: str) -> None:
        if self._state == "call":
            self._call.append(text)
            return
        text = text.lstrip() if self._after_marker else self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        self._after_marker &= not shown
        if self._state == "reasoning":
            self._shards.reasoning += shown
        else:
            self._shards.text += shown

    def _read_call(self) -> bool:
        if self._calling is None:
            return False
        try:
            found = self._calling.read("".join(self._call), self._tools)
        except (ValueError, RecursionError):
            return False
        self._shards.calls += [ToolCall(new_id(), name, arguments) for name, arguments in found]
        self._call, self._space = [], ""
        return True

    def _finish(self) -> None:
        if self._state == "call" and not self._read_call():
            self._shards.text += self._space + self._unreadable_call()
        elif self._state != "reasoning":
            self._shards.text += self._space

    def _unreadable_call(self) -> str:
        return (self._calling.opening if self._calling else "") + "".join(self._call)


class HarmonyParser(Parser):
    """gpt-oss writes a series of messages, each with a header that says what it is."""

    _header: str | None = ""

    @property
    def spelling(self) -> str:
        return " ".join(HARMONY_MARKERS)

    def _begin_answer(self, first: str) -> None:
        self._state = "answer"

    def _markers(self) -> Sequence[str]:
        return ["<|end|>" if self._header is None else "<|message|>"]

    def _take(self, text: str) -> None:
        if self._header is None:
            super()._take(text)
        else:
            self._header += text

    def _meet(self, marker: str) -> None:
        header, self._header = self._header, None
        if header is None:
            self._finish()
            self._state, self._header = "answer", ""
        elif "to=" in header:
            self._state, self._call = "call", [header + marker]
        else:
            self._state = "reasoning" if "analysis" in header else "answer"
        self._space = ""

    def _finish(self) -> None:
        if self._header is None:
            super()._finish()
        elif "<|" not in self._header:  # the model wrote no header at all
            self._shards.text += self._header

    def _unreadable_call(self) -> str:
        return "".join(self._call[1:])


def _first_marker(text: str, markers: Sequence[str], whole_only: bool) -> tuple[int, str]:
    """Where the first one is, and which. Otherwise, where the text's end may be starting one."""
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        return min(found)
    longest = 0 if whole_only else max(map(len, markers), default=0)
    for at in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return at, ""
    return len(text), ""
