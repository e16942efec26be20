"""The `--profile` flag."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anygpu as ag
from anygpu.cli._terminal import note


def check_destination(path: Path | None, option: str = "--profile") -> None:
    """Refuse now, rather than after the model has run."""
    if path is None:
        return
    if path.is_file() and path.suffix not in (".json", ".jsonl"):
        raise ValueError(f"{option} would overwrite {path}; give a name that ends in .json")
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise ValueError(f"{option} cannot write {path}: {error.strerror}") from None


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
