"""64-bit integer arithmetic on pairs of u32, for devices that have no wider integers.

Words that are known at compile time fold away, so a widened or masked operand costs less.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from anygpu.lang._floats import select
from anygpu.lang._packed import mul_high
from anygpu.lang._routines import routine
from anygpu.lang._types import f32, i32, u32


class Pair(NamedTuple):
    low: Any
    high: Any


def extended(word: Any) -> Pair:
    """By its sign if it is an i32."""
    return Pair(u32(word), u32(word >> 31 if word.type.is_signed else 0))


def add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    carry = 0 not in (a.low.known, b.low.known) and low < a.low
    return Pair(low, a.high + b.high + u32(carry))


def subtract(a: Pair, b: Pair) -> Pair:
    borrow = b.low.known != 0 and a.low < b.low
    return Pair(a.low - b.low, a.high - b.high - u32(borrow))


def multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.low * b.low, mul_high(a.low, b.low) + a.low * b.high + a.high * b.low)


def chosen(condition: Any, a: Pair, b: Pair) -> Pair:
    return Pair(select(condition, a.low, b.low), select(condition, a.high, b.high))


def difference(a: Pair, b: Pair) -> Any:
    """A word that is zero only if the two are equal."""
    return a.low ^ b.low | a.high ^ b.high


def less(a: Pair, b: Pair, signed: bool = False) -> Any:
    kind = i32 if signed else u32
    if b.low.known == 0:
        return kind(a.high) < kind(b.high)
    return select(a.high == b.high, a.low < b.low, kind(a.high) < kind(b.high))


def _crossing(count: Any) -> Any:
    """The rest of a word's width beyond `count`, less one: a shift by 32 is not defined."""
    return (count ^ 31) & 31


def shift_left(x: Pair, count: Any) -> Pair:
    """`count` is a u32 below 64."""
    within = count & 31
    low = x.low << within
    if within.known:
        carried = x.low >> 32 - within.known
    else:
        carried = x.low >> 1 >> _crossing(count) if within.known is None else 0
    return chosen(count >= 32, Pair(u32(0), low), Pair(low, x.high << within | carried))


def shift_right(x: Pair, count: Any, signed: bool) -> Pair:
    within, top = count & 31, i32(x.high) if signed else x.high
    high = u32(top >> within)
    if within.known:
        carried = x.high << 32 - within.known
    else:
        carried = x.high << 1 << _crossing(count) if within.known is None else 0
    return chosen(
        count >= 32, Pair(high, extended(top).high), Pair(x.low >> within | carried, high)
    )


def _estimate(x: Pair) -> Any:
    return f32(x.high) * 2.0**32 + f32(x.low)


def _truncated(size: Any) -> Pair:
    """Of an f32 from 0 up to 2**64. Every step is exact."""
    high = u32(size * 2.0**-32)
    return Pair(u32(size - f32(high) * 2.0**32), high)


def from_single(x: Any) -> Pair:
    size = _truncated(abs(x))
    return chosen(x < 0.0, subtract(extended(u32(0)), size), size)


@routine
def _divide(*words: Any) -> tuple[Any, ...]:
    rest, divisor, quotient = Pair(*words[:2]), Pair(*words[2:]), extended(u32(0))
    # The margin is twice the error of the least exact GPU that is allowed, so no estimate is too
    # large. Each takes 18 bits off the quotient that is left, and the fourth leaves 0 or 1.
    inverse = (1 - 2.0**-19) / _estimate(divisor)
    for _ in range(4):
        part = _truncated(_estimate(rest) * inverse)
        rest, quotient = subtract(rest, multiply(part, divisor)), add(quotient, part)
    done = less(rest, divisor)
    return *add(quotient, extended(u32(~done))), *chosen(done, rest, subtract(rest, divisor))


def divide(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """The quotient and the remainder, unsigned."""
    words = _divide(*a, *b)
    return Pair(*words[:2]), Pair(*words[2:])
