"""The disk cache keeps within its caps, and drops the least recently used."""

import os

import pytest

from anygpu._runtime import cache


@pytest.mark.parametrize(("cap", "value"), [("MOST_ENTRIES", 64), ("MOST_BYTES", 64_000)])
def test_the_least_recently_used_entries_go(cap, value, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, cap, value)
    foreign, draft = [tmp_path / "notes.txt", tmp_path / ("a" * 40)], "b" * 40 + "." + "c" * 16
    for file in [*foreign, tmp_path / draft]:
        file.write_text("not an entry")
        os.utime(file, (0, 0))
    for number in range(300):
        cache.store(bytes(980), str(number))
        os.utime(cache._path((str(number),)), (number + 1, number + 1))
        assert cache.load("0") is not None
        assert len(list(tmp_path.iterdir())) <= 64 + len(foreign)
    kept = [number for number in range(300) if cache.load(str(number))]
    assert len(kept) >= 56 and kept == [0, *range(301 - len(kept), 300)]
    assert all(file.exists() for file in foreign) and not (tmp_path / draft).exists()
