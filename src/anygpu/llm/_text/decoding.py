"""Tokens to bytes, and bytes to text as it arrives."""

import codecs
import re
from collections.abc import Callable

Spelling = Callable[[str], bytes]
"""From a token as its vocabulary writes it to the bytes that it stands for."""

SPACE_MARK = "\u2581"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_alphabet() -> list[str]:
    """The visible character that byte-level vocabularies write for each byte."""
    spare = iter(range(256, 512))
    return [
        chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare))
        for byte in range(256)
    ]


_BYTE_OF = {char: byte for byte, char in enumerate(byte_alphabet())}


def byte_level_bytes(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[char] for char in token)
    except KeyError:
        return token.encode()


def sentencepiece_bytes(token: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    return token.replace(SPACE_MARK, " ").encode()


def wordpiece_bytes(token: str) -> bytes:
    if token.startswith("##"):
        return token[2:].encode()
    return (token if token.startswith((".", ",", "?", "!")) else f" {token}").encode()


class TextStream:
    """Decodes one token at a time. The pieces add up to what `Tokenizer.decode` gives."""

    def __init__(self, bytes_of: Callable[[int], bytes], drop_first_space: bool) -> None:
        self._bytes_of = bytes_of
        self._drop_space = drop_first_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """The text that this token completes: empty in the middle of a character."""
        data = self._bytes_of(token)
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
