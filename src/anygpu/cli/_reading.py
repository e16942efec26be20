"""Reading a user's text, however it was saved."""

import codecs
import io
from collections.abc import Iterator

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def lines_of(stream: io.BufferedReader, name: object) -> Iterator[str]:
    """Each line as soon as it arrives, ending in a plain newline. The stream is then closed."""
    wide = stream.peek(2).startswith(_WIDE_MARKS)
    with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig") as text:
        try:
            yield from text
        except UnicodeDecodeError as error:
            kind, byte = "UTF-16" if wide else "UTF-8", error.object[error.start]
            raise ValueError(f"{name} is not {kind} text: it has the byte {byte:#04x}") from None
