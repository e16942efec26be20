"""Mixtures of experts: the sort, the limits, the errors, and the references' oracles."""

from dataclasses import replace

import numpy as np
import pytest

import anygpu as ag
from anygpu import nn
from anygpu._checks.case import Draw
from anygpu._checks.cases import experts as reference
from anygpu._checks.weights import packed
from anygpu._core.compare import nmse
from anygpu._runtime.discovery import get_device
from anygpu.nn._experts.grouping import count_experts


def on_cpu(values):
    return ag.asarray(values, device="cpu")


def floats(*shape):
    return on_cpu(np.ones(shape, np.float32))


def integers(*shape):
    return on_cpu(np.zeros(shape, np.int32))


@pytest.mark.parametrize("seed", range(12))
def test_batches_hold_each_pair_once_with_its_expert(seed):
    random = np.random.default_rng(seed)
    experts, tokens, slots = (int(random.integers(1, most)) for most in (70, 90, 9))
    ids = random.integers(-1, random.integers(1, experts + 1), (tokens, slots + 1), np.int32)
    batches, command = count_experts(on_cpu(ids)[:, 1:], experts, 8)
    command.device._run(command)
    records, pairs = np.split(np.asarray(batches.table), [4 * batches.count])
    chosen, records = ids[:, 1:].reshape(-1), records.reshape(-1, 4)
    runs = [(expert, pairs[start:end]) for expert, start, end, _ in records if end > start]
    assert all(len(run) <= 8 and (chosen[run] == expert).all() for expert, run in runs)
    assert sorted(np.concatenate([run for _, run in runs])) == list(range(chosen.size))
    assert len(runs) == sum(-(-np.bincount(chosen + 1) // 8))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("bad", [3, -2, 2**32])
def test_an_id_out_of_range_raises_at_the_next_read(tokens, bad):
    ids = on_cpu(np.full((tokens, 2), bad))
    with pytest.raises(IndexError):
        np.asarray(nn.matmul_id(floats(tokens, 8), floats(3, 4, 8), ids))
    with pytest.raises(IndexError):
        np.asarray(nn.add_id(floats(tokens, 2, 4), floats(3, 4), ids))


def test_no_tokens_give_empty_results():
    weights, ids = nn.topk_moe(floats(0, 3), 2)
    results = nn.add_id(nn.matmul_id(floats(0, 8), floats(3, 4, 8), ids), floats(3, 4), ids)
    assert (weights.shape, results.shape) == ((0, 2), (0, 2, 4))


def test_a_nan_logit_reaches_the_weights_and_leaves_the_ids_valid():
    weights, ids = nn.topk_moe(on_cpu(np.array([1, np.nan, 3, -np.nan], "f4")), 3)
    assert ids.tolist() == [1, 3, 2]
    assert np.isnan(np.asarray(weights)).all()


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("dense", [False, True])
def test_experts_spread_over_several_bindings(monkeypatch, tokens, dense):
    device, draw = get_device("cpu"), Draw(tokens)
    small = replace(device.capabilities, max_binding=40_000)
    monkeypatch.setattr(type(device), "capabilities", small)
    stack, x = packed(draw, "Q8_0", 11, 40, 128), draw.normal(tokens, 128)
    ids, weight = draw.integers(-1, 11, tokens, 3), stack.build(device)
    assert len(weight._shards) > 1
    weight = on_cpu(stack.values.astype(np.float32)) if dense else weight
    result = np.asarray(nn.matmul_id(on_cpu(x), weight, on_cpu(ids)))
    assert nmse(result, reference.matmul_id(x, stack.values, ids)) < 1e-12


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: nn.matmul_id(floats(2, 7), floats(3, 4, 8), integers(2, 2)), r"matmul_id.*2, 7"),
        (lambda: nn.matmul_id(floats(2, 8), floats(3, 4, 8), integers(5, 2)), r"matmul_id.*5, 2"),
        (lambda: nn.matmul_id(floats(2, 3, 8), floats(3, 4, 8), integers(2, 4)), "do not go with"),
        (lambda: nn.matmul_id(floats(2, 8), floats(4, 8), integers(2, 2)), r"weights of \(4, 8\)"),
        (lambda: nn.matmul_id(floats(2, 8), floats(3, 4, 8), floats(2, 2)), "not float32"),
        (lambda: nn.matmul_id(floats(2, 8), floats(3, 4, 8), integers(2)), "tokens, slots"),
        (lambda: nn.add_id(floats(2, 2, 5), floats(3, 4), integers(2, 2)), r"add_id.*\(3, 4\)"),
        (lambda: nn.topk_moe(floats(2, 4), 5), "cannot choose 5 of 4"),
        (lambda: nn.topk_moe(floats(2, 8), 5, groups=2, groups_used=1), "cannot choose 5 of 4"),
        (lambda: nn.topk_moe(floats(2, 8), 2, groups=3), "3 equal groups"),
        (lambda: nn.topk_moe(floats(2, 8), 2, floats(7)), r"bias of shape \(7,\)"),
        (lambda: nn.topk_moe(floats(2, 8), 2, gate="tanh"), "not 'tanh'"),
        (lambda: nn.topk_moe(floats(2, 8), 2, gate="late_softmax", norm=True), "already sum"),
        (lambda: nn.topk_moe(floats(2, 1025), 2), "limit of 1024"),
        (lambda: nn.topk_moe(integers(2, 8), 2), "logits is int32"),
        (lambda: nn.linear(floats(4, 2, 32), ag.quant.quantize(floats(3, 5, 32), "Q8_0")), "4, 2"),
    ],
)
def test_wrong_arguments_are_named(call, text):
    with pytest.raises((ValueError, TypeError), match=text):
        call()


def their_module(family, name, **settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = transformers.AutoConfig.for_model(family, hidden_size=16, **settings)
    module = getattr(modeling, name)(config).requires_grad_(False)
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3)
    return torch, module


DEEPSEEK = {"n_routed_experts": 24, "routed_scaling_factor": 2.5, "norm_topk_prob": True}


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "name", "settings", "options"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": 24, "norm_topk_prob": False}, {}),
        ("gpt_oss", "GptOssTopKRouter", {"num_local_experts": 24}, {"gate": "late_softmax"}),
        (
            "deepseek_v3",
            "DeepseekV3TopkRouter",
            DEEPSEEK | {"n_group": 4, "topk_group": 2},
            {"gate": "sigmoid", "norm": True, "scale": 2.5, "groups": 4, "groups_used": 2},
        ),
        (
            "deepseek_v4",
            "DeepseekV4TopKRouter",
            DEEPSEEK,
            {"gate": "sqrt_softplus", "norm": True, "scale": 2.5},
        ),
    ],
)
def test_the_routers_reference_equals_transformers(family, name, settings, options):
    torch, router = their_module(family, name, num_experts_per_tok=4, **settings)
    logits, their_weights, their_ids = (t.numpy() for t in router(torch.randn(50, 16)))
    bias = router.e_score_correction_bias.numpy() if "deepseek" in family else None
    weights, ids = reference.topk_moe(logits.astype(np.float64), 4, bias, **options)
    ours, theirs = np.zeros((2, *logits.shape))
    np.put_along_axis(ours, ids, weights, -1)
    np.put_along_axis(theirs, their_ids, their_weights, -1)
    assert nmse(ours, theirs) < 1e-12


@pytest.mark.oracle
def test_the_products_reference_equals_transformers():
    torch, theirs = their_module("mixtral", "MixtralExperts", intermediate_size=12)
    x, (weights, ids) = torch.randn(9, 16), reference.topk_moe(Draw(0).normal(9, 8), 2)
    gate, up = np.split(reference.matmul_id(x.numpy(), theirs.gate_up_proj.numpy(), ids), 2, -1)
    results = reference.matmul_id(gate / (1 + np.exp(-gate)) * up, theirs.down_proj.numpy(), ids)
    expected = theirs(x, torch.from_numpy(ids.copy()), torch.from_numpy(weights)).numpy()
    assert nmse((results * weights[..., None]).sum(1), expected) < 1e-12
