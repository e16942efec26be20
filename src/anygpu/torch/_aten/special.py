"""Special functions and rarer arithmetic, for the eager device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import anygpu as ag
from anygpu import special
from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._ops.map.applying import binary
from anygpu.lang import helper, select
from anygpu.torch._aten.scalars import as_array
from anygpu.torch._aten.table import LeftToPyTorch, eager

promoted = functools.partial(eager, elementwise="promoted")

_HIGHEST_DEGREE = 1024  # of a polynomial; drivers cut long loops short
_SHIFT = 10  # terms that are summed before an asymptotic series takes over
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


@promoted("fmax")
def fmax(x: Array, other: Any) -> Array:
    return ag.where((x > other) | (other != other), x, other)


@promoted("fmin")
def fmin(x: Array, other: Any) -> Array:
    return ag.where((x < other) | (other != other), x, other)


@helper
def _euclid(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)


promoted("gcd")(binary("gcd", _euclid, "i", "The greatest common divisor."))


@promoted("digamma")
def digamma(x: Array) -> Array:
    """Below zero by reflection. The series needs a large argument, which a recurrence supplies."""
    y = ag.where(x < 0, 1 - x, x)
    far = y + _SHIFT
    series = sum(b / (2 * k) * far ** (-2.0 * k) for k, b in enumerate(_BERNOULLI, 1))
    plain = ag.log(far) - 0.5 / far - series - sum(1 / (y + i) for i in range(1, _SHIFT)) - 1 / y
    turn = x - ag.round(x)
    reflected = ag.where(turn == 0, math.nan, plain - math.pi / ag.tan(math.pi * turn))
    return ag.where(x < 0, reflected, plain)


def _hurwitz(s: Any, q: Array) -> Array:
    """The sum of `(q + k) ** -s` for `q` > 0, by Euler and Maclaurin's formula."""
    far = q + _SHIFT
    power = far**-s
    total = sum((q + i) ** -s for i in range(_SHIFT)) + power * (far / (s - 1) + 0.5)
    term = power * s / far
    for k, b in enumerate(_BERNOULLI, 1):
        total = total + term * (b / math.factorial(2 * k))
        term = term * (s + 2 * k - 1) * (s + 2 * k) / (far * far)
    return ag.asarray(total)


@eager("polygamma")
def polygamma(n: int, x: Array) -> Array:
    x = x.astype(dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32)
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if n == 0:
        return digamma(x)
    # Below zero, the sum splits into the terms from the fraction up, and those before it.
    s, sign, rest = float(n + 1), (-1.0) ** (n + 1), x - ag.floor(x)
    before = sign * (_hurwitz(s, 1 - rest) - _hurwitz(s, 1 - ag.minimum(x, 0)))
    total = _hurwitz(s, ag.where(x > 0, x, rest)) + ag.where(x > 0, 0, before)
    total = ag.where(ag.isinf(x), ag.where(x > 0, 0, -x), total)
    return total * (sign * math.factorial(n))


@promoted("special_erfcx")
def erfcx(x: Array) -> Array:
    """Where `erfc` would underflow, by its continued fraction."""
    tail = x
    for k in range(16, 0, -1):
        tail = x + k / 2 / tail
    return ag.where(x > 6, math.pi**-0.5 / tail, ag.exp(x * x) * special.erfc(x))


def _scaled_bessel(order: int, x: Array) -> Array:
    """`exp(-|x|)` times I0 or I1: the power series, or far out the asymptotic one."""
    size = abs(x)
    limit, terms = (20, 40) if x.dtype == dtypes.float64 else (10, 20)
    near, far = ag.ones_like(x), ag.ones_like(x)
    for k in range(terms, 0, -1):
        near = 1 + near * (size * size / (4 * k * (k + order)))
        far = 1 + far * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) / size)
    near = near * ag.exp(-size) * (size / 2 if order else 1)
    result = ag.where(size < limit, near, far / ag.sqrt(size) / math.sqrt(2 * math.pi))
    return ag.copysign(result, x) if order else result


def _bessel(order: int, x: Array) -> Array:
    return _scaled_bessel(order, x) * ag.exp(abs(x))


promoted("special_i0e")(functools.partial(_scaled_bessel, 0))
promoted("special_i1e")(functools.partial(_scaled_bessel, 1))
promoted("i0 special_modified_bessel_i0")(functools.partial(_bessel, 0))
promoted("special_i1 special_modified_bessel_i1")(functools.partial(_bessel, 1))


def _polynomial(first: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Array]:
    """From the member of degree 1, and the recurrence. A negative degree gives 0."""

    @helper
    def value(x: Any, degree: Any) -> Any:
        k, before, current = 1.0 + degree * 0.0, 1.0 + degree * 0.0, first(x)
        while k + 1.0 <= degree:
            before, current, k = current, step(x, k, current, before), k + 1.0
        return select(degree <= -1.0, 0.0, select(degree < 1.0, 1.0, current))

    plain = binary("polynomial", value, "f", "An orthogonal polynomial.")

    def polynomial(x: Array, degree: Any) -> Array:
        if ag.any(as_array(degree, x) > _HIGHEST_DEGREE):
            raise LeftToPyTorch(f"of a degree over {_HIGHEST_DEGREE}")
        return plain(x, degree)

    return polynomial


def _chebyshev(x: Any, k: Any, current: Any, before: Any) -> Any:
    return 2.0 * x * current - before


def _shifted(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, n: function(2 * x - 1, n)


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2.0 * x,
    "v": lambda x: 2.0 * x - 1.0,
    "w": lambda x: 2.0 * x + 1.0,
}.items():
    _function = promoted(f"special_chebyshev_polynomial_{_kind}")(_polynomial(_first, _chebyshev))
    promoted(f"special_shifted_chebyshev_polynomial_{_kind}")(_shifted(_function))
for _name, _rules in {
    "hermite_polynomial_h": (lambda x: 2.0 * x, lambda x, k, p, q: 2.0 * (x * p - k * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x: 1.0 - x,
        lambda x, k, p, q: ((2.0 * k + 1.0 - x) * p - k * q) / (k + 1.0),
    ),
    "legendre_polynomial_p": (
        lambda x: x,
        lambda x, k, p, q: ((2.0 * k + 1.0) * x * p - k * q) / (k + 1.0),
    ),
}.items():
    promoted(f"special_{_name}")(_polynomial(*_rules))
