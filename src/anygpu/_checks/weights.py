"""Random packed weights for cases, with the values that the `gguf` package decodes from them."""

from typing import Any

import gguf
import numpy as np

from anygpu import quant
from anygpu._checks.case import Built, Draw
from anygpu.quant._formats import FORMATS

_HALF_FIELDS = ("scale", "floor")


def random_bytes(draw: Draw, type: str, rows: int, columns: int) -> np.ndarray[Any, Any]:
    """Valid blocks: any codes at all, and small finite scales."""
    format = FORMATS[type]
    if format.dense:
        values = draw.normal(rows, columns, scale=0.1)
        return gguf.quantize(values, gguf.GGMLQuantizationType[type]).view(np.uint8)
    count = rows * columns // format.block
    fields = [
        draw.uniform(1e-3, 2e-3, count, 1, dtype=np.float16).view(np.uint8)
        if name in _HALF_FIELDS
        else draw.random.integers(0, 256, (count, size), np.uint8)
        for name, size in format.fields.items()
    ]
    return np.concatenate(fields, axis=1).reshape(rows, -1)


def packed(draw: Draw, type: str, rows: int, columns: int) -> Built:
    raw = random_bytes(draw, type, rows, columns)
    values = gguf.dequantize(raw, gguf.GGMLQuantizationType[type]).astype(np.float64)
    return Built(values, lambda device: quant.from_bytes(raw, type, (rows, columns), device))
