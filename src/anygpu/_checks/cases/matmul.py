"""The dense matrix product."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

import anygpu as ag
from anygpu._checks.case import Case, Large, Tier
from anygpu._core import dtypes
from anygpu._ops.index.views import as_pairs, from_pairs

Shape = tuple[int, ...]


def _case(variant: str, left: Shape, right: Shape, dtype: Any = "f4", **options: Any) -> Case:
    def inputs(d: Any) -> list[Any]:
        if np.dtype(dtype).kind in "iub":
            return [d.integers(-99, 99, *shape, dtype=dtype) for shape in (left, right)]
        return [d.normal(*shape, dtype=dtype) for shape in (left, right)]

    options = {"limit": 1e-11, "dtype": dtype} | options
    return Case("matmul", variant, inputs, operator.matmul, operator.matmul, **options)


def _complex(variant: str, left: Shape, right: Shape, dtype: str = "f4", **options: Any) -> Case:
    """Inputs and results are pairs of reals."""

    def reference(a: Any, b: Any) -> Any:
        product = (a @ [1, 1j]) @ (b @ [1, 1j])
        return np.stack([product.real, product.imag], -1)

    return replace(
        _case(variant, (*left, 2), (*right, 2), dtype, tier=Tier.FULL, **options),
        call=lambda a, b: as_pairs(from_pairs(a) @ from_pairs(b)),
        reference=reference,
    )


def _large(m: int, n: int, k: int, dtype: str = "f4") -> Large:
    return Large(
        lambda d: (d.normal(m, k, dtype=dtype), d.normal(k, n, dtype=dtype)),
        (m * k + k * n + m * n) * np.dtype(dtype).itemsize,
        2 * m * n * k,
    )


CASES = [
    _case("f32", (37, 52), (52, 68), tier=Tier.SMOKE, launches=1, large=_large(4096, 4096, 4096)),
    _case("odd sizes", (67, 35), (35, 71), tier=Tier.FULL),
    _case("few rows", (3, 100), (100, 130), tier=Tier.FULL),
    # Enough tiles for a large GPU to take its widest ones.
    _case("many tiles", (1700, 36), (36, 1540), tier=Tier.FULL),
    _case("low, wide tiles", (197, 260), (260, 2300), tier=Tier.FULL),
    _case("f16", (37, 52), (52, 68), "f2", limit=1e-6, large=_large(4096, 4096, 4096, "f2")),
    _case("f16, odd sizes", (67, 35), (35, 71), "f2", limit=1e-6, tier=Tier.FULL),
    _case("f16, many tiles", (1700, 36), (36, 1540), "f2", limit=1e-6, tier=Tier.FULL),
    _case("f16, deep, many tiles", (1400, 2600), (2600, 3048), "f2", limit=1e-6, tier=Tier.FULL),
    _case("bf16", (20, 52), (52, 24), dtypes.bfloat16, limit=1e-6, tier=Tier.FULL),
    _case("f64", (37, 52), (52, 68), "f8", limit=1e-28, tier=Tier.FULL),
    _case("int32", (37, 52), (52, 68), "i4"),
    *(
        _case(dtype, (20, 52), (52, 24), dtype, tier=Tier.FULL)
        for dtype in ("int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64")
    ),
    _complex("complex64", (2, 37, 20), (20, 34)),
    _complex("complex64, deep", (2, 1, 9, 52), (3, 52, 12)),
    _complex("complex128", (12, 20), (20, 9), "f8", limit=1e-28),
    _case("broadcast batches", (2, 1, 12, 20), (3, 20, 16), launches=1),
    _case("tiny batches", (50, 3, 3), (50, 3, 3), tier=Tier.FULL, launches=1),
    _case("matrix by vector", (37, 520), (520,), launches=1, large=_large(8192, 1, 8192)),
    _case("vector by matrix", (301,), (301, 52), large=_large(1, 8192, 8192)),
    _case("depth of 100,000", (8, 100_000), (100_000, 8), limit=1e-10),
    Case(
        "matmul",
        "f16 sums past its range",
        lambda d: (
            np.full((8, 512), 20, "f2"),
            np.repeat([[20] * 8, [-19] * 8], 256, 0).astype("f2"),
        ),
        operator.matmul,
        operator.matmul,
        limit=0,
        tier=Tier.FULL,
    ),
    Case(
        "matmul",
        "fused load and store",
        lambda d: (d.normal(20, 52), d.normal(24, 52, dtype="f2"), d.normal(24)),
        lambda x, w, bias: ag.maximum(x @ w.astype(dtypes.float32).T + bias, 0),
        lambda x, w, bias: np.maximum(x @ w.T + bias, 0),
        limit=1e-11,
        launches=1,
    ),
]
