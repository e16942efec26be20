"""The WGSL for each literal and each `Compute` of the IR."""

import abc
import math
import struct
from dataclasses import dataclass

from anygpu._backends._factoring import Products
from anygpu._backends._source import INFIX, UNSIGNED, SourceWriter, scalar_type
from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op, Type

ZERO = "parameters.zero"  # a word that the compiler cannot know to be 0

_SUFFIXES = {Type.U32: "u", Type.U64: "lu", Type.I32: "i", Type.I64: "li"}
_BUILT_IN = {
    Op.MIN: "min",
    Op.MAX: "max",
    Op.COUNT_ONES: "countOneBits",
    Op.LEADING_ZEROS: "countLeadingZeros",
    Op.ABS: "abs",
    Op.FMA: "fma",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.TRUNC: "trunc",
    Op.ROUND_EVEN: "round",
    Op.SQRT: "sqrt",
    Op.RSQRT: "inverseSqrt",
    Op.EXP2: "exp2",
    Op.LOG2: "log2",
    Op.SUBGROUP_SUM: "subgroupAdd",
    Op.SUBGROUP_MIN: "subgroupMin",
    Op.SUBGROUP_MAX: "subgroupMax",
    Op.SUBGROUP_PREFIX_SUM: "subgroupInclusiveAdd",
}
_PLACES = {
    Op.LOCAL_INDEX: "local_index",
    Op.GROUP_X: "group.x",
    Op.GROUP_Y: "group.y",
    Op.GROUP_Z: "group.z",
}
_SUMS = (Op.ADD, Op.SUB)
_COMPARISONS = (Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL)

# naga has no bitcast between a word and two halves. Drivers drop these exact conversions.
_FMA_HALVES = """fn fma_halves(a: u32, b: u32, c: u32) -> u32 {
  let x = vec2<f16>(unpack2x16float(a));
  let y = vec2<f16>(unpack2x16float(b));
  return pack2x16float(vec2<f32>(fma(x, y, vec2<f16>(unpack2x16float(c)))));
}"""
# WGSL's own conversion may round either way, and gives any value past 65504.
_HALF_BITS = """fn half_bits(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let normal = min((size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let tiny = bitcast<u32>(bitcast<f32>(size) + 0.5f) - 0x3f000000u;
  let rounded = select(select(normal, tiny, size < 0x38800000u), 0x7e00u, size > 0x7f800000u);
  return rounded | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}"""
_HIGH_PRODUCT = """fn high_product(a: u32, b: u32) -> u32 {
  let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}"""


@dataclass(frozen=True)
class Dialect:
    """What the emitter may use. The defaults are plain WebGPU."""

    immediate_bytes: int = 0
    int64: bool = False
    component_stores: bool = False  # writing one component of a vector leaves the others alone
    proves_uniformity: bool = (
        False  # the compiler must see that barriers are in uniform control flow
    )


class Expressions(SourceWriter, abc.ABC):
    def __init__(self, kernel: ir.Kernel, dialect: Dialect) -> None:
        super().__init__(kernel)
        self.dialect = dialect
        self._made_by: dict[ir.Operand, Op] = {}
        self._products = Products()

    def declaration(self, name: str, kind: Type, count: int = 1) -> str:
        return f"let {name}"

    def function(self, name: str, routine: ir.Routine, body: str) -> str:
        parameters = ", ".join(f"{value}: {value.type}" for value in routine.parameters)
        kind, count = routine.results[0].type, len(routine.results)
        given = f"vec{count}<{kind}>" if count > 1 else str(kind)
        results = ", ".join(map(self.text, routine.results))
        return f"fn {name}({parameters}) -> {given} {{\n{body}\n  return {given}({results});\n}}"

    def bitcast(self, text: str, to: Type) -> str:
        return f"bitcast<{to}>({text})"

    def literal(self, constant: ir.Constant) -> str:
        value, kind = constant.value, constant.type
        if kind is Type.BOOL:
            return "true" if value else "false"
        if kind.is_integer:
            suffix = _SUFFIXES[kind]
            return f"{value}{suffix}" if value >= 0 else f"({value + 1}{suffix} - 1{suffix})"
        if not math.isfinite(value) or (value == 0 and math.copysign(1, value) < 0):
            return self._hidden(constant)
        return f"({float(value)!r}{'f' if kind is Type.F32 else 'lf'})"

    def _hidden(self, operand: ir.Operand) -> str:
        """The same value, of which the compiler knows nothing. It costs one integer operation."""
        kind = scalar_type(operand)
        if kind is Type.BOOL:
            return f"({self.text(operand)} != ({ZERO} != 0u))"
        word = UNSIGNED[kind.size]
        if isinstance(operand, ir.Value):
            bits = self.bitcast(str(operand), word)
        elif kind.is_float:
            packed = struct.pack("<f" if kind is Type.F32 else "<d", operand.value)
            bits = f"{int.from_bytes(packed, 'little')}{_SUFFIXES[word]}"
        else:
            bits = f"{int(operand.value) % (1 << 8 * kind.size)}{_SUFFIXES[word]}"
        return self.bitcast(f"{bits} ^ {word}({ZERO})", kind)

    def _must_hide(self, statement: ir.Compute, position: int) -> bool:
        """WGSL lets a driver simplify floats as if they were real numbers, with no way to refuse.

        NVIDIA's reorders `(a - b) - c * d`. With the inner sum hidden, it can still be an FMA.
        It also turns `b if a < b else a` into its own maximum, which drops a NaN.
        """
        op, operands = statement.op, statement.operands
        operand = operands[position]
        is_zero = isinstance(operand, ir.Constant) and operand.value == 0
        if position == 0 and all(isinstance(each, ir.Constant) for each in operands):
            return True  # an overflow in a constant expression would not compile
        if not scalar_type(operand).is_float:
            return is_zero and position == 1 and op in (Op.DIV, Op.REM)
        if position == 1 and operand is operands[0] and op in (Op.SUB, Op.DIV, *_COMPARISONS):
            return True
        if op in (Op.LESS, Op.LESS_EQUAL):
            return position == int(isinstance(operands[0], ir.Constant))
        maker = self._made_by.get(operand)
        if op in _SUMS:
            return is_zero or maker in _SUMS
        if op in (Op.MUL, Op.DIV):
            return is_zero or maker in (Op.MUL, Op.DIV)
        return op is Op.CONVERT and maker is Op.CONVERT and operand.type is Type.F32

    def compute(self, statement: ir.Compute) -> str:
        op, kind = statement.op, scalar_type(statement.result)
        self._made_by[statement.result] = op
        if op in _PLACES:
            return f"i32({_PLACES[op]})"
        source = scalar_type(statement.operands[0])
        texts = [
            self._hidden(operand) if self._must_hide(statement, position) else self.text(operand)
            for position, operand in enumerate(statement.operands)
        ]
        if self._products.note(statement):
            texts[-1] = self._hidden(statement.operands[-1])
        a, b = texts[0], texts[-1]
        match op:
            case Op.SHIFT_LEFT | Op.SHIFT_RIGHT:
                count = statement.operands[1]  # naga cannot narrow a 64-bit literal
                b = f"{count.value}u" if isinstance(count, ir.Constant) else f"u32({b})"
                return f"{a} {INFIX[op]} {b}"
            case Op.NOT_EQUAL if source.is_float:
                return f"!({a} == {b})"  # naga's `!=` is false for NaN
            case Op.XOR if kind is Type.BOOL:
                return f"{a} != {b}"
            case Op.NOT:
                return f"!{a}" if kind is Type.BOOL else f"~{a}"
            case Op.NEG:
                return f"-{a}" if kind.is_float else f"{kind}(0) - {a}"
            case Op.SELECT:
                return f"select({b}, {texts[1]}, {a})"
            case Op.CONVERT if source is Type.I32 and kind.is_integer and kind.size == 8:
                # As in SPIR-V, by way of an unsigned number, which Mesa 22 compares rightly.
                return self.bitcast(f"u64(bitcast<u32>({a}) ^ 0x80000000u) - 0x80000000lu", kind)
            case Op.CONVERT if source.is_integer and kind.is_integer:
                resized = f"{'i' if source.is_signed else 'u'}{8 * kind.size}({a})"
                return self.bitcast(resized, kind)
            case Op.CONVERT:
                return f"{kind}({a})"
            case Op.BITCAST:
                return self.bitcast(a, kind)
            case Op.MUL_HIGH if self.dialect.int64:
                return f"u32((u64({a}) * u64({b})) >> 32u)"
            case Op.MUL_HIGH:
                return self.call("high_product", _HIGH_PRODUCT, a, b)
            case Op.PACK_HALVES:
                return f"{self.half_bits(a)} | ({self.half_bits(b)} << 16u)"
            case Op.LOW_HALF | Op.HIGH_HALF:
                return f"unpack2x16float({a}).{'x' if op is Op.LOW_HALF else 'y'}"
            case Op.FMA_HALVES:
                return self.call("fma_halves", _FMA_HALVES, *texts)
            case Op.SUBGROUP_SHUFFLE:
                return f"subgroupShuffle({a}, u32({b}))"
            case Op.SUBGROUP_SHUFFLE_XOR:
                return f"subgroupShuffleXor({a}, u32({b}))"
        return f"({a} {INFIX[op]} {b})" if op in INFIX else f"{_BUILT_IN[op]}({', '.join(texts)})"

    def half_bits(self, text: str) -> str:
        return self.call("half_bits", _HALF_BITS, text)

    def dot(self, left: str, right: str, addend: str) -> str:
        return f"dot4I8Packed({left}, {right}) + {addend}"
