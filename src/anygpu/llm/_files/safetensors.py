"""The header of one safetensors file. The library hides offsets, which row reads need."""

from typing import Any

from anygpu.llm._errors import ModelError, printable
from anygpu.llm._files.reading import parse_object, refuse_stand_in, truncated
from anygpu.llm._files.tensor import Tensor, WeightFile

LARGEST_HEADER = 32 << 20
_MOST_DIMENSIONS = 8
_ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


def read_tensors(file: WeightFile) -> list[Tensor]:
    path, opening = file.path, file.read(0, 64)
    refuse_stand_in(path, opening)
    length = int.from_bytes(opening[:8], "little")
    if opening[8:9] != b"{" or length > LARGEST_HEADER:
        raise ModelError(f"{path} is not a safetensors file, or is damaged")
    start = 8 + length
    if start > file.size:
        raise truncated(path, start, file.size)
    entries = parse_object(file.read(8, length), f"the header of {path}")
    entries.pop("__metadata__", None)
    tensors = [_tensor(name, entry, file, start) for name, entry in entries.items()]
    file.check_extents(tensors)
    return tensors


def _tensor(name: str, entry: Any, file: WeightFile, start: int) -> Tensor:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [begin, end]}:
            if kind not in _ITEM_BYTES:
                raise ModelError(
                    f"{file.path}: tensor {printable(name)} has the unknown type {printable(kind)}"
                )
            if len(shape) <= _MOST_DIMENSIONS and all(map(_is_count, (*shape, begin, end))):
                row_bytes = (shape[-1] if shape else 1) * _ITEM_BYTES[kind]
                tensor = Tensor(name, tuple(shape), kind, row_bytes, file, start + begin)
                if tensor.nbytes == end - begin:
                    return tensor
    raise ModelError(f"{file.path} is damaged: the entry for tensor {printable(name)} is invalid")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63
