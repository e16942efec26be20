"""Speculative decoding: drafts from the text so far, and how many of them a step should check.

A draft's tokens ride in a decode step as further rows of their sequence. Each row is sampled as it
would be in a step of its own, from the same seed and position, and counts only if the token before
it was the draft's. So drafts change neither the distribution nor the tokens that a seed gives.
"""

from __future__ import annotations

import itertools
import statistics
from collections import deque
from collections.abc import Sequence

MOST_ROWS = 16
# What a step of so many rows costs, in steps of one. Wider kernels leave a CPU's cores no time to
# spare, and a GPU's much.
COSTS_ON_CPUS = {1: 1.0, 4: 1.9, 8: 3.4, 16: 6.4}
COSTS_ON_GPUS = {1: 1.0, 4: 1.4, 8: 1.9, 16: 3.0}
_LEAST_GAIN = 1.1
_ORDERS = (6, 2)  # the lengths of the n-grams that are looked up
_LONGEST_MATCH = 16
# By the bit length of a match's length: the chance that it goes on, until a reply shows otherwise.
_PRIORS = (0.0, 0.0, 0.3, 0.55, 0.75, 0.9)
_PRIOR_WEIGHT, _MEMORY = 4, 0.98
_SAMPLES, _LEAST_SAMPLES, _SAMPLES_LAST = 15, 5, 2000  # of steps
_TOLERATED = 1.25


class Drafter:
    """Finds where the end of a text has come before, and learns how often that goes on alike."""

    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        """`tokens` is the reply's own list, which only grows."""
        self._tokens, self._vocabulary, self._seen = tokens, vocabulary, len(tokens)
        # Each n-gram, with the latest place that follows it.
        self._places = {
            order: dict(zip(_ngrams(tokens[:-1], order), itertools.count(order)))
            for order in _ORDERS
        }
        self._source = self._length = 0  # the place of the next token's twin; the match before it
        self._hits = [prior * _PRIOR_WEIGHT for prior in _PRIORS]
        self._trials = [float(_PRIOR_WEIGHT)] * len(_PRIORS)
        self.foreseen = 0  # tokens that it would have drafted rightly
        self._look_up()

    def update(self) -> None:
        while self._seen < len(self._tokens):
            is_hit = self._length > 0 and self._tokens[self._source] == self._tokens[self._seen]
            level = self._length.bit_length()
            self._hits[level] = self._hits[level] * _MEMORY + is_hit
            self._trials[level] = self._trials[level] * _MEMORY + 1
            self.foreseen += is_hit
            self._source += 1
            self._length = min(self._length + 1, _LONGEST_MATCH) if is_hit else 0
            self._seen += 1
            self._look_up()

    def _look_up(self) -> None:
        tokens, end = self._tokens, self._seen
        for order, places in self._places.items():
            if end >= order:
                ngram = tuple(tokens[end - order : end])
                place, places[ngram] = places.get(ngram), end
                if place is not None and self._length < _LONGEST_MATCH:
                    length, most = order, min(place, _LONGEST_MATCH)
                    while length < most and tokens[place - length - 1] == tokens[end - length - 1]:
                        length += 1
                    if length > self._length:
                        self._source, self._length = place, length

    def chances(self, most: int) -> list[float]:
        """For each token of a draft, that it and all before it will be accepted."""
        found, chance = [], 1.0
        for length in range(self._length, self._length + most) if self._length else ():
            level = min(length, _LONGEST_MATCH).bit_length()
            found.append(chance := chance * self._hits[level] / self._trials[level])
        return found

    def draft(self, count: int) -> list[int]:
        """A twin that runs into the text's end repeats itself. Pictures' ids are never drafted."""
        twin = itertools.cycle(self._tokens[self._source : self._source + count])
        return list(itertools.takewhile(self._vocabulary.__gt__, itertools.islice(twin, count)))


def _ngrams(tokens: list[int], order: int) -> zip[tuple[int, ...]]:
    return zip(*(tokens[start:] for start in range(order)), strict=False)


class Costs:
    """What wider steps cost: as assumed, unless they have been measured to cost much more.

    While the assumption holds, a repeated request takes the same steps, and so rounds alike.
    """

    def __init__(self, assumed: dict[int, float], sizes: Sequence[int]) -> None:
        self._assumed = {size: cost for size, cost in assumed.items() if size in sizes}
        self._costs = dict(self._assumed)
        self._seconds = {size: deque[float](maxlen=_SAMPLES) for size in self._assumed}
        self._steps = 0

    def note(self, rows: int, seconds: float) -> None:
        """The time of a step of one token for each row."""
        if rows not in self._seconds:
            return
        self._seconds[rows].append(seconds)
        self._steps += 1
        if self._steps % _SAMPLES_LAST == 0:  # so that a size that was given up is tried again
            for size in self._assumed.keys() - {1}:
                self._seconds[size].clear()
            self._costs = dict(self._assumed)
        if self._steps % _LEAST_SAMPLES == 0 and len(self._seconds[1]) >= _LEAST_SAMPLES:
            one = statistics.median(self._seconds[1])
            for size, samples in self._seconds.items():
                if len(samples) >= _LEAST_SAMPLES and one > 0:
                    measured, assumed = statistics.median(samples) / one, self._assumed[size]
                    self._costs[size] = measured if measured > _TOLERATED * assumed else assumed

    def shares(self, chances: Sequence[list[float]]) -> list[int]:
        """How many draft tokens each reply should get, for the most tokens in a given time."""
        count, shares = len(chances), [0] * len(chances)
        sizes = [size for size in self._costs if size >= count]
        ranked = sorted((-chance, reply) for reply, own in enumerate(chances) for chance in own)
        if sizes and ranked:
            best, taken = _LEAST_GAIN * count / self._costs[sizes[0]], 0
            for size in sizes:
                expected = count - sum(chance for chance, _ in ranked[: size - count])
                if (speed := expected / self._costs[size]) > best:
                    best, taken = speed, size - count
            for _, reply in ranked[:taken]:
                shares[reply] += 1
        return shares
