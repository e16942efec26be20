"""Writing text that a terminal only displays, whoever wrote it and whatever the encoding."""

import os
import sys
from typing import TextIO

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_IN_A_LINE = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
_IN_A_REPLY = {code: shown for code, shown in _IN_A_LINE.items() if chr(code) not in "\n\t"}


def open_missing_streams() -> None:
    """Python gives None for a stream that was closed when the process started."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def show(text: str, aside: bool = False) -> None:
    """At once, on stdout, or aside on stderr."""
    _write(sys.stderr if aside else sys.stdout, text.translate(_IN_A_REPLY))


def note(line: str, end: str = "\n") -> None:
    """One line on stderr."""
    _write(sys.stderr, line.translate(_IN_A_LINE) + end)
