"""A turn of a chat: its prompt, and how its reply is constrained and read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from anygpu._interrupts import fork_safe_lock
from anygpu.llm._chat import syntax
from anygpu.llm._chat.conversation import checked_messages, checked_tools
from anygpu.llm._chat.parsing import HarmonyParser, Parser
from anygpu.llm._chat.prompting import Prompter
from anygpu.llm._engine.choosing import Constraint
from anygpu.llm._errors import ModelError
from anygpu.llm._text import Tokenizer

if TYPE_CHECKING:
    from anygpu.llm._chat.grammar import Grammars

_EFFORTS = ("low", "medium", "high")
_OUR_VARIABLES = {"self", "messages", "tools", "add_generation_prompt"}
_LONGEST_OPENING = 16  # tokens


class Turn(NamedTuple):
    ids: list[int]
    parser: Parser | None
    constraint: Constraint | None


class Chat:
    """What one model's turns share. Threads may share it too."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._prompters = [Prompter(tokenizer, with_tools) for with_tools in (False, True)]
        self._grammars: Grammars | None = None
        self._indexing = fork_safe_lock()

    def turn(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        schema: Mapping[str, Any] | None = None,
        reasoning: bool | str | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Turn:
        offered = [] if tool_choice == "none" else checked_tools(tools)
        callable_ = _callable_tools(offered, tool_choice)
        prompter = self._prompters[bool(offered)]
        variables = _variables(reasoning, template_options or {})
        ids = prompter.encode(checked_messages(messages), offered, variables)

        thinking, calling, constraint = prompter.thinking, prompter.calling, None
        ending = self._tokenizer.decode(ids[-_LONGEST_OPENING:]).rstrip()
        reasons = thinking is not None and ending.endswith(thinking.opening)
        harmony = thinking is syntax.HARMONY_THINKING
        required = tool_choice not in ("auto", "none")
        if required or schema is not None:
            closed = thinking is not None and ending.endswith(thinking.closing)
            constraint = self._indexed().constraint(
                None if required else schema, callable_, None if closed else thinking, reasons
            )
            calling = syntax.TAGGED_JSON  # one form that a grammar can hold any model to
            if harmony:  # whose header is forced, and so is as plain as any other marker
                thinking = syntax.FORCED_HARMONY
        if thinking is None and not offered:
            return Turn(ids, None, constraint)
        kind = HarmonyParser if thinking is syntax.HARMONY_THINKING else Parser
        return Turn(
            ids, kind(thinking, calling if offered else None, callable_, reasons), constraint
        )

    def _indexed(self) -> Grammars:
        from anygpu.llm._chat.grammar import Grammars  # llguidance is an extra

        with self._indexing:
            self._grammars = self._grammars or Grammars(self._tokenizer)
        return self._grammars


def _callable_tools(tools: list[dict[str, Any]], choice: str) -> dict[str, Mapping[str, Any]]:
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if choice in ("auto", "none") or (choice == "required" and parameters):
        return parameters
    if choice not in parameters:
        raise ModelError(f"tool_choice is {choice!r}, but there is no such tool")
    return {choice: parameters[choice]}


def _variables(reasoning: bool | str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    if taken := _OUR_VARIABLES & given.keys():
        raise ModelError(f"template_options cannot set {min(taken)!r}")
    if reasoning is None:
        return dict(given)
    if not isinstance(reasoning, bool) and reasoning not in _EFFORTS:
        raise ModelError(f"reasoning must be True, False or one of {_EFFORTS}, not {reasoning!r}")
    # gpt-oss always reasons, so the least effort is the nearest to none.
    effort = {} if reasoning is True else {"reasoning_effort": reasoning or "low"}
    return {"enable_thinking": bool(reasoning), "thinking": bool(reasoning), **effort, **given}
