"""The references of the sorting, movement, recurrent and mixing cases, held to outside code."""

import importlib
import importlib.util
import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from anygpu._checks.case import Draw
from anygpu._checks.cases import mixing, movement, recurrent, sorting
from anygpu._core.compare import nmse

pytestmark = pytest.mark.oracle


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    with module.no_grad():
        yield module


def modeling(family):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def fla(path, name):
    """Importing the package needs Triton, but these files do not."""
    pytest.importorskip("einops")
    if (spec := importlib.util.find_spec("fla")) is None:
        pytest.skip("fla-core is not installed")
    return runpy.run_path(str(Path(spec.origin).parent / "ops" / f"{path}.py"))[name]


def both(torch, inputs):
    arrays = inputs(Draw(0))
    return [a.astype(np.float64) for a in arrays], [torch.tensor(a) for a in arrays]


def assert_agree(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert own.shape == tuple(other.shape)
        assert nmse(np.asarray(other), own) < 1e-12


@pytest.mark.parametrize("flipped", [False, True])
def test_sorting(torch, flipped):
    draw = Draw(0)
    tied = draw.sprinkled(np.round(draw.normal(4, 99)), np.inf, -np.inf)
    wanted = torch.argsort(torch.tensor(tied), stable=True, descending=flipped)
    np.testing.assert_array_equal(sorting.argsort(tied, descending=flipped), wanted)
    distinct = draw.sprinkled(draw.normal(99, 4), np.nan, np.inf)
    wanted = torch.topk(torch.tensor(distinct), 9, 0, largest=flipped)
    for ours, theirs in zip(sorting.topk(distinct, 9, 0, flipped), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_block_scores_and_diagonals(torch):
    (case,) = (case for case in sorting.CASES if case.operator == "fusion")
    scores, blocks, mask = case.inputs(Draw(0))
    values, _ = case.reference(scores, blocks, mask)
    spread = torch.tensor(blocks).long()[:, None].expand(mask.shape)
    wanted = torch.topk(torch.tensor(scores).gather(-1, spread) + torch.tensor(mask), 450).values
    np.testing.assert_array_equal(np.sort(values)[..., ::-1], wanted)
    (case,) = (case for case in movement.CASES if case.operator == "diag_embed")
    assert_agree([case.reference(scores[0])], [torch.diag_embed(torch.tensor(scores[0]))])


@pytest.mark.parametrize(("upper", "unit"), [(False, False), (True, False), (False, True)])
def test_triangular_systems(upper, unit):
    solve = pytest.importorskip("scipy.linalg").solve_triangular
    a, b = Draw(0).normal(9, 9, dtype=float) + 5 * np.eye(9), Draw(1).normal(9, 4, dtype=float)
    wanted = solve(a, b, lower=not upper, unit_diagonal=unit)
    assert_agree([movement.solve_triangular(a, b, upper, unit)], [wanted])


def test_fwht():
    x = Draw(0).normal(3, 64, dtype=float)
    assert_agree([mixing.fwht(x)], [x @ pytest.importorskip("scipy.linalg").hadamard(64) / 8])


def test_ssm_conv(torch):
    ours, (x, weight) = both(torch, lambda d: (d.normal(2, 6, 9), d.normal(6, 4)))
    wanted = torch.nn.functional.conv1d(x, weight[:, None], groups=6).mT
    assert_agree([recurrent.ssm_conv(*ours)], [wanted])


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_ssm_scan(torch, family):
    update = getattr(modeling(family), f"{family}_selective_state_update")
    sizes = (6, 1, 1, 8, 8) if family == "mamba" else (4, 3, 2, 8)
    ours, (state, x, dt, a, b, c) = both(torch, recurrent.ssm_inputs(2, 5, *sizes))
    outputs, history = [], []
    for t in range(5):
        if family == "mamba":
            step = state[:, :, 0], x[:, t, :, 0], dt[:, t], a, b[:, t, 0], c[:, t, 0]
        else:
            step = state, x[:, t], dt[:, t, :, None], a[..., None], b[:, t], c[:, t]
        outputs.append(update(*step, dt_softplus=True).reshape(x[:, t].shape))
        history.insert(0, state.clone())
    wanted = torch.stack(outputs, 1), torch.stack(history[:3])
    assert_agree(recurrent.ssm_scan(*ours, snapshots=3), wanted)


@pytest.mark.parametrize("grouped", [False, True])
def test_gated_delta_net(torch, grouped):
    ours, (q, k, v, g, beta, state) = both(torch, recurrent.delta_inputs(2, 5, 4, 6, 2, 8))
    if not grouped:
        q, k = q.repeat(1, 1, 2, 1), k.repeat(1, 1, 2, 1)
    rule = modeling("qwen3_next").torch_recurrent_gated_delta_rule
    y, state = rule(q, k, v, g[..., 0], beta[..., 0], state.mT, True)
    assert_agree(recurrent.gated_delta_net(*ours, grouped=grouped), (y, state.mT[None]))


def test_gated_delta_net_with_a_vector_gate(torch):
    ours, (q, k, v, g, beta, state) = both(torch, recurrent.delta_inputs(2, 5, 2, 6, 2, 8, 8))
    rule = modeling("kimi_linear").recurrent_kimi_delta_attention
    y, state = rule(q, k, v, g, beta[..., 0], state.mT, True)
    assert_agree(recurrent.gated_delta_net(*ours), (y, state.mT[None]))


def by_head(*arrays):
    return [x.reshape(2, 5, 3, 8).transpose(1, 2) for x in arrays]


def by_token(y):
    return y.transpose(1, 2).reshape(10, 24)


def test_wkv6(torch):
    ours, (k, v, r, u, w, state) = both(torch, recurrent.rwkv_inputs("kvruw", 2, 5, 3, 8))
    naive = fla("rwkv6/recurrent_naive", "naive_recurrent_rwkv6")
    y, state = naive(*by_head(r, k, v, w.log()), u, 1.0, state, True)
    assert_agree(recurrent.wkv6(*ours), (by_token(y), state))


def test_gated_linear_attn(torch):
    ours, (k, v, q, w, state) = both(torch, recurrent.rwkv_inputs("kvqw", 2, 5, 3, 8))
    naive = fla("gla/naive", "naive_recurrent_gla")
    y, state = naive(*(x.reshape(2, 5, 3, 8) for x in (q, k, v, w.log())), state, True)
    assert_agree(recurrent.gated_linear_attn(*ours), (y.reshape(10, 24), state))


def test_wkv7(torch):
    ours, (r, w, k, v, a, b, state) = both(torch, recurrent.rwkv_inputs("rwkvab", 2, 5, 3, 8))
    naive = fla("generalized_delta_rule/dplr/naive", "dplr_recurrence")
    y, state = naive(*by_head(r * 8**0.5, k, v, a, b, w.log()), state.mT)
    assert_agree(recurrent.wkv7(*ours), (by_token(y), state.mT))


def randomised(torch, module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.normal_(std=0.3)
    return module


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_hyper_connections(torch):
    deepseek = modeling("deepseek_v4")
    config = SimpleNamespace(
        hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6, hidden_size=8
    )
    connection = randomised(torch, deepseek.DeepseekV4HyperConnection(config))
    (ours,), (streams,) = both(torch, lambda d: [d.normal(5, 4, 8)])
    layer = SimpleNamespace(
        attn_hc=connection,
        ffn_hc=connection,
        input_layernorm=torch.nn.Identity(),
        post_attention_layernorm=torch.nn.Identity(),
        self_attn=lambda hidden_states, **_: (hidden_states.tanh(), None),
        mlp=lambda hidden_states, **_: hidden_states.tanh(),
    )
    projection, base, scale = (p.double().numpy() for p in connection.parameters())
    for _ in ("attention", "mlp"):
        flat = ours.reshape(5, -1)
        mix = flat / np.sqrt((flat**2).mean(-1, keepdims=True) + 1e-6) @ projection.T
        y = mixing.hc_pre(ours, sigmoid(scale[0] * mix[:, :4] + base[:4]) + 1e-6)
        post = 2 * sigmoid(scale[1] * mix[:, 4:8] + base[4:8])
        ours = mixing.hc_post(np.tanh(y), ours, post, mixing.hc_comb(mix, scale, base))
    forward = inspect.unwrap(deepseek.DeepseekV4DecoderLayer.forward)
    assert_agree([ours], forward(layer, streams[None]))


def test_gated_hyper_connections(torch):
    config = SimpleNamespace(hc_count=4, hidden_size=8, rms_norm_eps=1e-6, hc_lowrank=5)
    residual = modeling("qwen4_exp").Qwen4ExpTextGatedResidual(config, use_combine=False)
    streams = torch.tensor(Draw(0).normal(5, 32))
    normed = randomised(torch, residual).hc_norm(streams)
    hidden = torch.nn.functional.silu(residual.input_mix_weight_down(normed) / 4)
    x, gates = (
        t.double().numpy().reshape(5, 4, 8) for t in (normed, residual.input_mix_weight_up(hidden))
    )
    assert_agree([mixing.hc_pre(x, gates, gated=True, scale=1 / 4)], [residual(streams)])
