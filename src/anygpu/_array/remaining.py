"""Public functions whose modules do not list them."""

from anygpu._array.along_axis import put_along_axis, take_along_axis
from anygpu._array.indexing import take
from anygpu._array.matmul import matmul
from anygpu._array.reduction import all, any, argmax, argmin, max, mean, min, prod, sum
from anygpu._array.scan import cumsum
from anygpu._array.selection import topk
from anygpu._array.sorting import argsort, sort

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "cumsum",
    "matmul",
    "max",
    "mean",
    "min",
    "prod",
    "put_along_axis",
    "sort",
    "sum",
    "take",
    "take_along_axis",
    "topk",
]
