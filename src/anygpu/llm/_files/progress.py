"""Download progress, as a callback or as a bar on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anygpu.llm._errors import printable

Progress = Callable[[str, int, int], None]
"""Called with a file's name, the bytes of it done and its size (0 if that is unknown)."""


@contextmanager
def reporting(progress: Progress | bool) -> Iterator[Progress]:
    if callable(progress):
        yield lambda name, done, total: progress(printable(name), done, total)
    elif progress:
        with _bar() as report:
            yield report
    else:
        yield lambda name, done, total: None


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("Downloading {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def report(name: str, done: int, total: int) -> None:
        if name not in tasks:
            tasks[name] = bar.add_task(printable(name, 48), total=total or None)
            bar.start()
        bar.update(tasks[name], completed=done)

    try:
        yield report
    finally:
        if tasks:
            bar.stop()
