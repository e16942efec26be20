"""Complex arrays as real ones, for the kernels that know only those."""

from __future__ import annotations

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.index.views import as_pairs


def is_complex(x: Array) -> bool:
    return dtypes.is_complex(x.dtype)


def components_of(x: Array) -> list[Array]:
    """Views of the real and imaginary parts of a complex array; any other array alone."""
    return [as_pairs(x)[..., part] for part in (0, 1)] if is_complex(x) else [x]


def check_ordered(name: str, *arrays: Array) -> None:
    for x in arrays:
        if is_complex(x):
            raise TypeError(f"{name} does not take {x.dtype}; pass its `abs` or `real`")
