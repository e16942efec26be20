"""A disposable disk cache. Whatever goes wrong with it is a miss."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

_DIGEST_BYTES = 20


def folder() -> Path:
    if chosen := os.environ.get("ANYGPU_CACHE_DIR"):
        return Path(chosen)
    return _default_folder()


@functools.cache
def _default_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("anygpu", appauthor=False)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\0".join(parts)).digest()[:_DIGEST_BYTES]


def _path(key: tuple[str, ...]) -> Path:
    return folder() / _digest(*(part.encode() for part in key)).hex()


def load(*key: str) -> bytes | None:
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    data = entry[_DIGEST_BYTES:]
    return data if entry[:_DIGEST_BYTES] == _digest(path.name.encode(), data) else None


def store(data: bytes, *key: str) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft.write_bytes(_digest(path.name.encode(), data) + data)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def source_stamp(package: Path) -> str:
    """Changes whenever a Python file under `package` does, or a module that it shares beside it."""
    if package.is_file():
        return _digest(package.read_bytes()).hex()
    shared = package.parent.glob("*.py") if (package.parent / "__init__.py").exists() else ()
    return _digest(*(path.read_bytes() for path in sorted([*package.rglob("*.py"), *shared]))).hex()
