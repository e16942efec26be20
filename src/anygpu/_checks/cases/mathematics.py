"""Elementary and special functions, real and complex."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

import anygpu as ag
from anygpu import special
from anygpu._checks.case import Case, Draw, Tier

_LIMITS = {"float32": 1e-12, "float64": 1e-29, "complex64": 1e-12, "complex128": 1e-29}
_WIDE, _UNIT, _POSITIVE = (-9.0, 9.0), (-0.99, 0.99), (1e-3, 99.0)
_ANALYTIC = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "tanh", "asinh", "atan"], _WIDE),
    **dict.fromkeys(["sqrt", "log", "log1p", "log2", "log10"], _POSITIVE),
    **dict.fromkeys(["asin", "acos", "atanh", "tan"], _UNIT),
    **dict.fromkeys(["sin", "cos"], (-3e6, 3e6)),
    "acosh": (1.0, 99.0),
}
_REAL = [
    *("exp2", "cbrt", "sinc", "deg2rad", "rad2deg", "reciprocal", "rint"),
    *("atan2", "hypot", "logaddexp", "copysign"),
]
_erfc = np.vectorize(math.erfc)
_ndtri = np.vectorize(NormalDist().inv_cdf)
_SPECIAL: dict[str, tuple[Callable[..., Any], tuple[float, float]]] = {
    "erf": (np.vectorize(math.erf), (-3, 3)),
    "erfc": (_erfc, (-3, 3)),
    "erfinv": (lambda y: _ndtri((y + 1) / 2) / math.sqrt(2), (-0.9, 0.9)),
    "ndtr": (lambda x: _erfc(-x / math.sqrt(2)) / 2, _WIDE),
    "log_ndtr": (lambda x: np.log(_erfc(-x / math.sqrt(2)) / 2), _WIDE),
    "ndtri": (_ndtri, (1e-6, 0.999)),
    "gammaln": (np.vectorize(math.lgamma), (-9, 30)),
    "expit": (lambda x: 1 / (1 + np.exp(-x)), _WIDE),
    "logit": (lambda p: np.log(p / (1 - p)), (1e-6, 0.999)),
}
# One of each kind of formula. The others run in the full check.
_DEFAULT = {("sin", "float64"), ("atan2", "float32"), ("log", "complex64"), ("erfc", "float32")}


def _case(
    name: str, dtype: str, span: tuple[float, float], call: Any, reference: Any, count: int = 1
) -> Case:
    def inputs(d: Draw) -> list[Any]:
        if dtype.startswith("float"):
            return [d.uniform(*span, 5, 37, dtype=dtype) for _ in range(count)]
        return [(d.normal(5, 37) + 1j * d.normal(5, 37)).astype(dtype) for _ in range(count)]

    tier = Tier.DEFAULT if (name, dtype) in _DEFAULT else Tier.FULL
    return Case(name, dtype, inputs, call, reference, limit=_LIMITS[dtype], tier=tier, launches=1)


def _named(name: str, dtype: str, span: tuple[float, float] = _WIDE) -> Case:
    reference = getattr(np, name)
    return _case(name, dtype, span, getattr(ag, name), reference, getattr(reference, "nin", 1))


def _exact(name: str) -> Case:
    def inputs(d: Draw) -> list[Any]:
        return [d.sprinkled(d.normal(5, 37), np.nan, np.inf, -np.inf, -0.0)]

    def reference(x: Any) -> Any:
        return getattr(np, name)(x.astype(np.float32))

    return Case(name, "NaN", inputs, getattr(ag, name), reference, limit=0, tier=Tier.FULL)


_FLOATS = ("float32", "float64")

CASES = [
    *(_named(name, dtype, span) for name, span in _ANALYTIC.items() for dtype in _LIMITS),
    *(_named(name, dtype) for name in _REAL for dtype in _FLOATS),
    _named("pow", "float64", (0.1, 9)),
    _named("pow", "complex64"),
    _named("angle", "complex64"),
    *map(_exact, ["isnan", "isinf", "isfinite", "signbit", "nan_to_num"]),
    Case(
        "nextafter",
        "float32",
        lambda d: (d.normal(99), d.normal(99)),
        ag.nextafter,
        lambda x, goal: np.nextafter(x.astype(np.float32), goal.astype(np.float32)),
        limit=0,
        tier=Tier.FULL,
    ),
    *(
        _case(name, dtype, span, getattr(special, name), reference)
        for name, (reference, span) in _SPECIAL.items()
        for dtype in _FLOATS
    ),
    _case("xlogy", "float32", _POSITIVE, special.xlogy, lambda x, y: x * np.log(y), 2),
]
