"""Penalties, biases, constraints and log-probabilities: what follows a step if a request asks.

The step has sampled from the plain logits by then. Those are changed where they lie, and sampled
again, so that a request without any of this pays nothing.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import anygpu as ag
from anygpu import Array
from anygpu.llm._engine.step import Step
from anygpu.nn.sampling import EDIT, edit_logits, mask_logits, sample

MOST_ALTERNATIVES = 20


class Constraint(Protocol):
    """Limits the tokens of one reply. It is called from whichever thread runs the model."""

    def allowed(self) -> NDArray[Any] | None:
        """32-bit integers, in which bit `t % 32` of word `t // 32` says that token t may be next.

        Tokens past the last word may not. None allows every token.
        """

    def accept(self, token: int) -> None:
        """Note the token that was chosen."""


class Helper(Protocol):
    """What a constraint needs for as long as its request runs."""

    def start(self) -> object:
        """Called by the reply's reader, so that no other reply waits for it."""

    def close(self) -> None: ...


class Choice(NamedTuple):
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Adjustments:
    """One reply's changes to the logits: a divisor and an offset for each token that has any."""

    def __init__(
        self,
        prompt: list[int],
        bias: Mapping[int, float],
        repetition: float,
        presence: float,
        frequency: float,
    ) -> None:
        self._bias, self._penalties = bias, (repetition, presence, frequency)
        self._counts: Counter[int] = Counter()
        seen = set(prompt) if repetition != 1 else set()
        self._places = {token: place for place, token in enumerate(seen | bias.keys())}
        edits = [(t, repetition if t in seen else 1, bias.get(t, 0)) for t in self._places]
        self._edits = np.array(edits, EDIT)

    @property
    def edits(self) -> NDArray[Any]:
        return self._edits[: len(self._places)]

    def note(self, token: int) -> None:
        repetition, presence, frequency = self._penalties
        self._counts[token] += 1
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._edits):
            self._edits = np.concatenate([self._edits, np.zeros(place + 64, EDIT)])
        offset = self._bias.get(token, 0) - presence - frequency * self._counts[token]
        self._edits[place] = token, repetition, offset


class Extras(NamedTuple):
    """What a request asks for beyond plain sampling."""

    adjustments: Adjustments | None = None
    constraint: Constraint | None = None
    alternatives: int | None = None  # None for no log-probabilities
    helper: Helper | None = None


NO_EXTRAS = Extras()


def checked_mask(allowed: NDArray[Any], vocabulary: int) -> NDArray[np.uint32]:
    given = np.asarray(allowed)
    if given.ndim != 1 or given.dtype not in (np.int32, np.uint32):
        raise TypeError(
            f"a constraint allows tokens by a flat array of 32-bit integers, not {given.dtype} of"
            f" shape {given.shape}"
        )
    words = np.zeros(math.ceil(vocabulary / 32), np.uint32)
    words[: len(given)] = given[: len(words)].view(np.uint32)
    words[-1] &= 0xFFFFFFFF >> -vocabulary % 32
    if not words.any():
        raise ValueError("the constraint allows no token")
    return words


def log_probabilities(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - ag.log(ag.exp(shifted).sum(axis=1, keepdims=True))


@ag.jit
def _score(logits: Array, scores: Array, best: Array, best_tokens: Array) -> None:
    scores[...] = log_probabilities(logits)
    if best.size:
        best[...], best_tokens[...] = ag.topk(scores, best.shape[1])


def choose(
    step: Step, extras: Sequence[Extras], masks: Mapping[int, NDArray[np.uint32]]
) -> Callable[[], list[Choice]]:
    """Queue the choice for each row of a step that has run. Calling the result waits for it."""
    logits, device, rows = step.logits, step.logits.device, len(extras)
    counts = [each.alternatives for each in extras if each.alternatives is not None]
    if counts:
        # One count for all who want any, so that the search compiles once.
        shape = len(logits), min(MOST_ALTERNATIVES, logits.shape[1]) * any(counts)
        scores, best = ag.empty_like(logits), ag.empty(shape, dtype=ag.float32, device=device)
        best_tokens = ag.empty(shape, dtype=ag.int32, device=device)
        _score(logits, scores, best, best_tokens)
    edits = {row: e.adjustments.edits for row, e in enumerate(extras) if e.adjustments}
    if edits or masks:
        edit_logits(logits, edits)
        mask_logits(logits, masks)
        sample(logits, step.settings, out=step.sampled)
    reads = [step.sampled._read_later()]
    if counts:
        chosen = ag.take_along_axis(scores, step.sampled[:, None], axis=1)[:, 0]
        reads += [array._read_later() for array in (chosen, best_tokens, best) if array.size]

    def wait() -> list[Choice]:
        tokens, *scored = (read().tolist() for read in reads)
        choices = list(map(Choice, tokens[:rows]))
        for row, count in enumerate(map(operator.attrgetter("alternatives"), extras)):
            if count is not None:
                likeliest = zip(*(part[row][:count] for part in scored[1:]), strict=True)
                choices[row] = Choice(tokens[row], scored[0][row], tuple(likeliest))
        return choices

    return wait
