"""Every scalar operation of the language, against NumPy."""

import operator

import numpy as np
import pytest

import anygpu as ag
from anygpu import lang
from anygpu.lang import Buffer, Const, f32, f64, global_id, i32, i64, u32, u64

INTEGERS = ["int32", "uint32", "int64", "uint64"]
FLOATS = ["float32", "float64"]
ELEMENTS = dict(zip(INTEGERS + FLOATS, [i32, u32, i64, u64, f32, f64], strict=True))
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@ag.kernel
def apply_each(out: Buffer, inputs: tuple[Buffer, ...], function: Const[object]):
    i = global_id()
    if i < inputs[0].size:
        for row, value in enumerate(function(*[buffer[i] for buffer in inputs])):
            out[row * inputs[0].size + i] = value


def evaluate(device, function, *inputs, rows=1, dtype=None):
    """`function` returns `rows` values for each element, so that one compilation checks many."""
    dtype = np.dtype(dtype or inputs[0].dtype)
    out = ag.asarray(np.full((rows, len(inputs[0])), 77, dtype), device=device)
    arrays = tuple(ag.asarray(values, device=device) for values in inputs)
    apply_each(out, arrays, function, threads=len(inputs[0]))
    return np.asarray(out)


def check_exact(device, function, *inputs, reference=None):
    with np.errstate(all="ignore"):
        expected = np.stack((reference or function)(*inputs))
    actual = evaluate(device, function, *inputs, rows=len(expected), dtype=expected.dtype)
    np.testing.assert_array_equal(actual, expected, strict=True)
    return actual, expected


def integers(dtype, seed=0):
    info = np.iinfo(dtype)
    edges = [0, 1, 2, 7, 255, 65536, 2**31 - 1, info.max - 1, info.max, info.min + 1, info.min]
    edges += [-1, -2, -7] if info.min else [2**31]
    rng = np.random.default_rng(seed)
    drawn = rng.integers(info.min, info.max, 23, dtype, endpoint=True)
    return np.concatenate([np.array(edges, dtype), drawn >> rng.integers(0, 32, 23).astype(dtype)])


def floats(dtype, seed=0):
    rng = np.random.default_rng(seed)
    drawn = rng.standard_normal(23) * 10.0 ** rng.uniform(-6, 6, 23)
    edges = [1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 2**23 + 1, -(2**23) + 0.5, 1e15]
    return np.concatenate([edges, drawn]).astype(dtype)


def specials(dtype):
    return np.array([0.0, -0.0, 1.0, -1.0, 2.5, np.inf, -np.inf, np.nan], dtype)


def pairs(left, right):
    return np.repeat(left, len(right)), np.tile(right, len(left))


def assert_ulps(actual, expected, limit):
    spacing = np.spacing(np.abs(expected).astype(actual.dtype))
    assert np.max(np.abs(actual - expected) / spacing) <= limit


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps(device, dtype):
    def ring(a, b):
        return a + b, a - b, a * b, -a, abs(a), a & b, a | b, a ^ b, ~a, (a + 3) * 5 - 9

    check_exact(device, ring, *pairs(integers(dtype), integers(dtype, 1)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_rounds_down(device, dtype):
    def divide(a, b):
        return a // b, a % b, a // 7, a % 7, a // 16, a % 16

    check_exact(device, divide, *pairs(integers(dtype), integers(dtype, 1)))  # 0 is among them


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts(device, dtype):
    """NumPy shifts every bit out for a count that is too large or negative."""
    counts = np.append(np.arange(np.iinfo(dtype).bits + 2, dtype=dtype), integers(dtype))
    check_exact(
        device, lambda a, n: (a << n, a >> n, a << 5, a >> 31), *pairs(integers(dtype), counts)
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_division_rounds_down(device, dtype):
    def divide(a, b):
        return *divmod(a, b), a // 4.0, a % 4.0

    tenths = (np.arange(-30, 31) / 10).astype(dtype)
    a, b = pairs(*[np.concatenate([floats(dtype), specials(dtype), tenths])] * 2)
    with np.errstate(all="ignore"):
        expected = np.stack(divide(a, b))
    actual = evaluate(device, divide, a, b, rows=4)
    large = np.isfinite(expected) & (abs(expected) > 2**20) & (np.arange(4) == 0)[:, None]
    assert_ulps(actual[large], expected[large], 3)  # as for `/`
    np.testing.assert_array_equal(actual[~large], expected[~large])
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_min_and_max(device, dtype):
    values = integers(dtype) if dtype in INTEGERS else np.append(floats(dtype), specials(dtype))
    check_exact(
        device,
        lang.helper(extremes),
        *pairs(values, values),
        reference=lambda a, b: np.array([*map(extremes, a, b)]).T,
    )


def extremes(a, b):
    larger = a
    if a <= b:
        larger = b
    return min(a, b), max(a, b), min(max(a, 1), b), larger


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_integers_compare_exactly_with_float_literals(device, dtype):
    literals = [-2.5, 1.0, 1.5, 2**31 - 1.5, 2.0**31, 1e30, -np.inf, np.nan]

    def compare(a):
        return [comparison(a, literal) for comparison in COMPARISONS for literal in literals]

    check_exact(
        device,
        compare,
        integers(dtype),
        reference=lambda a: np.array([*map(compare, a.tolist())]).T,
    )


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_comparisons(device, dtype):
    values = integers(dtype) if dtype in INTEGERS else np.append(floats(dtype), specials(dtype))

    def compare(a, b):
        return [comparison(a, b) for comparison in COMPARISONS] + [a != a, ~(a < b), ~(a >= b)]

    check_exact(device, compare, *pairs(values, values))


def test_logic(device):
    both = np.array([False, True])
    check_exact(device, lambda a, b: (a & b, a | b, a ^ b, ~a, a == b, a != b), *pairs(both, both))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_select(device, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2 if dtype == "bool" else 1000, (2, 50)).astype(dtype)
    check_exact(
        device,
        lambda a, b, condition: [lang.select(condition, a, b)],
        a,
        b,
        rng.random(50) < 0.5,
        reference=lambda a, b, condition: [np.where(condition, a, b)],
    )


def test_bit_counts_and_high_products(device):
    def reference(a, b):
        high = (a.astype("uint64") * b) >> 32
        zeros = [32 - int(word).bit_length() for word in a]
        return np.array([high, np.bitwise_count(a), zeros]).astype("uint32")

    check_exact(
        device,
        lambda a, b: (lang.mul_high(a, b), lang.count_ones(a), lang.leading_zeros(a)),
        *pairs(integers("uint32"), integers("uint32", 1)),
        reference=reference,
    )


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic(device, dtype):
    a, b = pairs(floats(dtype), floats(dtype, 1))
    actual = evaluate(device, lambda a, b: (a + b, a - b, a * b, a / b), a, b, rows=4)
    assert_ulps(actual[:3], np.stack([a + b, a - b, a * b]), 1)
    assert_ulps(actual[3], a / b, 3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_survive(device, dtype):
    def arithmetic(a, b):
        return a + b, a - b, a * b, -a, abs(a), a * 0.0, a + 0.0, a - a, a * -0.0

    actual, expected = check_exact(device, arithmetic, *pairs(specials(dtype), specials(dtype)))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_literals(device, dtype):
    values = specials(dtype)

    def literals(_):
        return [ELEMENTS[dtype](float(value)) for value in values]

    actual = evaluate(device, literals, values[:1], rows=len(values))[:, 0]
    np.testing.assert_array_equal(actual, values)
    np.testing.assert_array_equal(np.signbit(actual[:-1]), np.signbit(values[:-1]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_extreme_literals(device, dtype):
    values = integers(dtype)

    def literals(_):
        return [ELEMENTS[dtype](int(value)) for value in values]

    actual = evaluate(device, literals, values[:1], rows=len(values))[:, 0]
    np.testing.assert_array_equal(actual, values)


def test_floats_are_not_reassociated(device):
    def cancel(a, b):
        return (a + b) - a, (a - b) + b, (b + 2.0**30) - 2.0**30, (a * 2.0**-100) * 2.0**-60

    a, b = np.float32([2**40, 2**90, 2**50]), np.float32([1, 3, 2**90])
    check_exact(device, cancel, a, b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_small_product_survives_beside_a_difference(device, dtype):
    def distances(a, b, step):
        return (a - b) - step * step, step * step + (b - a), (a - b * 2.0) + step * step

    a, b, step = np.array([[3, 5, 14], [3, 5, 7], [2.0**-40] * 3], dtype)
    check_exact(device, distances, a, b, step)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fma(device, dtype):
    a, b, c = np.random.default_rng(0).integers(-2000, 2000, (3, 99)).astype(dtype) / 4
    check_exact(
        device, lambda *abc: [lang.fma(*abc)], a, b, c, reference=lambda a, b, c: [a * b + c]
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_to_whole_numbers(device, dtype):
    check_exact(
        device,
        lambda x: (lang.floor(x), lang.ceil(x), lang.trunc(x), lang.rint(x)),
        floats(dtype),
        reference=lambda x: (np.floor(x), np.ceil(x), np.trunc(x), np.rint(x)),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_roots(device, dtype):
    if np.finfo(dtype).eps == np.finfo(np.longdouble).eps:
        pytest.skip("this platform's long double is too short to serve as a reference")
    x = np.abs(floats(dtype))
    root, reciprocal = evaluate(device, lambda x: (lang.sqrt(x), lang.rsqrt(x)), x, rows=2)
    exact = np.sqrt(x.astype(np.longdouble))
    assert_ulps(reciprocal, 1 / exact, 2)
    assert_ulps(root, exact, 4.5)  # Vulkan allows one over the reciprocal root


def test_exp2_and_log2(device):
    """Within what Vulkan and WGSL promise."""
    x = np.linspace(-120, 120, 1001, dtype="float32")
    (power,) = evaluate(device, lambda x: [lang.exp2(x)], x)
    exact = np.exp2(x.astype("float64"))
    assert np.all(np.abs(power - exact) <= (3 + 2 * np.abs(x)) * np.spacing(power))

    y = np.concatenate([exact, np.linspace(0.5, 2, 101)]).astype("float32")
    (logarithm,) = evaluate(device, lambda y: [lang.log2(y)], y)
    exact, near_one = np.log2(y.astype("float64")), (y >= 0.5) & (y <= 2)
    assert_ulps(logarithm[~near_one], exact[~near_one], 3)
    assert np.max(np.abs(logarithm - exact)[near_one]) <= 2.0**-21


@pytest.mark.parametrize("target", INTEGERS + FLOATS)
@pytest.mark.parametrize("source", INTEGERS + FLOATS)
def test_conversions(device, source, target):
    values = integers(source) if source in INTEGERS else floats(source)
    if source in FLOATS and target in INTEGERS:
        low, high = np.iinfo(target).min, np.iinfo(target).max
        values = np.concatenate([values, specials(source), [high * 0.75, high + 1.0]], dtype=source)
        expected = np.array([int(min(max(low, x), high)) for x in values.tolist()], target)
    else:
        expected = values.astype(target)
    (actual,) = evaluate(device, lambda x: [ELEMENTS[target](x)], values, dtype=target)
    if target in INTEGERS:
        np.testing.assert_array_equal(actual, expected)
    else:
        assert_ulps(actual, expected, 1)  # an inexact conversion may round either way


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "uint32"),
        ("float32", "int32"),
        ("int32", "float32"),
        ("uint32", "int32"),
        ("float64", "uint64"),
        ("int64", "float64"),
    ],
)
def test_bitcast(device, source, target):
    values = floats(f"float{source[-2:]}").view(source)
    check_exact(
        device,
        lambda x: [lang.bitcast(x, ELEMENTS[target])],
        values,
        reference=lambda x: [x.view(target)],
    )


@pytest.mark.smoke
def test_every_half_unpacks(device):
    halves = np.arange(2**16, dtype="uint16").view("float16")
    for ordered in (halves, halves[::-1].copy()):
        actual = evaluate(device, lang.unpack_halves, ordered.view("uint32"), rows=2, dtype="f4")
        np.testing.assert_array_equal(actual.T.ravel(), ordered.astype("float32"))


def test_packing_halves_rounds_to_nearest_even(device):
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (halves[:-1] + halves[1:]) / 2
    near = [np.nextafter(ties, np.float32(bound)) for bound in (0, np.inf)]
    low = np.concatenate([halves, ties, *near, np.float32([65520, 1e9, np.inf, np.nan])])
    high = -low[::-1]
    (words,) = evaluate(device, lambda a, b: [lang.pack_halves(a, b)], low, high, dtype="uint32")
    with np.errstate(over="ignore"):
        expected = np.stack([low, high], axis=1).astype("float16").ravel()
    np.testing.assert_array_equal(words.view("float16"), expected)


def test_rounding_through_a_half_is_not_optimised_away(device):
    x = np.random.default_rng(0).uniform(1, 100, 50).astype("float32")
    check_exact(
        device, lambda x: [lang.f16(x)], x, reference=lambda x: [x.astype("f2").astype("f4")]
    )


def test_rounding_through_f32_is_not_optimised_away(device):
    x = 1 + np.arange(1, 50) * 2.0**-40
    (actual,) = evaluate(device, lambda x: [f64(f32(x))], x)
    np.testing.assert_array_equal(actual, actual.astype("float32"))
    assert_ulps(actual.astype("float32"), x, 1)


def test_fma_on_halves(device):
    a, b, c = np.random.default_rng(0).integers(-30, 30, (3, 98)).astype("float16") / 2
    words = [values.view("uint32") for values in (a, b, c)]
    (actual,) = evaluate(device, lambda *abc: [lang.fma_halves(*abc)], *words)
    np.testing.assert_array_equal(actual.view("float16"), a * b + c)


def test_a_dot_of_halves_sums_beyond_their_range(device):
    a, b = np.random.default_rng(0).integers(-2000, 2000, (2, 49, 2)).astype("float16")
    addend = np.arange(49, dtype="float32")
    words = [values.view("uint32")[:, 0] for values in (a, b)]
    (actual,) = evaluate(
        device, lambda *abc: [lang.bitcast(lang.dot_halves(*abc), u32)], *words, addend
    )
    np.testing.assert_array_equal(actual.view("float32"), (a.astype("float64") * b).sum(1) + addend)


@ag.kernel
def dot_rows(
    out: Buffer[i32], left: Buffer[u32], right: Buffer[u32], words: Const[int], limit: Const[object]
):
    i = global_id()
    if i < out.size:
        lefts = [left[i * words + k] for k in range(words)]
        rights = [right[i * words + k] for k in range(words)]
        out[i] = lang.dot_bytes(lefts, rights, out[i], limit)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("words", "limit"), [(1, None), (3, None), (8, None), (2, 127), (5, 63), (8, 15), (17, 15)]
)
def test_dot_bytes(device, words, limit):
    rng = np.random.default_rng(words)
    least, most = (-128, 127) if limit is None else (0, limit)
    left = rng.integers(least, most, (70, 4 * words), "int8", endpoint=True)
    right = rng.integers(-127, 127, left.shape, "int8", endpoint=True)
    # The largest sums, which would saturate narrow partial ones.
    left[:4], right[:4] = [[least], [least], [most], [most]], [[-127], [127], [-127], [127]]
    addend = rng.integers(-(2**30), 2**30, 70, "int32")
    out = ag.asarray(addend, device=device)
    sides = [ag.asarray(side.view("uint32"), device=device) for side in (left, right)]
    dot_rows(out, *sides, words, limit, threads=70)
    np.testing.assert_array_equal(out, addend + (left.astype("int32") * right).sum(axis=1))
