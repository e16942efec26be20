"""Neural operators. Under `anygpu.jit`, plain compositions of them fuse."""

from anygpu.nn._activation import glu, sigmoid, silu
from anygpu.nn._attention.cache import KVCache
from anygpu.nn._attention.operator import paged_attention
from anygpu.nn._embedding import embedding
from anygpu.nn._linear.operator import linear
from anygpu.nn._norm import rms_norm
from anygpu.nn._rope import Rotation, rope, rotary

__all__ = [
    "KVCache",
    "Rotation",
    "embedding",
    "glu",
    "linear",
    "paged_attention",
    "rms_norm",
    "rope",
    "rotary",
    "sigmoid",
    "silu",
]
