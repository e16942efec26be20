"""The header of one GGUF file, read in bounded time and memory whatever it claims."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anygpu.llm._errors import ModelError, printable
from anygpu.llm._files.reading import PICKLE_ADVICE, refuse_stand_in, truncated
from anygpu.llm._files.tensor import LOCAL, Store, Tensor, WeightFile

# The largest vocabularies in use need about 16 MiB and 1.3 million values.
LARGEST_HEADER = 64 << 20
MOST_VALUES = 4_000_000
MOST_ENTRIES = 65_536
_DEEPEST_NESTING = 4
_MANY_STRINGS = 256
_READ_AHEAD = 1 << 18, 4 << 20  # the least and the most; a read may be a request to the hub
_MOST_DIMENSIONS = 4

_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class StorageType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


# The `gguf` package has these too, but importing it would delay every start. A test compares them.
STORAGE_TYPES = {
    0: StorageType("F32", 1, 4),
    1: StorageType("F16", 1, 2),
    2: StorageType("Q4_0", 32, 18),
    3: StorageType("Q4_1", 32, 20),
    6: StorageType("Q5_0", 32, 22),
    7: StorageType("Q5_1", 32, 24),
    8: StorageType("Q8_0", 32, 34),
    10: StorageType("Q2_K", 256, 84),
    11: StorageType("Q3_K", 256, 110),
    12: StorageType("Q4_K", 256, 144),
    13: StorageType("Q5_K", 256, 176),
    14: StorageType("Q6_K", 256, 210),
    15: StorageType("Q8_K", 256, 292),
    16: StorageType("IQ2_XXS", 256, 66),
    17: StorageType("IQ2_XS", 256, 74),
    18: StorageType("IQ3_XXS", 256, 98),
    19: StorageType("IQ1_S", 256, 50),
    20: StorageType("IQ4_NL", 32, 18),
    21: StorageType("IQ3_S", 256, 110),
    22: StorageType("IQ2_S", 256, 82),
    23: StorageType("IQ4_XS", 256, 136),
    24: StorageType("I8", 1, 1),
    25: StorageType("I16", 1, 2),
    26: StorageType("I32", 1, 4),
    27: StorageType("I64", 1, 8),
    28: StorageType("F64", 1, 8),
    29: StorageType("IQ1_M", 256, 56),
    30: StorageType("BF16", 1, 2),
    34: StorageType("TQ1_0", 256, 54),
    35: StorageType("TQ2_0", 256, 66),
    39: StorageType("MXFP4", 32, 17),
    40: StorageType("NVFP4", 64, 36),
    41: StorageType("Q1_0", 128, 18),
    42: StorageType("Q2_0", 64, 18),
    43: StorageType("F8_E4M3", 1, 1),
}
_RETIRED_TYPES = {4, 5, 31, 32, 33, 36, 37, 38}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[Tensor]


def read_header(path: Path, store: Store = LOCAL) -> Header:
    file = store.open(path)
    _check_signature(path, file.read(0, 64))
    return _Parser(file).header()


def _check_signature(path: Path, start: bytes) -> None:
    refuse_stand_in(path, start)
    if not start:
        raise ModelError(f"{path} is empty; the download is probably incomplete")
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise ModelError(f"{path} is a zip archive or a pickle: {PICKLE_ADVICE}")
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{path} is not a model: expected a GGUF file or a safetensors folder")


class _Parser:
    def __init__(self, file: WeightFile) -> None:
        self.data = bytearray()  # as much of the file's start as has been needed
        self.file = file
        self.position = len(b"GGUF")
        self.values_left = MOST_VALUES

    def header(self) -> Header:
        self.check_version()
        tensor_count, key_count = self.unpack("QQ")
        if max(tensor_count, key_count) > MOST_ENTRIES:
            raise self.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} settings")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            (key,) = self.strings(1)
            if key in metadata:
                raise self.damaged(f"the setting {printable(key)} appears twice")
            (metadata[key],) = self.values(self.unpack("I")[0], 1, depth=0)
        entries = [self.tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        # The format asks for a multiple of 8, and its own writers for a power of two.
        if type(alignment) is not int or alignment <= 0 or (alignment % 8 and 8 % alignment):
            raise self.damaged("general.alignment is not a multiple of 8")
        start = self.position + -self.position % alignment
        tensors = []
        for name, shape, kind, offset in entries:
            if offset % alignment:
                raise self.damaged(f"tensor {printable(name)} is not aligned to {alignment} bytes")
            row_bytes = shape[-1] // kind.block_values * kind.block_bytes
            tensors.append(Tensor(name, shape, kind.name, row_bytes, self.file, start + offset))
        self.file.check_extents(tensors)
        return Header(metadata, tensors)

    def check_version(self) -> None:
        (version,) = self.unpack("I")
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self.file.path} is big-endian; use a little-endian GGUF file")
        if version not in (2, 3):
            raise ModelError(f"{self.file.path} has GGUF version {version}; 2 and 3 are supported")

    def tensor_entry(self) -> tuple[str, tuple[int, ...], StorageType, int]:
        (name,) = self.strings(1)
        (rank,) = self.unpack("I")
        if rank > _MOST_DIMENSIONS:
            raise self.damaged(f"tensor {printable(name)} claims {rank:,} dimensions")
        shape = self.unpack(f"{rank}Q")[::-1] or (1,)
        type_id, offset = self.unpack("IQ")
        if type_id not in STORAGE_TYPES:
            status = "retired" if type_id in _RETIRED_TYPES else "unknown"
            raise ModelError(
                f"{self.file.path}: tensor {printable(name)} has the {status} type {type_id};"
                " use another quantization of this model"
            )
        kind = STORAGE_TYPES[type_id]
        if 0 in shape or shape[-1] % kind.block_values:
            raise self.damaged(f"tensor {printable(name)} of {kind.name} has the shape {shape}")
        return name, shape, kind, offset

    def values(self, type_id: int, count: int, depth: int) -> list[Any]:
        self.values_left -= count
        if self.values_left < 0:
            raise self.damaged(f"its settings claim more than {MOST_VALUES:,} values")
        if type_id in _SCALAR_CODES:
            return list(self.unpack(f"{count}{_SCALAR_CODES[type_id]}"))
        if type_id == _STRING:
            return self.strings(count)
        if type_id != _ARRAY:
            raise self.damaged(f"a setting has the unknown type {type_id}")
        if depth == _DEEPEST_NESTING or count > MOST_ENTRIES:
            raise self.damaged("a setting has too many nested arrays")
        self.values_left -= 16 * count  # an array costs far more to read than a number
        arrays = []
        for _ in range(count):
            item_type, length = self.unpack("IQ")
            arrays.append(self.values(item_type, length, depth + 1))
        return arrays

    def strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while (left := count - len(strings)) > _MANY_STRINGS:
            strings += (plain := self.plain_strings(left))
            if len(plain) < _MANY_STRINGS:  # or odd strings would each cost a whole window
                strings += self.any_strings(min(_MANY_STRINGS, left - len(plain)))
        return strings + self.any_strings(left)

    def plain_strings(self, most: int) -> list[str]:
        """In bulk, those that come next and have 1 to 255 bytes. A vocabulary has 400,000."""
        self.reach(end := min(self.position + (1 << 16), self.file.size, LARGEST_HEADER))
        window = np.frombuffer(self.data[self.position : end], np.uint8)
        # Guess that a length starts at each byte before a zero, and keep the guesses that chain up.
        starts = np.flatnonzero((window[:-8] != 0) & (window[1:-7] == 0))[: most + 1]
        if len(starts) < 2 or starts[0]:
            return []
        lengths = np.ndarray(len(window) - 7, "<i8", window, strides=1)[starts[:-1]]
        chained = (lengths == np.diff(starts) - 8) & (window[starts[:-1] + 8] != 0)
        count = int(np.append(chained, False).argmin())
        window[starts] = 0
        self.position += int(starts[count])
        return window[: starts[count]].tobytes().decode("utf-8", "replace").split("\0" * 8)[1:]

    def any_strings(self, count: int) -> list[str]:
        data, end = self.data, self.position
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            self.reach(start := end + 8)
            self.reach(end := start + length_at(data, end)[0])
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def unpack(self, codes: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize(f"<{codes}")
        self.reach(self.position)
        return struct.unpack_from(f"<{codes}", self.data, start)

    def reach(self, end: int) -> None:
        if end <= (held := len(self.data)):
            return
        if end > self.file.size:
            raise truncated(self.file.path, end, self.file.size)
        if end > LARGEST_HEADER:
            raise self.damaged(f"its header is over the limit of {LARGEST_HEADER >> 20} MiB")
        least, most = _READ_AHEAD
        count = max(end - held, min(max(held, least), most))
        self.data += self.file.read(held, min(count, LARGEST_HEADER - held))

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.file.path} is damaged: {reason}")
