"""Decode steps that also check drafts. See `drafting` for where those come from."""

from __future__ import annotations

import time
from collections.abc import Collection

from anygpu.llm._engine.choosing import NO_EXTRAS, Choice, choose
from anygpu.llm._engine.drafting import COSTS_ON_CPUS, COSTS_ON_GPUS, MOST_ROWS, Costs, Drafter
from anygpu.llm._engine.engine import Engine
from anygpu.llm._engine.request import MOST_UNREAD, Request, masks_of
from anygpu.llm._engine.step import Feed, Step

Drafts = dict[Request, list[int]]
# A wider step must be traced once, which takes a GPU as long as many tokens do. So there a reply
# first shows that it repeats itself.
_PROOF_ON_GPUS = 16  # tokens


class Speculation:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        on_gpu = not engine.device.capabilities.simd_registers
        self.costs = Costs(COSTS_ON_GPUS if engine.queues_work else COSTS_ON_CPUS, engine.sizes)
        self._proof = _PROOF_ON_GPUS if on_gpu else 0

    def drafts(self, requests: Collection[Request]) -> Drafts:
        """For a step of one token for each of these. Empty if none would pay."""
        if len(requests) >= MOST_ROWS:
            return {}
        shares = self.costs.shares([self._chances(request) for request in requests])
        return {
            request: draft
            for request, share in zip(requests, shares, strict=True)
            if share and request.drafter and (draft := request.drafter.draft(share))
        }

    def _chances(self, request: Request) -> list[float]:
        # The last step of a prompt is left as it is, for the sake of the first token.
        if not request.speculates or len(request.tokens) == request.prompt_length:
            return []
        if request.drafter is None:
            request.drafter = Drafter(request.tokens, self._engine.network.vocabulary)
        request.drafter.update()
        if request.drafter.foreseen < self._proof:
            return []
        room = min(
            request.limit - len(request.tokens), MOST_UNREAD - len(request.unread), MOST_ROWS
        )
        return request.drafter.chances(room - 1)

    def run(self, plan: dict[Request, Feed], drafts: Drafts) -> None:
        """Take the planned step with the drafts, and hand out all the tokens that it gives."""
        feeds: list[Feed] = []
        rows: dict[Request, int] = {}  # the next that each request has a token in
        for request, (sequence, tokens, settings, _) in plan.items():
            draft = drafts.setdefault(request, [])
            if not self._engine.pages.reserve(sequence, len(sequence.tokens) + 1 + len(draft)):
                draft.clear()
            rows[request] = len(feeds)
            feeds += (Feed(sequence, [t], settings, at) for at, t in enumerate(tokens + draft))
            request.drafted += len(draft)
        owners = [request for request in plan for _ in range(1 + len(drafts[request]))]
        started = time.perf_counter()
        step = self._engine.sample(feeds, False)
        # Rows whose logits nothing changes can all be read at once.
        scored = [NO_EXTRAS._replace(alternatives=owner.extras.alternatives) for owner in owners]
        choices = choose(step, scored, {})()
        self.costs.note(step.bucket.tokens, time.perf_counter() - started)
        while rows := {request: row for request, row in rows.items() if not request.done}:
            _choose_again(step, rows, choices)
            for request, row in list(rows.items()):
                if not request.done:
                    request.take(choices[row])
                if drafts[request][:1] == [choices[row].token] and not request.done:
                    del drafts[request][0]
                    request.accepted += 1
                    rows[request] += 1
                else:
                    del rows[request]
        for request, feed in plan.items():
            feed.sequence.truncate(len(request.tokens) - 1)


def _choose_again(step: Step, rows: dict[Request, int], choices: list[Choice]) -> None:
    """Where penalties or a constraint apply, which follow from the tokens accepted so far."""
    changed = {
        row: request
        for request, row in rows.items()
        if request.extras.adjustments or request.extras.constraint is not None
    }
    if changed:
        extras = [
            changed[row].extras if row in changed else NO_EXTRAS for row in range(len(choices))
        ]
        again = choose(step, extras, masks_of(changed, step.logits.shape[1]))()
        for row in changed:
            choices[row] = again[row]
