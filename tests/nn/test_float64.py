"""In float64, every neural operator meets its reference to double precision."""

import itertools
import os
import re

import numpy as np
import pytest

import anygpu as ag
from anygpu import nn, quant
from anygpu._checks.case import Built, Dense, Draw, all_cases
from anygpu._core.compare import nmse
from anygpu._core.dtypes import is_float

MOST_VALUES = 60_000
MOST_CASES = None if os.environ.get("ANYGPU_TEST_FULL") else 6
# These work on an engine's pool of float32 states, or on 8-bit pages.
FLOAT32_ONLY = re.compile(r"a flat batch|single tokens, odd|Q8_0")
CASES = [
    case
    for case in all_cases()
    if case.operator in nn.__all__ and not case.needs and not FLOAT32_ONLY.search(case.variant)
]


def in_float64(given):
    values = given.values if isinstance(given, Dense) else given
    is_real = isinstance(values, np.ndarray) and is_float(values.dtype)
    return values.astype(np.float64) if is_real else values


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def small_cases(operator):
    for case in (case for case in CASES if case.operator == operator):
        inputs = [in_float64(given) for given in case.inputs(Draw(case.seed))]
        is_small = not any(isinstance(x, Built) or np.size(x) > MOST_VALUES for x in inputs)
        if is_small and any(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in inputs):
            yield case, inputs


@pytest.mark.many_kernels
@pytest.mark.parametrize("operator", sorted({case.operator for case in CASES} - {"embedding"}))
def test_operator(operator, device):
    cases = list(itertools.islice(small_cases(operator), MOST_CASES))
    assert cases
    for case, inputs in cases:
        placed = [ag.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in inputs]
        with np.errstate(all="ignore"):
            wanted = as_list(case.reference(*inputs))
        for got, right in zip(as_list(case.call(*placed)), wanted, strict=True):
            assert got.shape == right.shape, case.name
            assert nmse(np.asarray(got, right.dtype), right) < 1e-24, case.name


def test_packed_weights_and_rows_of_a_table():
    random = np.random.default_rng(0)
    packed = quant.quantize(ag.asarray(random.normal(size=(8, 64)), ag.float32), "Q8_0")
    x, dense = random.normal(size=(3, 64)), np.asarray(packed.dequantize(), np.float64)
    np.testing.assert_allclose(nn.linear(ag.asarray(x), packed), x @ dense.T, rtol=1e-12)
    np.testing.assert_array_equal(nn.embedding(ag.asarray([2]), ag.asarray(x)), x[2:], strict=True)


def test_the_result_has_the_dtype_of_x():
    x, wide = ag.ones((2, 4), ag.float32), ag.ones(4)
    assert nn.rms_norm(x, wide).dtype == nn.softmax(x, mask=wide).dtype == ag.float32
    assert ag.jit(nn.rms_norm)(wide, x[0]).dtype == ag.float64
