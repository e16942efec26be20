"""The types that kernel authors write. To a type checker they are plain numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Optional, TypeAlias, TypeVar

from anygpu._errors import KernelError
from anygpu.lang._builder import builder
from anygpu.lang._ir import Op, Type
from anygpu.lang._values import Scalar, Vector, as_scalar, compute, convert, each, select

T = TypeVar("T")

COMPILE_TIME = "compile-time"
Const: TypeAlias = Annotated[T, COMPILE_TIME]
"""Marks a hashable argument whose value is compiled in: `width: Const[int]`."""


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """A number format: how it lies in a buffer, and the type that it has once loaded.

    Calling one converts a value, rounding or wrapping it to the format's range.
    """

    name: str
    dtype: str  # NumPy's name for it
    stored: Type
    loaded: Type

    def __repr__(self) -> str:
        return self.name

    def __or__(self, other: None) -> Any:
        return Optional[self]  # noqa: UP045 (this is what makes `f32 | None` work)

    def __call__(self, value: Any) -> Any:
        return each(self._convert, value)

    def _convert(self, value: Any) -> Any:
        value = convert(value, self.loaded)
        if self.stored is self.loaded:
            return value
        return _rounded_to_half(value) if self.name == "f16" else self.decode(self.encode(value))

    def encode(self, value: Any) -> Any:
        """A narrow element's bits, as a u32 whose other bits are zero."""
        if self.name == "f16":
            return packed_halves(value, as_scalar(0.0))
        if self.name == "bf16":
            bits: Any = compute(Op.BITCAST, Type.U32, value)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded)
        word: Any = convert(value, Type.U32)
        return word & ((1 << 8 * self.stored.size) - 1)

    def decode(self, word: Any, slot: Any = 0) -> Any:
        """The narrow element at position `slot` of a u32."""
        bits = 8 * self.stored.size
        if self.name == "f16" and type(slot) is int:
            return compute(Op.HIGH_HALF if slot else Op.LOW_HALF, Type.F32, word)
        if self.name == "bf16" and type(slot) is int and slot:
            return compute(Op.BITCAST, Type.F32, word & 0xFFFF0000)
        if self.loaded is Type.I32:
            signed: Any = convert(word << (32 - bits - slot * bits), Type.I32)
            return signed >> (32 - bits)
        word >>= slot * bits
        if self.name == "f16":
            return self.decode(word)
        if self.name == "bf16":
            return compute(Op.BITCAST, Type.F32, word << 16)
        return convert(word & ((1 << bits) - 1), self.loaded)


def _rounded_to_half(value: Scalar) -> Scalar:
    if builder().origins.get(value.operand, [None])[0] in (Op.LOW_HALF, Op.HIGH_HALF):
        return value
    # NVIDIA's driver cancels a conversion against its inverse; copying the sign hides the pair.
    bits: Any = packed_halves(value, as_scalar(0.0))
    whole: Any = compute(Op.BITCAST, Type.U32, value)
    rounded = compute(Op.LOW_HALF, Type.F32, bits & 0x7FFF | whole >> 16 & 0x8000)
    builder().unrounded[rounded.operand] = value.operand
    return rounded


def packed_halves(low: Scalar, high: Scalar) -> Scalar:
    """Packing rounds, so it skips an earlier rounding. A pair that was unpacked is left whole."""
    match [builder().origins.get(half.operand) for half in (low, high)]:
        case [(Op.LOW_HALF, _, word), (Op.HIGH_HALF, _, other)] if word is other:
            return Scalar(word)
    sources = (Scalar(builder().unrounded.get(half.operand, half.operand)) for half in (low, high))
    return compute(Op.PACK_HALVES, Type.U32, *sources)


@dataclass(frozen=True)
class VectorType:
    """Builds a vector from its items, from one value for all, or from another vector."""

    element: Element
    length: int

    def __call__(self, *items: Any) -> Any:
        if len(items) == 1:
            items = tuple(items[0]) if isinstance(items[0], Vector) else items * self.length
        if len(items) != self.length:
            raise KernelError(f"{self.element}x{self.length} got {len(items)} items")
        return Vector(map(self.element, items))


ELEMENTS = {
    element.dtype: element
    for element in (
        Element("boolean", "bool", Type.U8, Type.BOOL),
        Element("i8", "int8", Type.U8, Type.I32),
        Element("u8", "uint8", Type.U8, Type.U32),
        Element("i16", "int16", Type.U16, Type.I32),
        Element("u16", "uint16", Type.U16, Type.U32),
        Element("i32", "int32", Type.I32, Type.I32),
        Element("u32", "uint32", Type.U32, Type.U32),
        Element("i64", "int64", Type.I64, Type.I64),
        Element("u64", "uint64", Type.U64, Type.U64),
        Element("f16", "float16", Type.F16, Type.F32),
        Element("bf16", "bfloat16", Type.U16, Type.F32),
        Element("f32", "float32", Type.F32, Type.F32),
        Element("f64", "float64", Type.F64, Type.F64),
    )
}


def element_of(kind: Any) -> Element:
    if not isinstance(kind, Element):
        raise KernelError(f"expected a type such as f32 or i32, got {kind!r}")
    return kind


def bitcast(value: Any, to: type[T]) -> T:
    """The same bits as another type of the same width."""
    wanted = element_of(to).stored

    def cast(item: Any) -> Scalar:
        scalar = as_scalar(item)
        if scalar.type.size != wanted.size or wanted.size < 4:
            raise KernelError(f"cannot bitcast {scalar.type} to {to}")
        return scalar if scalar.type is wanted else compute(Op.BITCAST, wanted, scalar)

    return each(cast, value)  # type: ignore[no-any-return]


if TYPE_CHECKING:
    boolean: TypeAlias = Annotated[bool, "bool"]
    i8: TypeAlias = Annotated[int, "int8"]
    u8: TypeAlias = Annotated[int, "uint8"]
    i16: TypeAlias = Annotated[int, "int16"]
    u16: TypeAlias = Annotated[int, "uint16"]
    i32: TypeAlias = Annotated[int, "int32"]
    u32: TypeAlias = Annotated[int, "uint32"]
    i64: TypeAlias = Annotated[int, "int64"]
    u64: TypeAlias = Annotated[int, "uint64"]
    f16: TypeAlias = Annotated[float, "float16"]
    bf16: TypeAlias = Annotated[float, "bfloat16"]
    f32: TypeAlias = Annotated[float, "float32"]
    f64: TypeAlias = Annotated[float, "float64"]

    class _Named(Vector[T]):
        def __init__(self, *items: Any) -> None: ...

    f32x2: TypeAlias = _Named[float]
    f32x4: TypeAlias = _Named[float]
    i32x2: TypeAlias = _Named[int]
    i32x4: TypeAlias = _Named[int]
    u32x2: TypeAlias = _Named[int]
    u32x4: TypeAlias = _Named[int]
else:
    boolean, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64 = ELEMENTS.values()
    f32x2, f32x4, i32x2, i32x4, u32x2, u32x4 = (
        VectorType(element, length) for element in (f32, i32, u32) for length in (2, 4)
    )
