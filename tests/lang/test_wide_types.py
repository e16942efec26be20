"""Emulated float64 and 64-bit integers against NumPy, bit for bit.

Each runs on 32-bit words, and floats also on the device's own 64-bit integers.
"""

import os

import numpy as np
import pytest

import anygpu as ag
from anygpu import lang
from anygpu._runtime.masking import turned_off
from anygpu.lang import Buffer, Const, f32, f64, global_id, i32, i64, u32, u64

COUNT = 1 << (19 if os.environ.get("ANYGPU_TEST_FULL") else 15)


@pytest.fixture(params=["no-int64", "no-float64"])
def emulating(request, device):
    if request.param == "no-float64" and not device.target.int64:
        pytest.skip("the same as no-int64")
    with turned_off(request.param):
        assert not device.target.float64
        yield device


@ag.kernel
def apply_each(out: Buffer, inputs: tuple[Buffer, ...], function: Const[object]):
    i = global_id()
    if i < inputs[0].size:
        for row, value in enumerate(function(*[buffer[i] for buffer in inputs])):
            out[row * inputs[0].size + i] = value


def check(device, function, *inputs, reference=None):
    with np.errstate(all="ignore"):
        expected = np.stack((reference or function)(*inputs))
    out = ag.empty(expected.shape, dtype=expected.dtype, device=device)
    arrays = tuple(ag.asarray(values, device=device) for values in inputs)
    apply_each(out, arrays, function, threads=len(inputs[0]))
    actual, bits = np.asarray(out), f"u{expected.itemsize}"
    wrong = (actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected))
    for row, i in np.argwhere(wrong)[:1]:
        given = [values[i].item() for values in inputs]
        raise AssertionError(
            f"{wrong.sum()} differ; result {row} of {given} is {actual[row, i]!r}, "
            f"not {expected[row, i]!r}"
        )


def patterns(rng, count):
    """Random bits, and long runs of ones and zeros, which make ties and long carries."""
    noise, other = rng.integers(0, 2**64, (2, count), np.uint64)
    first, second, third = (~np.uint64(0) >> rng.integers(0, 64, count, np.uint64) for _ in "abc")
    choices = [noise, first ^ second, first ^ second ^ third, noise & ~first, noise | first]
    return np.choose(rng.integers(0, 6, count), [*choices, noise & other & first])


def doubles(rng, exponents):
    sign = rng.integers(0, 2, len(exponents), np.uint64) << 63
    field = np.clip(exponents, 0, 2047).astype(np.uint64) << 52
    return (sign | field | patterns(rng, len(exponents)) & (2**52 - 1)).view(np.float64)


def edges():
    info = np.finfo(np.float64)
    sizes = [0, 5e-324, 1e-323, info.tiny, info.max, 0.5, 1, 1.5, 2, 2.5, 3, 2.0**52, 2.0**53]
    sizes = np.array(sizes, np.float64)
    with np.errstate(over="ignore"):
        sizes = np.concatenate([sizes, np.nextafter(sizes, 0), np.nextafter(sizes, np.inf)])
    nans = np.array([0x7FF8 << 48, (0x7FF << 52) + 1, 2**63 - 1], np.uint64).view(np.float64)
    return np.concatenate([sizes, nans, -sizes, -nans])


def operand_pairs():
    """Their sums cancel, and their products and quotients cross both ends of the range."""
    rng = np.random.default_rng(0)
    anywhere, near = rng.integers(-100, 2100, (2, COUNT)), rng.integers(-60, 60, COUNT)
    first = anywhere[0]
    related = [first, first + near // 30, first + near, 1023 + near, anywhere[1]]
    related += [1023 - first + near, 3069 - first + near // 20, first + 1023 + near]
    a, b = doubles(rng, first), doubles(rng, np.choose(rng.integers(0, 8, COUNT), related))
    close = (a.view(np.int64) + rng.integers(-3, 4, COUNT)).view(np.float64)
    b, ends = np.where(rng.random(COUNT) < 0.05, -close, b), edges()
    return np.append(a, np.repeat(ends, len(ends))), np.append(b, np.tile(ends, len(ends)))


def integers(dtype, seed):
    rng = np.random.default_rng(seed)
    drawn = patterns(rng, COUNT).astype(dtype)
    drawn >>= rng.integers(0, 8 * drawn.itemsize, COUNT).astype(dtype) * (rng.random(COUNT) < 0.6)
    info = np.iinfo(dtype)
    return np.append(drawn, np.array([0, 1, info.max, info.min, info.min + 1], dtype))


@pytest.mark.smoke
def test_basic_operations_round_as_ieee_says(emulating):
    check(emulating, lambda a, b: (a + b, a - b, a * b, a / b, -a, abs(a)), *operand_pairs())


def test_exact_quotients_and_roots_and_their_neighbours(emulating):
    rng = np.random.default_rng(1)
    root, other = rng.integers(1, 2**26, (2, COUNT)) * 2.0 ** rng.integers(-560, 480, (2, COUNT))
    root = np.where(rng.random(COUNT) < 0.5, root, doubles(rng, rng.integers(500, 1500, COUNT)))
    steps = rng.integers(-1, 2, COUNT)
    square, product = (((root * x).view(np.int64) + steps).view(np.float64) for x in (root, other))
    anything = operand_pairs()[0][-COUNT:]
    check(
        emulating,
        lambda s, p, r, x: (lang.sqrt(s), p / r, lang.sqrt(x)),
        *(square, product, root, anything),
        reference=lambda s, p, r, x: (np.sqrt(s), p / r, np.sqrt(x)),
    )


def test_comparisons(emulating):
    check(emulating, lambda a, b: (a == b, a != b, a < b, a <= b, a > 0.0), *operand_pairs())


def test_rounding_to_whole_numbers(emulating):
    rng = np.random.default_rng(2)
    check(
        emulating,
        lambda x: (lang.floor(x), lang.ceil(x), lang.trunc(x), lang.rint(x)),
        np.append(doubles(rng, rng.integers(1015, 1080, COUNT)), edges()),
        reference=lambda x: (np.floor(x), np.ceil(x), np.trunc(x), np.rint(x)),
    )


def test_conversions_to_float64(emulating):
    inputs = [integers(dtype, 3) for dtype in ("int32", "uint32", "int64", "uint64")]
    check(
        emulating,
        lambda *xs: [f64(x) for x in xs],
        *inputs,
        inputs[1].view(np.float32),
        reference=lambda *xs: [x.astype(np.float64) for x in xs],
    )


def test_conversions_to_float32(emulating):
    rng = np.random.default_rng(4)
    signed, unsigned = integers("int64", 4), integers("uint64", 5)
    wide = np.append(doubles(rng, rng.integers(860, 1160, COUNT)), edges())[-len(signed) :]
    check(
        emulating,
        lambda *xs: [f32(x) for x in xs],
        *(wide, signed, unsigned),
        reference=lambda *xs: [x.astype(np.float32) for x in xs],
    )


def test_conversions_to_integers(emulating):
    rng = np.random.default_rng(5)
    narrow, wide = (doubles(rng, rng.integers(1015, 1023 + bits, COUNT)) for bits in (31, 63))
    single = (wide / 2).astype(np.float32)

    def convert(x, y, z, kinds=(i32, u32, i64, u64)):
        a, b, c, d = kinds
        wholes = a(x), b(abs(x) * 2), c(y), d(abs(y) * 2), c(z), d(abs(z) * 3)
        return [c(whole) for whole in wholes]

    kinds = np.int32, np.uint32, np.int64, np.uint64
    check(emulating, convert, narrow, wide, single, reference=lambda *xs: convert(*xs, kinds))


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_in_two_words(device, dtype):
    def everything(a, b):
        count, wrapped = b & 63, (a + b, a - b, a * b, -a, ~a, a * 1000003 + 7)
        shifts = [a << count, a >> count, *(f for n in (1, 32, 45) for f in (a << n, a >> n))]
        ordered = [(a < b) * a, (a <= b) * a, (a == b) * a, (a >= 1 << 32) * a]
        return *wrapped, *shifts, *ordered, a // b, a % b, a // 10, a % (2**31 - 1)

    a, b = integers(dtype, 6), integers(dtype, 7)
    b[(b == 0) | (a == np.iinfo(dtype).min) & (b == -1)] = 3
    a[::7] = a[::7] // b[::7] * b[::7] - (a[::7] & 1)  # at a multiple, and just below it
    with turned_off("no-int64"):
        assert not device.target.int64
        check(device, everything, a, b)


@ag.kernel
def everywhere(out: Buffer[f64], x: Buffer[f64], scale: f64, turns: i64):
    lane = lang.local_id()
    staged, own = lang.shared(f64, 64), lang.private(i64, 3)
    staged.store(2 * lane, x.load(2 * lane, 2))
    lang.barrier()
    total = f64(0)
    for turn in range(turns - 3, turns):
        own[turn - turns + 3] = turn * lane
        if lane % 3 == turn % 3:
            total += staged[63 - lane] * scale
    out[lane] = total + f64(own[lane % 3])
    out[32 + lane] = lang.workgroup_max(total)


def test_parameters_variables_and_arrays_hold_wide_numbers(emulating):
    x, lanes, turns = np.random.default_rng(8).standard_normal(64), np.arange(32), 2**40 + 1
    out = ag.empty(64, dtype=ag.float64, device=emulating)
    everywhere(out, ag.asarray(x, device=emulating), 0.1, turns, groups=1, workgroup=32)
    total = x[63 - lanes] * 0.1
    expected = np.append(total + (turns - 3 + lanes % 3) * lanes, np.full(32, total.max()))
    np.testing.assert_array_equal(np.asarray(out), expected)
