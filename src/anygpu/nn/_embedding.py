"""Row lookup."""

from anygpu._core.array import Array
from anygpu._ops.index.indexing import take
from anygpu.quant._packed_array import PackedArray, decode_rows


def embedding(indices: Array, weight: Array | PackedArray) -> Array:
    """The rows of `weight` at `indices`. Packed weights give float32."""
    if len(weight.shape) != 2:
        raise ValueError(f"embedding: weights have two dimensions, not shape {weight.shape}")
    if isinstance(weight, Array):
        return take(weight, indices, axis=0)
    columns = weight.shape[1]
    return decode_rows(weight, indices)[:, :columns].reshape(*indices.shape, columns)
