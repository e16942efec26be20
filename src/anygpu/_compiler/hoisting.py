"""Moves operators earlier where that frees memory.

An operator that takes over an epilogue runs in the epilogue's place. For a weight's gradient that
is after the whole backward pass, until when it would keep its layer's activations alive.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from anygpu._compiler.nodes import Producer
from anygpu._core.operator import Operator
from anygpu._runtime.storage import Storage

_LEAST_DISTANCE = 32  # operators; a shorter move saves little, and may add a barrier


def hoisted(operators: list[Operator], kept: Collection[Storage]) -> list[Operator]:
    def size(storages: Iterable[Storage]) -> int:
        return sum(each.size for each in storages if each.placeholder and each not in kept)

    written: dict[Storage, int] = {}  # the last place of a write, and of any use
    used: dict[Storage, int] = {}
    places = []
    for place, operator in enumerate(operators):
        reads, writes = set(operator.reads()), set(operator.writes())
        waits = [written.get(each, 0) for each in reads] + [used.get(each, 0) for each in writes]
        earliest = max(waits, default=0)
        frees = isinstance(operator, Producer) and size(reads) > 2 * size(writes)
        places.append(new := earliest if frees and place - earliest >= _LEAST_DISTANCE else place)
        written.update(dict.fromkeys(writes, new))
        used.update({each: max(new, used.get(each, 0)) for each in reads | writes})
    # The sort is stable, so each stays after those that it waits for.
    return [operators[at] for at in sorted(range(len(places)), key=places.__getitem__)]
