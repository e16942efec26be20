"""Dense products and convolution on float16 pairs and int8 dots, without matrix units."""

import os
from dataclasses import replace
from functools import partial

import imitated_gpu
import numpy as np
import pytest
from test_imitated_gpus import imitated
from test_imitated_tilings import each_offer_gives_numpys_product, small_integers

import anygpu as ag
from anygpu import nn, quant
from anygpu._core.compare import nmse
from anygpu._ops import races, trials
from anygpu._ops.gemm import tiler
from anygpu._ops.gemm.inner_products import Float16Words, Int8Words
from anygpu._ops.gemm.offers import word_offers
from anygpu._runtime.dry_run import dry_twin
from anygpu._runtime.tuning import searching
from anygpu.lang import _ir as ir
from anygpu.lang._ir import Op

pytestmark = pytest.mark.slow

FULL = bool(os.environ.get("ANYGPU_TEST_FULL"))


def multiplied_with(driver):
    """The optional arithmetic of the last GEMM that was compiled."""
    gemm = [kernel for kernel in driver.kernels if kernel.name == "matmul"][-1]
    kinds = {s.op if type(s) is ir.Compute else type(s) for s in ir.walk(gemm.body)}
    return kinds & {Op.DOT_HALVES, Op.FMA_HALVES, ir.Dot}


@pytest.fixture(scope="module")
def gpus():
    """Shared, so that each probe runs once."""
    found = {name: imitated(name) for name in ("RDNA2", "Polaris", "Apple M1")}
    yield found
    assert not any(any(device._verdicts.values()) for device, _ in found.values())


@pytest.mark.parametrize(("kind", "dtype"), [(Float16Words, np.float16), (Int8Words, np.int8)])
def test_each_tile_with_each_factor_transposed(gpus, kind, dtype):
    device, _ = gpus["RDNA2"]
    offers = word_offers(device, kind)
    assert len(offers) >= 4
    each_offer_gives_numpys_product(device, offers if FULL else offers[-4:], dtype)


@pytest.mark.parametrize(("gpu", "arithmetic"), [("RDNA2", {Op.DOT_HALVES}), ("Apple M1", set())])
def test_float16_sums_pass_its_range_and_stay_exact(gpus, gpu, arithmetic):
    device, driver = gpus[gpu]
    a, b = small_integers(9, 35) * 16000, small_integers(35, 11) * 16000
    a, b = np.hstack([a, a, np.sign(a[:, :1]) * 128]), np.vstack([b, -b, np.sign(b[:1]) * 128])
    wanted = a.astype(float) @ b
    result = ag.asarray(a, device=device) @ ag.asarray(b, device=device)
    np.testing.assert_array_equal(result, wanted)
    assert multiplied_with(driver) == arithmetic


@pytest.mark.parametrize(
    ("stored", "summed", "dots"),
    [("i1", "i1", True), ("u1", "u1", True), ("i1", "i4", True), ("u1", "i4", False)],
)
def test_bytes_of_every_value_give_numpys_product(gpus, stored, summed, dots):
    device, driver = gpus["RDNA2"]
    a, b = (np.random.default_rng(n).integers(0, 256, (12, 67)).astype(stored) for n in (0, 1))
    a[0], b[0] = (np.array(128).astype(stored),) * 2

    def product(a, b):
        return (a.astype(summed) @ b.astype(summed).T).astype("i4")

    result = ag.jit(product)(*(ag.asarray(x, device=device) for x in (a, b)))
    np.testing.assert_array_equal(result, product(a, b))
    assert multiplied_with(driver) == ({ir.Dot} if dots else set())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("gpu", "dtype", "precision", "arithmetic", "limit"),
    [
        ("RDNA2", "f2", "exact", {Op.DOT_HALVES}, 1e-7),
        ("RDNA2", "f4", "int8", {ir.Dot}, 1e-4),
        ("RDNA2", "f4", "fast", {Op.DOT_HALVES}, 1e-6),
        ("Polaris", "f4", "int8", {Op.FMA_HALVES}, 1e-6),
        ("RDNA2", "f4", "exact", set(), 1e-11),
    ],
)
def test_convolution(gpus, gpu, dtype, precision, arithmetic, limit, channels_last):
    device, driver = gpus[gpu]
    random, sizes = np.random.default_rng(0), (1e20, 1e-12) if dtype == "f4" else (1, 1)
    x, weight = (
        (random.standard_normal(shape) * size).astype(dtype)
        for shape, size in zip([(2, 116, 5, 6), (18, 58, 3, 3)], sizes, strict=True)
    )
    convolve = partial(nn.conv2d, padding=1, groups=2)
    images = ag.asarray(x, device=device)
    if channels_last:
        images = ag.moveaxis(ag.moveaxis(images, 1, -1).copy(), -1, 1)
    result = convolve(images, ag.asarray(weight, device=device), precision=precision)
    wanted = convolve(*(ag.asarray(host, dtype=ag.float64, device="cpu") for host in (x, weight)))
    assert nmse(np.asarray(result), np.asarray(wanted)) < limit
    assert multiplied_with(driver) == arithmetic


@pytest.mark.parametrize(
    ("gpu", "type", "size", "arithmetic"),
    [
        ("RDNA2", "F16", 1e4, {Op.DOT_HALVES}),
        ("Polaris", "F16", 1e4, {Op.FMA_HALVES}),
        ("Polaris", "BF16", 1e20, {Op.FMA_HALVES}),
        ("Polaris", "F32", 1, set()),
    ],
)
def test_weights_of_float_formats(gpus, gpu, type, size, arithmetic):
    """All of one sign, which is the worst for a sum's range."""
    (device, driver), random = gpus[gpu], np.random.default_rng(0)
    dtype = {"F16": ag.float16, "BF16": ag.bfloat16, "F32": ag.float32}[type]
    weight = (random.uniform(1, 6.5, (37, 75)) * size).astype(dtype)
    x = random.uniform(1e9, 2e9, (21, 75)).astype("f4")
    packed = quant.from_bytes(weight.tobytes(), type, weight.shape, device)
    result = nn.linear(ag.asarray(x, device=device), packed, precision="fast")
    assert nmse(np.asarray(result), x @ weight.astype(float).T) < (1e-6 if arithmetic else 1e-11)
    assert multiplied_with(driver) == arithmetic


def test_experts_of_float16(gpus):
    device, driver = gpus["RDNA2"]
    x, weight = small_integers(40, 64).astype("f4") * 2.0**40, small_integers(2, 24, 64)
    ids = np.random.default_rng(0).integers(0, 2, (40, 1), np.int32)
    arrays = (ag.asarray(host, device=device) for host in (x, weight, ids))
    result = nn.matmul_id(*arrays, precision="fast")
    assert nmse(np.asarray(result), np.einsum("tk,tsnk->tsn", x.astype(float), weight[ids])) < 1e-6
    assert multiplied_with(driver) == {Op.DOT_HALVES}


def test_a_dot_that_drops_subnormal_factors_is_left_out(monkeypatch, tmp_path):
    def flushed(word):
        values = imitated_gpu.halves(word)
        return np.where(abs(values) < 2.0**-14, 0, values)

    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(
        imitated_gpu.ELEMENTWISE,
        Op.DOT_HALVES,
        lambda a, b, c: (flushed(a) * flushed(b)).sum(1) + c,
    )
    device, _ = imitated("RDNA2")
    a, b = small_integers(9, 8) * np.float16(2**-20), small_integers(8, 9) * 1024
    with pytest.warns(RuntimeWarning, match="packed matmul float16 is wrong with float16"):
        result = ag.asarray(a, device=device) @ ag.asarray(b, device=device)
    np.testing.assert_array_equal(result, a.astype(float) @ b)


@pytest.mark.parametrize("seed", range(40 if FULL else 3))
def test_rounded_convolutions_of_random_geometry_under_jit(gpus, seed):
    (device, driver), random = gpus["RDNA2"], np.random.default_rng(seed)
    axes, transposed = 1 + seed % 3, seed % 2
    channels, dilation, padding = (int(random.choice(n)) for n in ([25, 32, 61], [1, 2], 2))
    x = random.standard_normal((2, channels, *[5] * axes), np.float32)
    sides = (channels, 70) if transposed else (70, channels)
    weight = random.standard_normal((*sides, *random.integers(1, 3, axes)), np.float32)
    layer = getattr(nn, f"conv{'_transpose' * transposed}{axes}d")

    def result(x, weight, bias):
        return ag.maximum(
            layer(x, weight, bias, 1, padding, dilation=dilation, precision="fast"), 0
        )

    hosts = x, weight, random.standard_normal(70, np.float32)
    found = ag.jit(result)(*(ag.asarray(host, device=device) for host in hosts))
    wanted = result(*(ag.asarray(host, dtype=ag.float64, device="cpu") for host in hosts))
    assert nmse(np.asarray(found), np.asarray(wanted)) < 1e-6
    assert multiplied_with(driver) == {Op.DOT_HALVES}


def test_the_gradient_of_float16_filters(gpus):
    device, driver = gpus["RDNA2"]
    hosts = small_integers(2, 6, 5, 5), small_integers(9, 6, 2, 3)

    def gradient(x, weight):
        result, pullback = ag.vjp(lambda weight: nn.conv2d(x, weight, padding=1), weight)
        return pullback(ag.sign(result))[0]

    found = gradient(*(ag.asarray(host, device=device) for host in hosts))
    wanted = gradient(*(ag.asarray(host, dtype=ag.float64, device="cpu") for host in hosts))
    np.testing.assert_array_equal(found, wanted)
    assert multiplied_with(driver) == {Op.DOT_HALVES}


def test_a_search_weighs_rounded_convolution_against_the_exact_one(monkeypatch):
    monkeypatch.setattr(tiler, "_MOST_OFFERS", 1)
    for name, value in (("_WARM_UP_SECONDS", 0), ("_ROUNDS", 1), ("_CACHE_BYTES", 16)):
        monkeypatch.setattr(trials, name, value)
    (device, driver), findings = imitated("RDNA2"), []
    hosts = small_integers(1, 32, 2, 2).astype("f4"), small_integers(64, 32, 1, 1).astype("f4")
    with searching(findings.append):
        found = nn.conv2d(*(ag.asarray(host, device=device) for host in hosts), precision="int8")
    assert nmse(np.asarray(found), np.einsum("nchw,fcij->nfhw", *hosts)) < 1e-4
    assert [finding.problem.split()[-1] for finding in findings] == ["int8"]
    gemms = (ir.walk(kernel.body) for kernel in driver.kernels if kernel.name == "matmul")
    assert {any(type(s) is ir.Dot for s in gemm) for gemm in gemms} == {True, False}


@pytest.mark.parametrize(("precision", "arithmetic"), [("int8", {Op.DOT_HALVES}), ("fast", set())])
def test_rounded_convolution_gives_way_where_it_loses_its_race(
    monkeypatch, tmp_path, precision, arithmetic
):
    def second_is_quickest(race, device, entrants):
        race.prepare(dry_twin(device)[0])()  # its call must be a valid one
        return [[1.0 if place == 1 else 2.0] for place in range(len(entrants))]

    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(races.Race, "_times", second_is_quickest)
    device, driver = imitated("RDNA2")
    profile = replace(driver.capabilities.profile, races=True)
    driver.capabilities = replace(driver.capabilities, profile=profile)
    hosts = small_integers(1, 32, 2, 2).astype("f4"), small_integers(64, 32, 1, 1).astype("f4")
    found = nn.conv2d(*(ag.asarray(host, device=device) for host in hosts), precision=precision)
    np.testing.assert_array_equal(found, np.einsum("nchw,fcij->nfhw", *hosts))
    assert multiplied_with(driver) == arithmetic


def test_a_trace_weighs_tiles_once_for_each_size_and_format(gpus, monkeypatch):
    (device, _), random = gpus["RDNA2"], np.random.default_rng(0)
    layers = [(rows, type) for rows in (16, 48) for type in ("Q4_0", "Q8_0")] * 2

    def drawn(rows):
        return ag.asarray(random.standard_normal((rows, 64), "f4"), device=device)

    x, weights = drawn(21), [quant.quantize(drawn(rows), type) for rows, type in layers]
    for weight in weights[:2]:
        nn.linear(x, weight)  # probes plan products of their own
    weighed, plans = [], tiler.plans
    monkeypatch.setattr(tiler, "plans", lambda *given: weighed.append(given) or plans(*given))
    results = ag.jit(lambda x: [nn.linear(x, weight) for weight in weights])(x)
    assert len(weighed) == len(set(layers))
    for result, weight in zip(results, weights, strict=True):
        assert nmse(np.asarray(result), np.asarray(x) @ np.asarray(weight.dequantize()).T) < 1e-4
