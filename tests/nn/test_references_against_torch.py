"""Holds the NumPy references of norms, activations and image operators to outside oracles."""

from functools import partial

import numpy as np
import pytest

from anygpu._checks import images
from anygpu._checks.case import Draw
from anygpu._checks.cases import activations, convolution, norms

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def functional(torch):
    return torch.nn.functional


def agree(reference, oracle, *arrays, tolerance=1e-11):
    torch = pytest.importorskip("torch")
    arrays = [np.asarray(array, np.float64) for array in arrays]
    with torch.no_grad(), np.errstate(all="ignore"):
        wanted, got = oracle(*map(torch.from_numpy, arrays)).numpy(), reference(*arrays)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape) * 3


def test_norms(functional):
    x, weight, bias = normal(2, 6, 5), normal(5), normal(5)[::-1].copy()
    agree(norms.rms_norm, lambda x, w: functional.rms_norm(x, [5], w, 1e-5), x, weight)
    agree(norms.layer_norm, lambda x, *p: functional.layer_norm(x, [5], *p), x, weight, bias)
    agree(norms.layer_norm, lambda x, w: functional.layer_norm(x, [6, 5], w), x, normal(6, 5))
    agree(partial(norms.normalize, axis=1, eps=7), partial(functional.normalize, eps=7), x)
    agree(
        lambda x, *p: norms.group_norm(x, 3, *p),
        lambda x, *p: functional.group_norm(x, 3, *p),
        *(x, normal(6), normal(7)[:6]),
    )


def test_uneven_groups_are_each_a_norm_of_their_own(torch, functional):
    agree(
        lambda x: norms.group_norm(x, 3),
        lambda x: torch.cat([functional.group_norm(part, 1) for part in x.split(3, 1)], 1),
        normal(2, 7, 5),
    )


def apertus(torch):
    module = pytest.importorskip("transformers.activations").XIELUActivation(dtype=torch.float64)
    module.alpha_p.data.fill_(0.2)
    module.alpha_n.data.fill_(-1.0)
    return module


@pytest.mark.parametrize(("name", "variant"), activations.UNARY)
def test_unary(name, variant, torch, functional):
    special = {
        "leaky_relu": lambda x: functional.leaky_relu(x, 0.2),
        "elu": lambda x: functional.elu(x, 1.5),
        "gelu tanh,": partial(functional.gelu, approximate="tanh"),
        "gelu quick,": lambda x: x * torch.sigmoid(1.702 * x),
        "softplus options,": lambda x: functional.softplus(x, 0.5, 2),
        "xielu": lambda x: apertus(torch)(x),
        "log1p": lambda x: torch.log1p(x.clamp(min=-0.75)),
        "round halves away,": lambda x: x.sign() * torch.floor(x.abs() + 0.5),
        "heaviside": lambda x: torch.heaviside(x, x.new_tensor(0.25)),
        "clip": lambda x: x.clamp(-1, 2.5),
        "clip from below,": lambda x: x.clamp(min=0.5),
        "clip from above,": lambda x: x.clamp(max=0.5),
    }
    oracle = special.get(f"{name} {variant}".strip()) or getattr(functional, name, None)
    x = np.concatenate([np.arange(-150, 150, 0.25), normal(99) * 1e-4])
    agree(activations.UNARY[name, variant][1], oracle or getattr(torch, name), x)


def test_gates(torch, functional):
    x, up = normal(4, 6), normal(4, 7)[:, :6]
    for kind, activation in {
        "swiglu": functional.silu,
        "geglu": partial(functional.gelu, approximate="tanh"),
        "geglu_erf": functional.gelu,
        "geglu_quick": lambda x: x * torch.sigmoid(1.702 * x),
        "reglu": functional.relu,
    }.items():
        agree(partial(activations.gated, kind=kind), lambda x, u, f=activation: f(x) * u, x, up)
    glu = next(case for case in activations.CASES if case.operator == "glu")
    agree(glu.reference, functional.glu, normal(5, 38))


def test_clamped_gates_against_transformers(torch):
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    deepseek = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    x = normal(4, 6) * 3
    experts = gpt_oss.GptOssExperts(
        gpt_oss.GptOssConfig(hidden_size=2, intermediate_size=3, num_local_experts=1)
    )
    agree(
        lambda x: activations.gated(x[:, ::2], x[:, 1::2], "swiglu_oai", limit=7),
        experts._apply_gate,
        x,
    )
    config = deepseek.DeepseekV4Config(hidden_size=6, moe_intermediate_size=3)
    mlp = deepseek.DeepseekV4MLP(config)
    del mlp.gate_proj, mlp.up_proj, mlp.down_proj
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = lambda x: x[:, 3:], lambda x: x[:, :3], lambda x: x
    assert abs(x).max() > config.swiglu_limit
    agree(partial(activations.gated, swapped=True, limit=config.swiglu_limit), mlp, x)


def test_snake_against_transformers(torch):
    module = pytest.importorskip("transformers.models.dac.modeling_dac").Snake1d(3).double()
    alpha = abs(normal(3, 1))
    module.alpha.data[0] = torch.from_numpy(alpha)
    agree(lambda x: activations.snake(x, alpha), module, normal(2, 3, 9))


def test_timestep_embedding_against_transformers():
    """Qwen's vocoder has the embedding of diffusers, with sines first and one frequency fewer."""
    qwen = pytest.importorskip("transformers.models.qwen2_5_omni.modeling_qwen2_5_omni")
    agree(
        lambda t: np.roll(images.timestep_embedding(t, 17, 10000 ** (8 / 7))[:, :16], 8, 1),
        lambda t: qwen.SinusPositionEmbedding(16)(t, scale=1),
        abs(normal(5)),
        tolerance=1e-6,  # its frequencies are float32
    )


# Options that PyTorch lacks have tests of their own.
def beyond_torch(case):
    beyond = case.variant in ("wholly in padding", "nearest on every axis")
    return beyond or case.operator in ("fold", "unfold", "timestep_embedding")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "case",
    [c for c in convolution.CASES if isinstance(c.reference, partial) and not beyond_torch(c)],
    ids=lambda case: case.name,
)
def test_images(case, functional):
    oracle = partial(getattr(functional, case.operator), **case.reference.keywords)
    agree(case.reference, oracle, *case.inputs(Draw(case.seed)))


def test_columns(torch, functional):
    window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (3, 2)}
    agree(
        partial(images.unfold, **window), partial(functional.unfold, **window), normal(2, 3, 9, 8)
    )
    window["output_size"] = (9, 8)
    agree(partial(images.fold, **window), partial(functional.fold, **window), normal(2, 18, 15))
    agree(
        lambda x: images.fold(x, (19,), (5,), padding=1, stride=2),
        lambda x: functional.fold(x, (1, 19), (1, 5), padding=(0, 1), stride=2)[:, :, 0],
        normal(1, 15, 9),
    )
    for kernel in [(4,), (2, 3, 2)]:
        agree(
            lambda x, w: w.reshape(5, -1) @ images.unfold(x, w.shape[2:], padding=1),
            lambda x, w: getattr(functional, f"conv{w.ndim - 2}d")(x, w, padding=1).flatten(2),
            normal(2, 3, *[5] * len(kernel)),
            normal(5, 3, *kernel),
        )
    agree(
        lambda x, w: images.fold(w.reshape(3, -1).T @ x.reshape(1, 3, -1), (3, 4, 5), (2, 2, 2)),
        functional.conv_transpose3d,
        normal(1, 3, 2, 3, 4),
        normal(3, 2, 2, 2, 2),
    )


def test_what_torch_refuses(functional):
    x, lowest = normal(3, 9), float(np.finfo(np.float32).min)
    padded = {"kernel_size": (1,), "padding": 2}
    agree(partial(images.max_pool, **padded), lambda x: functional.pad(x, (2, 2), value=lowest), x)
    mean = partial(images.avg_pool, **padded, count_include_pad=False)
    agree(mean, lambda x: functional.pad(x, (2, 2)), x)
    agree(
        lambda x: images.interpolate(x, (7, 4, 16)),
        lambda x: functional.interpolate(x[:, None], (7, 4, 16))[:, 0],
        normal(2, 3, 9, 11),
    )
