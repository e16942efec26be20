"""Weights in the block formats of GGUF files. They stay packed on the device."""

from anygpu.quant import _packed as _packed  # registers pickling
from anygpu.quant._formats import FORMATS as _FORMATS
from anygpu.quant._loading import block_size, from_bytes, from_rows, quantize, set_rows
from anygpu.quant._packed_array import PackedArray

TYPES = tuple(_FORMATS)
"""The names of the supported formats."""

__all__ = ["TYPES", "PackedArray", "block_size", "from_bytes", "from_rows", "quantize", "set_rows"]
