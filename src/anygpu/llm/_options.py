"""The options of a reply, and their checks."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from anygpu.llm._engine.choosing import MOST_ALTERNATIVES, Adjustments, Constraint, Extras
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

    def extras(self, prompt: list[int], vocabulary: int, suppressed: Iterable[int]) -> Extras:
        for token in self._bias:
            if not 0 <= token < vocabulary:
                raise ValueError(
                    f"logit_bias names token {token}, outside the vocabulary of {vocabulary:,}"
                )
        bias = self._bias | {token: -math.inf for token in suppressed if 0 <= token < vocabulary}
        adjusts = bias or self._penalties != (1, 0, 0)
        adjustments = Adjustments(prompt, bias, *self._penalties) if adjusts else None
        return Extras(adjustments, self._constraint, self._logprobs)
