"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Iterator

import anygpu as ag
from anygpu.llm._engine.choosing import MOST_ALTERNATIVES, Choice, log_probabilities
from anygpu.llm._engine.requests import Requests


def score_prompt(requests: Requests, ids: list[int], alternatives: int) -> Iterator[list[Choice]]:
    """A step's worth at a time: each token but the first, and the likeliest ones in its place."""
    done = 1
    for logits in requests.logits_in_turn(ids[:-1]):
        following = ids[done : done + len(logits)]
        done += len(logits)
        scores = log_probabilities(logits)
        targets = ag.asarray(following, dtype=ag.int32, device=logits.device)[:, None]
        own = ag.take_along_axis(scores, targets, axis=1)[:, 0].tolist()
        likeliest: list[tuple[tuple[int, float], ...]] = [()] * len(own)
        if alternatives:
            # One count for all who want any, so that the search compiles once.
            found = ag.topk(scores, min(MOST_ALTERNATIVES, scores.shape[1]))
            values, tokens = (part[:, :alternatives].tolist() for part in found)
            likeliest = [tuple(zip(*row, strict=True)) for row in zip(tokens, values, strict=True)]
        yield list(map(Choice, following, own, likeliest))
