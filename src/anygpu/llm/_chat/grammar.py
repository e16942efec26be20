"""Holding a reply to a JSON schema, or to a call of a tool, with llguidance."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu.lang import ceil_div
from anygpu.llm._chat.calls import Parameters
from anygpu.llm._chat.syntax import TAGGED_JSON, Thinking
from anygpu.llm._errors import ModelError, install_command
from anygpu.llm._text import Tokenizer

try:
    import llguidance
except ImportError:
    raise ModelError(
        f"a schema or a required tool call needs llguidance: {install_command('serve')}"
    ) from None

DEEPEST_SCHEMA = 32
LONGEST_SCHEMA = 1 << 18
# With free white space, a weak model can write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _Vocabulary:
    """A tokenizer as llguidance wants to see it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*map(tokenizer.token_bytes, range(len(tokenizer)))]
        self.end_ids = sorted(token for token in tokenizer.end_ids if token < len(tokenizer))
        if not self.end_ids:
            raise ModelError("this model has no end token, so it cannot follow a schema")
        self.eos_token_id = self.end_ids[0]
        special = tokenizer._control.ids | tokenizer.end_ids
        self.special_token_ids = sorted(token for token in special if token < len(tokenizer))
        self._ids = {data: token for token, data in enumerate(self.tokens) if token not in special}

    def __call__(self, data: bytes) -> list[int]:
        ids = self._tokenizer.encode(data.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        ids = []  # the tokenizer added a space or composed an accent, so take the longest pieces
        while data:
            size = next((n for n in range(min(len(data), 32), 1, -1) if data[:n] in self._ids), 1)
            ids.append(self._ids[data[:size]])
            data = data[size:]
        return ids


class Grammars:
    """Makes the constraints of one model. Indexing its vocabulary takes a moment, once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = _Vocabulary(tokenizer)
        wrapped = llguidance.TokenizerWrapper(vocabulary)
        self._index = llguidance.LLTokenizer(wrapped, eos_token=vocabulary.end_ids)

    def constraint(
        self, schema: object, tools: Parameters, thinking: Thinking | None, reasons: bool
    ) -> "Guided":
        """Allows an answer that follows `schema`, unless that is None, or a call of a tool."""
        rules = [] if schema is None else [_rule(schema)]
        for name, parameters in tools.items():
            opening = f'{TAGGED_JSON.opening}\n{{"name": {json.dumps(name)}, "arguments": '
            closing = f"}}\n{TAGGED_JSON.closing}"
            arguments = _rule({**parameters, "type": "object"})
            rules.append(f"{json.dumps(opening)} {arguments} {json.dumps(closing)}")
        lead = r"/[ \n]{1,2}/? " if thinking else ""
        lark = f"start: {lead}body\nbody: " + "\n| ".join(rules)
        matcher = llguidance.LLMatcher(self._index, lark, log_level=0)
        if matcher.is_error():
            reason = matcher.get_error().splitlines()[0]
            raise ModelError(f"the schema cannot be enforced: {reason}")
        return Guided(matcher, self._tokenizer, thinking, reasons)


def _rule(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise ModelError(f"a schema must be a JSON object, not {type(schema).__name__}")
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        inside = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [v for values in inside for v in values if isinstance(v, Mapping | list | tuple)]
    if level:
        raise ModelError(f"the schema is nested deeper than the limit of {DEEPEST_SCHEMA}")
    text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    if len(text) > LONGEST_SCHEMA:
        raise ModelError(f"the schema is over the limit of {LONGEST_SCHEMA >> 10} KiB")
    return f"%json {text}"


class Guided:
    """A `Constraint` that leaves any reasoning free, and holds what follows to a grammar."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        tokenizer: Tokenizer,
        thinking: Thinking | None,
        reasons: bool,
    ) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        thinking = thinking or Thinking("", "")
        self._closing = thinking.closing.encode()
        self._answer_opening = tokenizer.encode(thinking.answer_opening, parse_special=True)
        opening = [] if reasons else tokenizer.encode(thinking.opening, parse_special=True)
        # Where an answer needs a header, the reasoning comes first. Elsewhere it is on offer.
        self._forced, self._offered = (opening, []) if self._answer_opening else ([], opening)
        if self._offered and matcher.validate_tokens(self._offered[:1]):
            self._offered = []
        self._reasoning: bytes | None = b"" if reasons or self._forced else None  # its last bytes

    def allowed(self) -> NDArray[np.uint32]:
        flags = np.zeros(ceil_div(len(self._tokenizer), 32) * 32, np.uint8)
        if self._forced:
            flags[self._forced[0]] = 1
        elif self._reasoning is not None:
            flags[: len(self._tokenizer)] = 1
            flags[[token for token in self._tokenizer.end_ids if token < len(flags)]] = 0
        else:
            words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
            self._check()
            for token in self._offered[:1]:
                words[token // 32] |= np.uint32(1 << token % 32)
            return words
        return np.packbits(flags, bitorder="little").view(np.uint32)

    def accept(self, token: int) -> None:
        offered, self._offered = self._offered, []
        if self._forced:
            self._forced = self._forced[1:]
        elif self._reasoning is not None:
            self._reasoning = self._reasoning[-len(self._closing) :]
            self._reasoning += self._tokenizer.token_bytes(token)
            if self._closing in self._reasoning:
                self._reasoning, self._forced = None, self._answer_opening
        elif offered[:1] == [token]:
            self._reasoning, self._forced = b"", offered[1:]
        else:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            raise ModelError(f"the schema could not be followed: {reason}")
