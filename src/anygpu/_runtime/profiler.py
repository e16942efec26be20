"""Times each launch with the device's own clock."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anygpu._interrupts import bracket

if TYPE_CHECKING:
    from anygpu._runtime.backend import Span
    from anygpu._runtime.launcher import Command
    from anygpu._runtime.storage import Storage

active: dict[Profile, None] = {}


@dataclasses.dataclass(frozen=True)
class Event:
    """One launch. Times are in seconds, `start` from the start of the profile.

    A rate is None where the work depends on indices in device memory, or is not known.
    """

    operator: str
    kernel: str
    device: str
    shapes: tuple[tuple[int, ...], ...]
    start: float
    duration: float
    gigabytes_per_second: float | None
    flops_per_second: float | None


class Profile:
    """What `anygpu.profile` found: `events` has an entry for each launch."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._started = time.perf_counter()

    def table(self) -> str:
        """Launches of one kernel on the same shapes, added up; the longest first."""
        groups = defaultdict(list)
        for event in self.events:
            groups[event.operator, event.kernel, event.shapes].append(event)
        whole = sum(event.duration for event in self.events) or 1.0
        rows = [("operator", "kernel", "calls", "each µs", "share", "GB/s", "GFLOP/s", "shapes")]
        for (operator, kernel, shapes), events in sorted(
            groups.items(), key=lambda group: -sum(event.duration for event in group[1])
        ):
            total = sum(event.duration for event in events)
            scale = events[0].duration * len(events) / (total or 1.0)  # rates at the mean time
            rates = events[0].gigabytes_per_second, (events[0].flops_per_second or 0) / 1e9
            rows.append(
                (
                    *(operator, kernel, str(len(events))),
                    *(f"{total / len(events) * 1e6:.1f}", f"{total / whole:.1%}"),
                    *(f"{rate * scale:,.1f}" if rate else "" for rate in rates),
                    " ".join("x".join(map(str, shape)) or "()" for shape in shapes),
                )  # type: ignore[arg-type]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, row, "<<>>>>><", widths)).rstrip() for row in rows
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON lines if the name ends in .jsonl, and else a trace that Perfetto opens."""
        records = [dataclasses.asdict(event) for event in self.events]
        if Path(path).suffix == ".jsonl":
            text = "".join(json.dumps(record) + "\n" for record in records)
        else:
            text = json.dumps({"traceEvents": _trace_events(records)})
        Path(path).write_text(text, encoding="utf-8")


def _trace_events(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    tracks = {name: i for i, name in enumerate(dict.fromkeys(r["device"] for r in records), 1)}
    names = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for name, track in tracks.items()
    ]
    return names + [
        {
            "ph": "X",
            "name": record["kernel"],
            "cat": record["operator"],
            "pid": 1,
            "tid": tracks[record["device"]],
            "ts": record["start"] * 1e6,
            "dur": record["duration"] * 1e6,
            "args": record,
        }
        for record in records
    ]


def profile() -> AbstractContextManager[Profile]:
    """Time every launch inside a `with` block, eager or replayed, on any device.

    Launches then run one at a time, so each takes a microsecond or two longer than otherwise.
    """
    found = Profile()

    def start() -> Profile:
        active[found] = None
        return found

    return bracket(start, functools.partial(active.pop, found, None))


def _shapes(value: Any) -> Iterator[tuple[int, ...]]:
    if hasattr(value, "shape"):
        yield value.shape
    elif hasattr(value, "_is_struct"):
        yield from _shapes(tuple(vars(value).values()))
    elif isinstance(value, tuple):
        for item in value:
            yield from _shapes(item)


def run(commands: Sequence[Command], places: Mapping[Storage, Span]) -> None:
    device = commands[0].device
    times = device._measure(commands, places)
    origin = time.perf_counter() - sum(times[-1])  # where the device's clock has its zero
    for command, (start, duration) in zip(commands, times, strict=True):
        known = duration > 0 and not command.program.reports_errors
        traffic = sum(end - first for _, first, end, _ in command.accesses())
        operations = command.work / command.program.slowdown
        for each in list(active):
            each.events.append(
                Event(
                    command.operator or command.program.name,
                    command.program.name,
                    device.name,
                    tuple(_shapes(command.arguments)),
                    max(0.0, origin + start - each._started),
                    duration,
                    traffic / duration / 1e9 if known else None,
                    operations / duration if known and command.counted else None,
                )
            )
