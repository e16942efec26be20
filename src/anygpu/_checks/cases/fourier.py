"""Fourier transforms."""

from functools import partial
from typing import Any

import numpy as np

from anygpu import fft
from anygpu._checks.case import Case, Draw, Large, Tier


def _signal(d: Draw, shape: tuple[int, ...], dtype: str) -> list[Any]:
    imaginary = 1j * d.normal(*shape) if dtype.startswith("complex") else 0
    return [(d.normal(*shape) + imaginary).astype(dtype)]


def _case(
    name: str,
    variant: str,
    shape: tuple[int, ...],
    dtype: str = "complex64",
    tier: Tier = Tier.FULL,
    large: Large | None = None,
    **options: Any,
) -> Case:
    inputs = partial(_signal, shape=shape, dtype=dtype)
    limit = 1e-29 if dtype in ("float64", "complex128") else 1e-12
    call, reference = (partial(getattr(module, name), **options) for module in (fft, np.fft))
    return Case(name, variant, inputs, call, reference, limit=limit, tier=tier, large=large)


_ROWS = Large(partial(_signal, shape=(16384, 1024), dtype="complex64"), 16 << 24)

CASES = [
    _case("fft", "two stages", (37, 64), tier=Tier.DEFAULT),
    _case("fft", "1,024 points", (19, 1024), large=_ROWS),
    _case("fft", "4,096 points", (9, 4096)),
    _case("fft", "factors 7, 11 and 13", (19, 1001)),
    _case("fft", "prime", (3, 1009)),
    _case("fft", "several passes", (3 << 16,)),
    _case("ifft", "middle axis", (3, 360, 21), "complex128", axis=1, norm="ortho"),
    _case("rfft", "padded", (37, 50), "float32", n=64),
    _case("rfft", "1,024 points", (37, 1024), "float32"),
    _case("rfft", "several passes", (3 << 16,), "float32"),
    _case("irfft", "1,024 points", (37, 513)),
    _case("irfft", "odd", (37, 23), n=45),
    _case("hfft", "even", (37, 33)),
    _case("ihfft", "even", (37, 64), "float64"),
    *(_case(name, "image", (3, 64, 32)) for name in ("fft2", "ifft2", "irfft2")),
    *(_case(name, "volume", (16, 8, 17)) for name in ("fftn", "ifftn", "irfftn")),
    *(_case(name, "volume", (16, 8, 32), "float32") for name in ("rfft2", "rfftn")),
    *(_case(name, "odd", (5, 37)) for name in ("fftshift", "ifftshift")),
]
