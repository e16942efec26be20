"""NumPy-style arrays, neural operators and language models on any GPU."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from anygpu._array.along_axis import put_along_axis, take_along_axis
from anygpu._array.arithmetic import (
    abs,
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    cos,
    divide,
    equal,
    exp,
    floor_divide,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    remainder,
    sin,
    sqrt,
    subtract,
    tanh,
    where,
)
from anygpu._array.array import Array
from anygpu._array.creation import arange, array, asarray, astype, empty, full, ones, zeros
from anygpu._array.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from anygpu._array.dtypes import bool_ as bool
from anygpu._array.indexing import take
from anygpu._array.jit import jit
from anygpu._array.joining import concat, repeat, stack, tile
from anygpu._array.kernel import kernel
from anygpu._array.matmul import matmul
from anygpu._array.numeric import (
    ceil,
    clip,
    expm1,
    floor,
    heaviside,
    log1p,
    round,
    sign,
    square,
    trunc,
)
from anygpu._array.padding import pad, roll
from anygpu._array.reduction import all, any, argmax, argmin, max, mean, min, prod, sum
from anygpu._array.scan import cumsum
from anygpu._array.selection import topk
from anygpu._array.sorting import argsort, sort
from anygpu._array.triangles import diag_embed, tril, triu
from anygpu._array.views import broadcast_to, moveaxis, permute_dims, reshape
from anygpu._errors import DeviceError, DeviceLostError, KernelError
from anygpu._runtime.device import Device
from anygpu._runtime.discovery import devices, synchronize
from anygpu._runtime.profiler import profile

__all__ = [
    "Array",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "KernelError",
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "array",
    "asarray",
    "astype",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "bitwise_xor",
    "bool",
    "broadcast_to",
    "ceil",
    "clip",
    "concat",
    "cos",
    "cumsum",
    "devices",
    "diag_embed",
    "divide",
    "empty",
    "equal",
    "exp",
    "expm1",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "full",
    "greater",
    "greater_equal",
    "heaviside",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "kernel",
    "less",
    "less_equal",
    "log",
    "log1p",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "not_equal",
    "ones",
    "pad",
    "permute_dims",
    "pow",
    "prod",
    "profile",
    "put_along_axis",
    "remainder",
    "repeat",
    "reshape",
    "roll",
    "round",
    "sign",
    "sin",
    "sort",
    "sqrt",
    "square",
    "stack",
    "subtract",
    "sum",
    "synchronize",
    "take",
    "take_along_axis",
    "tanh",
    "tile",
    "topk",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "where",
    "zeros",
]

_ON_FIRST_USE = ("fft", "lang", "linalg", "llm", "nn", "quant", "random", "special")


def __getattr__(name: str) -> _ModuleType:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'anygpu' has no attribute {name!r}")
    return _import_module(f"anygpu.{name}")
