"""Complex numbers inside kernels. In memory, each is a real part followed by an imaginary one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from anygpu.lang import select
from anygpu.lang._ir import Type
from anygpu.lang._types import Element
from anygpu.lang._values import each


class Complex(NamedTuple):
    """Two run-time floats. Being a tuple, it can be carried through branches and loops."""

    real: Any
    imag: Any

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Any) -> Complex:
        if not _is_pair(other):
            return Complex(self.real + other, self.imag)
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> Complex:
        if not _is_pair(other):
            return Complex(self.real - other, self.imag)
        return Complex(self.real - other.real, self.imag - other.imag)

    def __rsub__(self, other: Any) -> Complex:
        return (-self).__add__(other)

    def __mul__(self, other: Any) -> Complex:
        a, b = self
        if not _is_pair(other):
            return Complex(a * other, b * other)
        return Complex(a * other.real - b * other.imag, a * other.imag + b * other.real)

    def __truediv__(self, other: Any) -> Complex:
        if not _is_pair(other):
            return Complex(self.real / other, self.imag / other)
        return _quotient(self, other)

    def __rtruediv__(self, other: Any) -> Complex:
        return _quotient(other if _is_pair(other) else Complex(other, 0.0), self)

    def __pow__(self, exponent: int) -> Complex:
        """To a whole, compile-time power that is not negative."""
        if exponent < 2:
            return self if exponent else Complex(self.real**0, self.real**0 * 0.0)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __eq__(self, other: Any) -> Any:
        real, imag = (other.real, other.imag) if _is_pair(other) else (other, 0.0)
        return (self.real == real) & (self.imag == imag)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def _unordered(self, other: Any) -> NoReturn:
        raise TypeError("complex numbers have no order")

    __radd__, __rmul__ = __add__, __mul__  # type: ignore[misc]
    __lt__ = __le__ = __gt__ = __ge__ = _unordered  # type: ignore[misc]


def _is_pair(value: Any) -> bool:
    return isinstance(value, Complex | complex)


def _quotient(top: Any, bottom: Any) -> Complex:
    """Smith's method, which squares nothing and so overflows only if the result does."""
    flat = abs(bottom.real) >= abs(bottom.imag)
    large, small = choose(
        flat, Complex(bottom.real, bottom.imag), Complex(bottom.imag, bottom.real)
    )
    a, b = select(flat, top.real, top.imag), select(flat, top.imag, top.real)
    zero = large == 0.0
    ratio = small / large
    scale = select(zero, 0.0, large + small * ratio)
    real = select(zero, a, a + b * ratio)
    imag = select(zero, b, select(flat, b - a * ratio, a * ratio - b))
    return Complex(real / scale, imag / scale)


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """As `lang.select`, for values that may be complex."""

    def one(test: Any, a: Any, b: Any) -> Any:
        if isinstance(a, Complex):
            return Complex(select(test, a.real, b.real), select(test, a.imag, b.imag))
        return select(test, a, b)

    return each(one, condition, if_true, if_false)


def by_kind(on_reals: Callable[..., Any], on_complex: Callable[..., Any]) -> Callable[..., Any]:
    """One element function, from its real and its complex form."""
    return lambda *values: (on_complex if isinstance(values[0], Complex) else on_reals)(*values)


@dataclass(frozen=True, eq=False)
class ComplexElement:
    """Stands in for an `Element`. Only readers and writers know it; `loaded` refuses."""

    name: str
    dtype: str
    part: Element

    @property
    def stored(self) -> Type:
        return self.part.stored

    @property
    def loaded(self) -> NoReturn:
        raise TypeError(f"this operation does not take {self.dtype}")

    def __call__(self, value: Any) -> Any:
        return each(self._convert, value)

    def _convert(self, value: Any) -> Complex:
        real, imag = (value.real, value.imag) if _is_pair(value) else (value, 0.0)
        return Complex(self.part(real), self.part(imag))
