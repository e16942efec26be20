"""A run's progress on stderr."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

Report = Callable[[int, int, float], None]  # the steps done, their total, and the last one's loss
_SECONDS_BETWEEN_LINES = 10.0


class _Status:
    """Times the steps after the first, which compiles."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None

    def __call__(self, done: int, total: int, loss: float) -> str:
        line, now = f"step {done:,} of {total:,}, loss {loss:.4f}", time.monotonic()
        self._first = first, start = self._first or (done, now)
        if not first < done < total:
            return line
        seconds = round((now - start) / (done - first) * (total - done))
        return f"{line}, {timedelta(seconds=seconds)} left"


@contextmanager
def reporting(progress: Report | bool) -> Iterator[Report]:
    status, shown = _Status(), -_SECONDS_BETWEEN_LINES

    def write_line(done: int, total: int, loss: float) -> None:
        nonlocal shown
        line = status(done, total, loss)
        if done == total or time.monotonic() >= shown + _SECONDS_BETWEEN_LINES:
            print(line, file=sys.stderr, flush=True)
            shown = time.monotonic()

    if callable(progress):
        yield progress
    elif not progress or sys.stderr is None:
        yield lambda done, total, loss: None
    elif not sys.stderr.isatty():
        yield write_line
    else:
        from rich import progress as bars
        from rich.console import Console

        columns, console = (bars.BarColumn(), "{task.description}"), Console(stderr=True)
        with bars.Progress(*columns, console=console, redirect_stdout=False) as bar:
            task = bar.add_task("compiling", total=None)
            yield lambda done, total, loss: bar.update(
                task, completed=done, total=total, description=status(done, total, loss)
            )
