"""Opening files, with the operating system's errors turned into ours."""

import io
import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings  # type: ignore[import-untyped]

from anygpu.llm._errors import ModelError, ModelNotFoundError

LARGEST_TEXT = 128 << 20
PICKLE_ADVICE = "pickled weights can run code and are refused; use safetensors or GGUF"


@contextmanager
def open_binary(path: Path) -> Iterator[io.FileIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file")
        with io.FileIO(path) as file:
            yield file
    except ModelError:
        raise
    except FileNotFoundError:
        raise ModelNotFoundError(f"{path} does not exist") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """A text file's content, whichever byte-order mark and line ends it was saved with."""
    with open_binary(path) as file:
        if path.stat().st_size > LARGEST_TEXT:
            raise ModelError(f"{path} is over the limit of {LARGEST_TEXT >> 20} MiB for text")
        raw = file.readall()
    refuse_stand_in(path, raw[:64])
    try:
        text: str = webencodings.decode(raw, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ModelError(f"{path} is not UTF-8 text (byte {error.start}, line {line})") from None
    return text.replace("\r\n", "\n")


def parse_object(text: str | bytes, origin: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{origin} does not hold a JSON object")
    return value


def refuse_stand_in(path: Path, start: bytes) -> None:
    """Name the files that a failed download leaves in place of the real one."""
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelError(f"{path} is a web page, not the file itself; download it again")


def truncated(path: Path, needed: int, size: int) -> ModelError:
    return ModelError(
        f"{path} is truncated or damaged: it has {size:,} bytes and its header needs {needed:,};"
        " the download is probably incomplete"
    )
