"""The options of a reply, and their checks."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from anygpu.llm._chat.grammar import Form
from anygpu.llm._chat.guiding import Postponed
from anygpu.llm._chat.turns import Turn
from anygpu.llm._engine.choosing import MOST_ALTERNATIVES, Adjustments, Constraint, Extras
from anygpu.llm._engine.sharing import OWN_SCOPE, Scope
from anygpu.nn.sampling import sampling_settings

MOST_STOPS, LONGEST_STOP = 64, 1024
_LARGEST_CHANGE = 1e6  # of a logit; far below the float32 values that mean "banned"


class ReplyOptions(TypedDict, total=False):
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    constraint: Constraint | None
    schema: Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    min_tokens: int
    ignore_eos: bool
    stop_token_ids: Iterable[int] | None
    cache: bool
    cache_salt: str | None


def _number(name: str, value: object, least: float = -_LARGEST_CHANGE) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not least <= float(value) <= _LARGEST_CHANGE:
        raise ValueError(f"{name} must be from {least:g} to {_LARGEST_CHANGE:g}, not {value}")
    return float(value)


def _stops(stop: str | Sequence[str] | None) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(each, str) for each in stops):
        raise TypeError("stop must be a string or a list of strings")
    if len(stops) > MOST_STOPS or not all(0 < len(each) <= LONGEST_STOP for each in stops):
        raise ValueError(f"stop takes up to {MOST_STOPS} strings of 1 to {LONGEST_STOP} characters")
    return stops


class Sampling:
    """The options after their checks, none of which needs a model."""

    def __init__(
        self,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        constraint: Constraint | None = None,
        schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        min_tokens: int = 0,
        ignore_eos: bool = False,
        stop_token_ids: Iterable[int] | None = None,
        cache: bool = True,
        cache_salt: str | None = None,
    ) -> None:
        self.settings = sampling_settings(temperature, top_k, top_p, min_p, seed)
        self.stops = _stops(stop)
        self._penalties = (
            _number("repetition_penalty", repetition_penalty, 1 / _LARGEST_CHANGE),
            _number("presence_penalty", presence_penalty),
            _number("frequency_penalty", frequency_penalty),
        )
        self._bias = {
            operator.index(token): _number("a logit_bias", bias, -math.inf)
            for token, bias in (logit_bias or {}).items()
        }
        if logprobs is not None and not 0 <= operator.index(logprobs) <= MOST_ALTERNATIVES:
            raise ValueError(f"logprobs must be from 0 to {MOST_ALTERNATIVES}, not {logprobs}")
        self._logprobs, self._constraint = logprobs, constraint
        self.form = Form.of(schema=schema, regex=regex, choices=choices, grammar=grammar)
        if operator.index(min_tokens) < 0:
            raise ValueError(f"min_tokens must be 0 or more, not {min_tokens}")
        self.min_tokens, self._ignore_eos = min_tokens, ignore_eos
        given = () if stop_token_ids is None else stop_token_ids
        self._stop_ids = frozenset(map(operator.index, given))
        if not isinstance(cache_salt, str | None):
            raise TypeError(f"cache_salt must be a string, not {type(cache_salt).__name__}")
        self._cache, self._salt = cache, cache_salt

    def scope(self, message_ends: frozenset[int]) -> Scope:
        if not self._cache:
            return Scope(object(), keeps=False)
        return OWN_SCOPE if self._salt is None else Scope(self._salt, message_ends)

    def end_ids(self, own: frozenset[int], turn: Turn) -> frozenset[int]:
        """Nothing can follow the end of a grammar, so there the model's own always count."""
        return self._stop_ids if self._ignore_eos and turn.matcher is None else self._stop_ids | own

    def extras(
        self, turn: Turn, end_ids: frozenset[int], vocabulary: int, suppressed: Iterable[int]
    ) -> Extras:
        for name, tokens in (("logit_bias", self._bias), ("stop_token_ids", self._stop_ids)):
            for token in tokens:
                if not 0 <= token < vocabulary:
                    raise ValueError(
                        f"{name} names token {token}, outside the vocabulary of {vocabulary:,}"
                    )
        bias = self._bias | {token: -math.inf for token in suppressed if 0 <= token < vocabulary}
        adjusts = bias or self._penalties != (1, 0, 0)
        text = [token for token in turn.ids if token < vocabulary]  # so, no picture's tokens
        adjustments = Adjustments(text, bias, *self._penalties) if adjusts else None
        if self._constraint is not None and turn.constraint is not None:
            raise ValueError(
                "a constraint cannot be combined with a schema, a grammar, a strict or required"
                " call, or a reasoning budget"
            )
        constraint = self._constraint if turn.constraint is None else turn.constraint
        if count := sys.maxsize if self._ignore_eos and turn.matcher else self.min_tokens:
            constraint = Postponed(constraint, end_ids, count, vocabulary)
        return Extras(adjustments, constraint, self._logprobs, turn.matcher)
