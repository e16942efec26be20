"""The GEMV's tilings on shapes of every kind, through an interpreter of wide GPUs."""

from dataclasses import replace

import numpy as np
import pytest
from test_imitated_gpus import imitated

import anygpu as ag
from anygpu import nn, quant
from anygpu._compiler.terms import Output
from anygpu._core.compare import nmse
from anygpu.nn._linear import matvec_tiling
from anygpu.nn._linear.matvec_tiling import Problem, Tiling
from anygpu.nn._linear.operator import MatVec
from anygpu.nn._linear.staging import Form
from anygpu.nn._linear.steps import shares_code
from anygpu.quant._formats import FORMATS
from anygpu.quant._samples import random_blocks

pytestmark = pytest.mark.slow

NVIDIA = "narrow NVIDIA tiles"
LIMITS = {Form.INT8: 1e-4, Form.PAIRS: 3e-6, Form.SUMMED: 1e-7, Form.FLOAT32: 1e-11}


def drawn_weight(device, type, rows, columns, random):
    raw = random_blocks(FORMATS[type], random, rows, columns)
    dense = quant.from_bytes(raw, type, (rows, columns), "cpu").dequantize()
    return quant.from_bytes(raw, type, (rows, columns), device), np.asarray(dense, float)


def product_with(tiling, form, weight, x):
    device = weight.device
    result = ag.full((len(x), weight.shape[0]), np.nan, dtype=ag.float32, device=device)
    product = MatVec(Output.plain(result), (weight,), ag.asarray(x, device=device), form)
    for command in product._tiled(tiling):
        device._run(command)
    return np.asarray(result)


@pytest.mark.parametrize("seed", range(12))
def test_any_share_of_any_shape(seed):
    """Runs of chunks begin and end anywhere in a strip, and the last workgroup is short of rows."""
    random, (device, _) = np.random.default_rng(seed), imitated(NVIDIA)
    type, form = ("Q4_K", "Q6_K", "Q2_K", "Q4_0")[seed % 4], list(LIMITS)[seed // 3]
    format, tokens = FORMATS[type], int(random.choice([1, 1, 2, 7]))
    rows, columns = int(random.integers(1, 200)), format.block * int(random.integers(1, 8))
    weight, dense = drawn_weight(device, type, rows, columns, random)
    x = random.standard_normal((tokens, columns), np.float32)
    slices, tiles, share = (int(random.choice(n)) for n in ([2, 4, 16], [1, 2], [1, 2, 3, 7]))
    pieces = int(random.choice([2, 4])) if format.chunk > 64 else 1
    tiling = Tiling(min(tokens, 2), slices, tiles, pieces, share, stages=seed % 2 == 0)
    for each in (tiling, tiling._replace(share=1, stages=False, interleaves=True)):
        assert nmse(product_with(each, form, weight, x), x @ dense.T) < LIMITS[form], each


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_float16_pairs_take_activations_of_any_size(size):
    random, (device, _) = np.random.default_rng(0), imitated(NVIDIA)
    raw = random_blocks(FORMATS["Q8_0"], random, 16, 64)
    raw.reshape(16, 2, 34)[..., 2:] = 0x80  # the largest sums that there can be
    weight = quant.from_bytes(raw, "Q8_0", (16, 64), device)
    x = np.full((1, 64), size, np.float32)
    wanted = x.astype(float) @ np.asarray(weight.dequantize(), float).T
    got = product_with(Tiling(1, 2, stages=True), Form.PAIRS, weight, x)
    np.testing.assert_allclose(got, wanted, rtol=1e-3)


def test_pieces_share_their_code_where_the_format_allows():
    sharing = [
        (t, n) for t in ("Q4_K", "Q5_K", "Q6_K") for n in (2, 4) if shares_code(FORMATS[t], n)
    ]
    assert sharing == [("Q4_K", 2), ("Q4_K", 4), ("Q6_K", 2)]


@pytest.mark.parametrize("units", [8, 40, 132])
def test_tilings_fit_and_fill_the_device_for_any_shape(units):
    random, (device, driver) = np.random.default_rng(units), imitated(NVIDIA)
    driver.capabilities = replace(driver.capabilities, compute_units=units)
    for _ in range(200):
        tiles, chunks = int(random.integers(200, 4000)), int(random.integers(8, 120))
        problem = Problem(FORMATS["Q4_K"], 1, tiles, chunks, int(random.integers(1, 3)), Form.INT8)
        usual, *others = matvec_tiling.tilings(device, problem)
        for tiling in (usual, *others):
            assert 4 * matvec_tiling._shared_words(device, problem, tiling) <= 32 << 10
        waves = -(-tiles // usual.share) / units
        assert waves / np.ceil(waves) > 0.65, (problem, usual)


@pytest.mark.parametrize("rows", [65536, 128256, 151936])
def test_logits_of_formats_that_wait_for_loads_take_small_workgroups(rows):
    device, driver = imitated(NVIDIA)
    driver.capabilities = replace(driver.capabilities, compute_units=132)

    def is_small(type, rows, tokens=1):
        chunks = 4096 // FORMATS[type].chunk
        problem = Problem(FORMATS[type], tokens, rows // 16, chunks, 1, Form.INT8)
        usual = matvec_tiling.tilings(device, problem)[0]
        return (usual.threads, usual.share, usual.pieces, usual.interleaves) == (256, 1, 1, True)

    types = "F16", "IQ4_XS", "IQ2_XS", "IQ1_S", "MXFP4", "Q4_K"
    assert [type for type in types if is_small(type, rows)] == list(types[:4])
    assert not any(is_small(type, 14336) for type in types)
    assert all(is_small(type, rows, tokens=2) for type in types)


def test_products_of_one_input_fill_the_device_once_between_them():
    random, (device, _) = np.random.default_rng(0), imitated(NVIDIA)
    weights = [drawn_weight(device, "Q4_0", rows, 64, random) for rows in (1536, 400, 384)]
    x = random.standard_normal((1, 64), np.float32)
    project = ag.jit(lambda x: [nn.linear(x, weight, precision="fast") for weight, _ in weights])
    for got, (_, dense) in zip(project(ag.asarray(x, device=device)), weights, strict=True):
        assert nmse(np.asarray(got), x @ dense.T) < LIMITS[Form.INT8]
    assert [command.groups[1] for command in project._last_plan.commands] == [48, 13, 12]


def with_square_tiles():
    device, driver = imitated(NVIDIA)
    square = replace(driver.capabilities.target, matrix=(16, 16, 16), int8_matrix=0)
    driver.capabilities = replace(driver.capabilities, target=square)
    return device


@pytest.mark.parametrize(
    ("type", "tokens", "columns"),
    [
        ("Q4_K", 3, 4096),
        ("Q6_K", 16, 1280),
        ("Q5_K", 8, 2048),
        ("Q8_0", 9, 384),
        ("IQ2_XS", 5, 256),
    ],
)
def test_a_few_tokens_on_matrix_units(type, tokens, columns):
    random, device = np.random.default_rng(tokens), with_square_tiles()
    (gate, a), (up, b) = (drawn_weight(device, type, 37, columns, random) for _ in range(2))
    x = random.standard_normal((tokens, columns), np.float32)

    @ag.jit
    def both(x):
        x = nn.rms_norm(x)
        return nn.linear(x, gate, precision="fast") * nn.linear(x, up, precision="fast")

    got, x = np.asarray(both(ag.asarray(x, device=device))), x / np.sqrt((x * x).mean(1))[:, None]
    assert nmse(got, (x @ a.T) * (x @ b.T)) < 3e-6
    names = [command.program.name for command in both._last_plan.commands]
    assert names[1:] == ["skinny_matmul"], "the norm writes the activations in order"


@pytest.mark.parametrize("form", [Form.INT8, Form.PAIRS])
@pytest.mark.parametrize("lanes", [0, 32])
def test_the_tiler_knows_how_much_shared_memory_the_kernel_takes(form, lanes):
    device, driver = imitated(NVIDIA)
    target = replace(driver.capabilities.target, subgroup_size=lanes)
    driver.capabilities = replace(driver.capabilities, target=target)
    weight, _ = drawn_weight(device, "Q4_0", 16, 2560, np.random.default_rng(0))
    x = ag.empty((1, 2560), dtype=ag.float32, device=device)
    product = MatVec(Output.plain(x[:, :16]), (weight,), x, form, eps=1e-6)
    list(product._tiled(tiling := Tiling(1, 8, share=3, stages=True)))
    taken = sum(array.length for array in driver.kernels[-1].arrays)
    assert taken == matvec_tiling._shared_words(device, product._problem(), tiling)


@pytest.mark.parametrize(("where", "tokens"), [("gpu", 1), ("gpu", 5), ("cpu", 1), ("cpu", 3)])
def test_a_bias_and_rope_both_join_the_product(where, tokens):
    random, device = np.random.default_rng(0), with_square_tiles() if where == "gpu" else "cpu"
    weight, dense = drawn_weight(device, "Q8_0", 48, 64, random)
    x, bias = (random.standard_normal(shape, np.float32) for shape in ((tokens, 64), 48))
    positions, rates = np.arange(7, 7 + tokens, dtype=np.int32), 0.5 ** np.arange(8)
    rotation = nn.rotary(ag.asarray(positions, device=device), rates, interleaved=True)

    @ag.jit
    def queries(x, bias):
        return nn.rope(nn.linear(x, weight, bias, precision="fast").reshape(-1, 3, 16), rotation)

    got = np.asarray(queries(*(ag.asarray(a, device=device) for a in (x, bias))))
    pairs = (x @ dense.T + bias).reshape(-1, 3, 16).view(complex)
    wanted = pairs * np.exp(1j * positions[:, None, None] * rates)
    assert nmse(got, wanted.view(float)) < LIMITS[Form.INT8]
    assert queries._last_plan.commands[-1].program.name in ("matvec", "skinny_matmul")
