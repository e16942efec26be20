"""The references of the attention, softmax and rope cases, held to PyTorch and transformers."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

from anygpu import nn
from anygpu._checks.case import Draw
from anygpu._checks.cases.attention import attention, lightning_indexer
from anygpu._checks.cases.paged_attention import paged
from anygpu._checks.cases.rope import frequencies, rope
from anygpu._checks.cases.softmax import random_mask, softmax

pytestmark = pytest.mark.oracle


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def modeling(transformers):
    return lambda name: importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@pytest.fixture
def draw():
    return Draw(0)


@pytest.fixture
def qkv(draw):
    shapes = (2, 6, 5, 8), (2, 2, 9, 8), (2, 2, 9, 12)
    return [draw.normal(*shape, dtype=np.float64) for shape in shapes]


def close(ours, theirs, tolerance=1e-12):
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=0, atol=tolerance)


def sdpa(torch, *arrays, **options):
    function = torch.nn.functional.scaled_dot_product_attention
    return function(*map(torch.tensor, arrays), enable_gqa=True, **options)


def test_attention_with_masks(torch, draw, qkv):
    close(attention(*qkv, scale=0.7), sdpa(torch, *qkv, scale=0.7))
    close(attention(*qkv, causal=True), sdpa(torch, *qkv, is_causal=True))
    for mask in random_mask(draw, 2, 1, 5, 9), random_mask(draw, 6, 5, 9, dtype=np.float64):
        close(attention(*qkv, mask), sdpa(torch, *qkv, mask))


def test_windows(torch, transformers, qkv):
    masks = importlib.import_module("transformers.masking_utils")
    places = 0, 0, torch.arange(4, 9)[:, None], torch.arange(9)
    behind = masks.sliding_window_causal_mask_function(3)(*places).numpy()
    around = masks.sliding_window_bidirectional_overlay(2)(*places).numpy()
    close(attention(*qkv, causal=True, window=3, offset=4), sdpa(torch, *qkv, behind))
    close(attention(*qkv, window=3, offset=4), sdpa(torch, *qkv, around))


def test_sinks_and_softcap(torch, modeling, draw, qkv):
    sinks, mask = draw.normal(6, dtype=np.float64), draw.normal(5, 9, dtype=np.float64)
    layer = SimpleNamespace(num_key_value_groups=3, training=False, sinks=torch.tensor(sinks))
    inputs = layer, *map(torch.tensor, (*qkv, mask))
    theirs, _ = modeling("gpt_oss").eager_attention_forward(*inputs, scaling=0.4)
    close(attention(*qkv, mask, sinks, scale=0.4), theirs.transpose(1, 2))
    theirs, _ = modeling("gemma2").eager_attention_forward(*inputs, scaling=0.4, softcap=1.5)
    close(attention(*qkv, mask, scale=0.4, softcap=1.5), theirs.transpose(1, 2), 1e-6)


def test_alibi(torch, modeling, qkv):
    bias = modeling("bloom").build_alibi_tensor(torch.ones(1, 9), 6, torch.float64).numpy()
    mask = np.where(np.tri(5, 9, 4, dtype=bool), bias, -np.inf)
    close(attention(*qkv, causal=True, offset=4, alibi=8), sdpa(torch, *qkv, mask), 1e-6)


def test_paged_attention(torch, draw):
    q, k, v = (draw.normal(heads, 100, 8, dtype=np.float64) for heads in (4, 2, 2))
    stored = np.full((2, 192, 2, 8), np.nan)
    stored[:, np.r_[128:192, 0:36]] = k.swapaxes(0, 1), v.swapaxes(0, 1)
    where = np.array([[1, 1], [2, 0]]), np.ones(100, int), np.arange(100)
    ours = paged(q.swapaxes(0, 1), *stored, None, *where)
    close(ours.swapaxes(0, 1), sdpa(torch, q, k, v, is_causal=True))


def test_softmax(torch, draw):
    x, mask, sinks = (draw.normal(*s, dtype=np.float64) for s in ((2, 3, 4, 7), (4, 7), (3,)))
    for axis in range(4):
        close(softmax(x, axis=axis), torch.softmax(torch.tensor(x), axis))
    z = torch.tensor(0.3 * x + mask).masked_fill(torch.ones(4, 7).triu(3).bool(), -np.inf)
    column = torch.tensor(sinks)[:, None, None].expand(2, 3, 4, 1)
    theirs = torch.softmax(torch.cat([z, column], -1), -1)[..., :-1]
    close(softmax(x, mask, sinks, scale=0.3, causal=True, offset=2), theirs)


def test_lightning_indexer(torch, modeling, draw):
    config = SimpleNamespace(index_head_dim=8, index_n_heads=3, hidden_size=6)
    scorer = modeling("deepseek_v4").DeepseekV4IndexerScorer(config).requires_grad_(False)
    q, k, hidden = draw.normal(2, 5, 3, 8), draw.normal(2, 7, 8), torch.tensor(draw.normal(2, 5, 6))
    weights = scorer.weights_proj(hidden).numpy() / np.sqrt(8 * 3)
    close(lightning_indexer(q, k, weights), scorer(torch.tensor(q), torch.tensor(k), hidden), 1e-5)


def turned_halves(torch, modeling, x, cosine, sine):
    x = torch.tensor(x)
    return modeling("llama").apply_rotary_pos_emb(x, x, cosine, sine, unsqueeze_dim=2)[0]


def test_rope_of_neighbours_and_halves(torch, modeling, draw):
    x, positions = draw.normal(1, 5, 3, 16, dtype=np.float64), np.array([0, 1, 7, 30, 11])
    table = modeling("gptj").create_sinusoidal_positions(31, 16)[positions][None]
    sine, cosine = table.split(8, -1)
    theirs = modeling("gptj").apply_rotary_pos_emb(torch.tensor(x), sine, cosine)
    close(rope(x, positions, frequencies(8), interleaved=True), theirs, 1e-5)
    theirs = turned_halves(torch, modeling, x, cosine.tile(2), sine.tile(2))
    close(rope(x, positions, frequencies(8)), theirs, 1e-5)
    close(rope(theirs.numpy(), positions, frequencies(8), backward=True), x, 1e-5)
    wider = np.concatenate([x[..., :4], x], -1)
    close(rope(wider, positions, frequencies(8), offset=4), np.c_[x[..., :4], theirs], 1e-5)


@pytest.mark.parametrize(
    ("family", "embedding", "alternate"),
    [
        ("qwen2_vl", "Qwen2VLRotaryEmbedding", False),
        ("qwen3_vl", "Qwen3VLTextRotaryEmbedding", True),
    ],
)
def test_rope_of_streams(torch, modeling, draw, family, embedding, alternate):
    settings = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 3, 3]}
    config = SimpleNamespace(max_position_embeddings=99, head_dim=24, rope_parameters=settings)
    x, positions = draw.normal(2, 5, 3, 24), draw.integers(0, 30, 3, 2, 5)
    angles = getattr(modeling(family), embedding)(config)(torch.tensor(x), torch.tensor(positions))
    ours = rope(x, positions, frequencies(12), sections=(6, 3, 3), alternate=alternate)
    close(ours, turned_halves(torch, modeling, x, *angles), 1e-5)


def test_rope_of_image_patches(torch, modeling, draw):
    x, positions = draw.normal(5, 3, 24), draw.integers(0, 30, 2, 5)
    angles = torch.tensor(positions.T[..., None] * frequencies(6)).flatten(1).tile(2)
    turn = modeling("qwen2_vl").apply_rotary_pos_emb_vision
    theirs, _ = turn(torch.tensor(x), torch.tensor(x), angles.cos(), angles.sin())
    close(rope(x, positions, np.tile(frequencies(6), 2), sections=(6, 6)), theirs, 1e-5)


@pytest.mark.parametrize("options", [{}, {"truncate": False}, {"beta_fast": 16, "beta_slow": 2}])
def test_yarn(transformers, options):
    settings = {"rope_type": "yarn", "rope_theta": 15e4, "factor": 32.0, **options}
    config = transformers.LlamaConfig(
        head_dim=64,
        max_position_embeddings=32 * 4096,
        rope_parameters={**settings, "original_max_position_embeddings": 4096},
    )
    functions = importlib.import_module("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS
    their_frequencies, their_scale = functions["yarn"](config)
    ours, scale = nn.yarn(64, 15e4, 32, 4096, **options)
    np.testing.assert_allclose(ours, their_frequencies, rtol=1e-5)
    assert scale == pytest.approx(their_scale)
