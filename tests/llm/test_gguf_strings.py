"""Long lists of strings, which are read in bulk."""

import random

import pytest
from model_files import write_gguf

from anygpu.llm._files.gguf_header import read_header


@pytest.mark.parametrize("odd_share", [0, 0.002, 0.5])
def test_odd_strings_among_plain_ones(tmp_path, odd_share):
    generator = random.Random(0)
    odd = [b"", b"\0", b"a\0", bytes(9), b"\1" + bytes(7) + b"a", b"x" * 256, b"x" * 257, b"\xc3"]
    strings = [b"first"] + [
        generator.choice(odd) if generator.random() < odd_share else f"é{number}".encode()
        for number in range(6000)
    ]
    path = write_gguf(tmp_path / "a", {"list": strings, "next": "key"})
    metadata = read_header(path).metadata
    assert metadata["list"] == [each.decode("utf-8", "replace") for each in strings]
    assert metadata["next"] == "key"
