"""The `--profile` flag."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anygpu as ag
from anygpu.cli._terminal import note


def check_destination(path: Path | None) -> None:
    """Refuse now, rather than after the model has run."""
    if path is not None and not path.parent.is_dir():
        raise ValueError(f"--profile: there is no folder {path.parent}")


@contextmanager
def profiled(path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    with ag.profile() as profile:
        try:
            yield
        finally:
            for line in profile.table().splitlines():
                note(line)
            profile.save(path)
