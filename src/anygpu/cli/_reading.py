"""Reading a user's text, however it was saved."""

import base64
import io
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import webencodings  # type: ignore[import-untyped]

from anygpu.cli._terminal import note

MOST_PIPED = 16 << 20  # characters, of a prompt or a turn; more than any context holds
_LARGEST_PICTURE = 256 << 20
_SECONDS_TO_HINT = 3.0


def pieces_of(stream: io.BufferedIOBase, name: object) -> Iterator[str]:
    """The text as it arrives, with plain newlines."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in webencodings.iter_decode(iter(stream.read1, b""), "utf-8", "strict")[0]:
            yield newlines.decode(piece)
    except UnicodeDecodeError as error:
        kind, byte = error.encoding.upper(), error.object[error.start]
        raise ValueError(f"{name} is not {kind} text: it has the byte {byte:#04x}") from None
    yield newlines.decode("", final=True)


def _piped_pieces() -> Iterator[str]:
    return pieces_of(cast(Any, sys.stdin.buffer), "stdin")


def _check_length(count: int) -> None:
    if count > MOST_PIPED:
        raise ValueError(f"stdin is over the limit of {MOST_PIPED:,} characters for a prompt")


def piped_lines() -> Iterator[str]:
    """Each line of stdin, as soon as it is whole."""
    rest = ""
    for piece in _piped_pieces():
        *lines, rest = (rest + piece).split("\n")
        yield from lines
        _check_length(len(rest))
    yield rest


def piped_text() -> str:
    """All of stdin; nothing if that is a terminal."""
    if sys.stdin.isatty():
        return ""
    # A parent process may leave a pipe open with no thought of writing to it.
    advice = "anygpu: waiting for stdin to end; with no text to give, add < /dev/null"
    hint, text = threading.Timer(_SECONDS_TO_HINT, note, [advice]), io.StringIO()
    hint.start()
    try:
        for piece in _piped_pieces():
            text.write(piece)
            _check_length(text.tell())
    finally:
        hint.cancel()
    return text.getvalue()


def picture_part(path: Path) -> dict[str, Any]:
    """A file as a part of a message. One that is no picture is refused now, before any download."""
    from anygpu.llm._pictures.decoding import Picture

    with path.open("rb") as file:
        data = file.read(_LARGEST_PICTURE + 1)
    if len(data) > _LARGEST_PICTURE:
        raise ValueError(f"{path} is over the limit of {_LARGEST_PICTURE >> 20} MiB for a picture")
    url = f"data:image/*;base64,{base64.b64encode(data).decode()}"
    Picture(url, str(path))
    return {"type": "image_url", "image_url": {"url": url}}
