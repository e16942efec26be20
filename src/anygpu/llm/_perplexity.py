"""How well a model predicts a text."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import anygpu as ag
from anygpu.llm._engine.choosing import log_probabilities
from anygpu.llm._errors import ModelError
from anygpu.llm._model import Model


class Perplexity(NamedTuple):
    value: float
    standard_error: float
    tokens: int  # that were predicted


def perplexity(
    model: Model, text: str, window: int, report: Callable[[int, int], None] = lambda *_: None
) -> Perplexity:
    """Each token but the first is predicted once, from up to `window` tokens before it.

    The text is cut into pieces of that length, each of which starts afresh, with the model's start
    token if it has one. `report` gets the tokens done and their total.
    """
    tokenizer = model._needed_tokenizer()
    start = [t for t in tokenizer.encode("", add_special=True)[:1] if t == tokenizer.bos_id]
    ids = start + tokenizer.encode(text)
    if len(ids) < 2 or window < 2:
        raise ModelError("perplexity needs a text and a context of two tokens or more")
    scores: list[float] = []
    while (first := len(scores)) < len(ids) - 1:
        lead = start if first else []
        targets = ids[first + 1 : first + 1 + window - len(lead)]
        scores += _scores(model, lead + ids[first : first + len(targets) + 1])[len(lead) :]
        report(len(scores), len(ids) - 1)
    if not np.isfinite(scores).all():
        raise FloatingPointError("the model's logits are NaN or infinite")
    value = math.exp(min(-float(np.mean(scores)), 700))
    return Perplexity(value, value * float(np.std(scores)) / math.sqrt(len(scores)), len(scores))


def _scores(model: Model, ids: list[int]) -> list[float]:
    """The log-probability of each token after the first."""
    scores: list[float] = []
    with model._requests.logits(model._checked(ids[:-1])) as steps:
        for logits in steps:
            following = ids[len(scores) + 1 : len(scores) + 1 + len(logits)]
            targets = ag.asarray(following, dtype=ag.int32, device=model.device)[:, None]
            scores += ag.take_along_axis(log_probabilities(logits), targets)[:, 0].tolist()
    return scores
