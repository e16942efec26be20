"""Packed int8 dot products, in the best instructions that a processor has.

Work on one side alone (absolute values, bias corrections) is written the same way each time, so
dots that share that side share the work.
"""

from collections.abc import Sequence

from anygpu._backends.cpu._text import Kind, Reg, Text, literal

_TOP_BITS = 0x80808080
# By the words in a register.
_MULTIPLY_BYTES = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}
_MULTIPLY_SHORTS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
_COPY_SIGN = {4: "llvm.x86.ssse3.psign.b.128", 8: "llvm.x86.avx2.psign.b"}

Pairs = Sequence[tuple[Reg, Reg]]


def dot(text: Text, pairs: Pairs, addend: Reg, left_limit: int | None, left_shared: bool) -> Reg:
    """`left_shared` says that more dots have these left words than these right words."""
    isa = text.isa
    width = isa.register_words
    parts = []
    for place, total in enumerate(text.split(addend, width)):
        part = [(text.split(a, width)[place], text.split(b, width)[place]) for a, b in pairs]
        if ("avx512vnni" if isa.has_avx512 else "avxvnni") in isa.features:
            if left_limit is None:
                total = _vnni_signed(text, part, total, left_shared)
            else:
                total = _vnni(text, part, total)
        elif "ssse3" in isa.features:
            total = _through_shorts(text, part, total, left_limit)
        elif "dotprod" in isa.features:
            total = _arm(text, part, total)
        else:
            total = _portable(text, part, total)
        parts.append(total)
    return text.join(parts)


def _vnni(text: Text, pairs: Pairs, total: Reg) -> Reg:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.kind.lanes}"
    for unsigned, signed in pairs:
        total = text.call(total.kind, name, total, unsigned, signed)
    return total


def _vnni_signed(text: Text, pairs: Pairs, total: Reg, left_shared: bool) -> Reg:
    """Add 128 to one side, and take away 128 times the sum of the other, more shared, side."""
    if left_shared:
        pairs = [(right, left) for left, right in pairs]
    bias = literal(total.kind, _TOP_BITS)
    excess = _vnni(text, [(bias, kept) for _, kept in pairs], literal(total.kind, 0))
    biased = [(text.binary("xor", moved, bias), kept) for moved, kept in pairs]
    return text.binary("sub", _vnni(text, biased, total), excess)


def _through_shorts(text: Text, pairs: Pairs, total: Reg, left_limit: int | None) -> Reg:
    width = total.kind.lanes
    shorts = Kind("i16", 2 * width)
    largest_pair = 2 * 127 * (128 if left_limit is None else max(left_limit, 1))
    batch = 32767 // largest_pair
    for start in range(0, len(pairs), batch):
        sums = None
        for left, right in pairs[start : start + batch]:
            left, right = text.reinterpret(left, "i8"), text.reinterpret(right, "i8")
            if left_limit is None:
                left, right = _move_sign(text, left, right)
            products = text.call(shorts, _MULTIPLY_BYTES[width], left, right)
            sums = products if sums is None else text.binary("add", sums, products)
        assert sums is not None
        widened = text.call(total.kind, _MULTIPLY_SHORTS[width], sums, literal(shorts, 1))
        total = text.binary("add", total, widened)
    return total


def _move_sign(text: Text, left: Reg, right: Reg) -> tuple[Reg, Reg]:
    """Make `left` unsigned. That is exact: 128 fits an unsigned byte, and `right` is never -128."""
    size = text.intrinsic("abs", left, literal(Kind("i1"), False))
    if text.isa.has_avx512:
        negated = text.binary("sub", literal(right.kind, 0), right)
        return size, text.select(text.binary("icmp slt", left, 0), negated, right)
    return size, text.call(right.kind, _COPY_SIGN[left.kind.lanes // 4], right, left)


def _arm(text: Text, pairs: Pairs, total: Reg) -> Reg:
    for pair in pairs:
        left, right = (text.reinterpret(words, "i8") for words in pair)
        total = text.call(total.kind, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, left, right)
    return total


def _portable(text: Text, pairs: Pairs, total: Reg) -> Reg:
    for pair in pairs:
        (a, b), (c, d) = (_halves(text, text.reinterpret(words, "i16")) for words in pair)
        # Two products always fit 16 bits, because one factor is never -128.
        sums = text.binary("add", text.binary("mul", a, c), text.binary("mul", b, d))
        total = text.binary(
            "add", total, text.binary("add", *_halves(text, text.reinterpret(sums, "i32")))
        )
    return total


def _halves(text: Text, vector: Reg) -> tuple[Reg, Reg]:
    """The low and the high half of each element, sign-extended in place."""
    bits = 4 * vector.kind.element_bytes
    low = text.binary("ashr", text.binary("shl", vector, bits), bits)
    return low, text.binary("ashr", vector, bits)
