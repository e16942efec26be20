"""Random packed weights for cases, with the values that the `gguf` package decodes from them."""

import math
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from anygpu import quant
from anygpu._checks.case import Built, Draw
from anygpu.quant._formats import FORMATS
from anygpu.quant._samples import random_blocks


def random_bytes(draw: Draw, type: str, rows: int, columns: int) -> NDArray[np.uint8]:
    return random_blocks(FORMATS[type], draw.random, rows, columns)


def decoded(raw: NDArray[np.uint8], type: str) -> NDArray[Any]:
    """The weights in each row of bytes. Only the types that `gguf` lacks are spelt out."""
    if type == "F8_E4M3":
        return np.asarray(raw.view(ml_dtypes.float8_e4m3fn), np.float32)
    if type not in ("Q8_1", "Q8_K", "Q1_0", "Q2_0"):
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[type])
    blocks = raw.reshape(-1, {"Q8_1": 36, "Q8_K": 292}.get(type, 18))
    scales = blocks[:, :4].copy().view("<f4" if type == "Q8_K" else "<f2")[:, :1]
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8)
    if type == "Q1_0":
        codes = 2 * bits - 1
    elif type == "Q2_0":
        codes = bits[:, ::2] + 2 * bits[:, 1::2] - 1
    else:
        codes = blocks[:, 4:260].view(np.int8)
    return (scales.astype(np.float32) * codes).reshape(len(raw), -1)


def packed(draw: Draw, type: str, *shape: int) -> Built:
    raw = random_bytes(draw, type, math.prod(shape[:-1]), shape[-1])
    values = decoded(raw, type).astype(np.float64).reshape(shape)
    return Built(values, lambda device: quant.from_bytes(raw, type, shape, device))
