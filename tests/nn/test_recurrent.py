"""Recurrent layers carry their state from call to call, and they and the mixers check arguments."""

import numpy as np
import pytest

import anygpu as ag
from anygpu import nn
from anygpu._checks.case import Draw
from anygpu._checks.cases.recurrent import delta_inputs, rwkv_inputs, ssm_inputs

pytestmark = pytest.mark.many_kernels

TOKENS = 7


def placed(inputs, device):
    return [ag.asarray(values, device=device) for values in inputs(Draw(0))]


def ssm_scan(device):
    state, x, dt, a, b, c = placed(ssm_inputs(2, TOKENS, 4, 3, 2, 16), device)
    return state, lambda t, s, k=1: nn.ssm_scan(s, x[:, t], dt[:, t], a, b[:, t], c[:, t], None, k)


def gated_delta_net(device):
    *inputs, state = placed(delta_inputs(2, TOKENS, 4, 3, 2, 16), device)
    return state, lambda t, s, k=1: nn.gated_delta_net(*(x[:, t] for x in inputs), s, k)


def flat(layer, roles):
    def prepare(device):
        *inputs, state = placed(rwkv_inputs(roles, 2, TOKENS, 3, 7), device)

        def call(t, state):
            parts = (
                x if role == "u" else x.reshape(2, TOKENS, 3, 7)[:, t].reshape(-1, 3, 7)
                for role, x in zip(roles, inputs, strict=True)
            )
            y, state = layer(*parts, state)
            return y.reshape(2, -1, 21), state[None]

        return state, call

    return pytest.param(prepare, id=layer.__name__)


FLAT = [flat(nn.wkv6, "kvruw"), flat(nn.gated_linear_attn, "kvqw"), flat(nn.wkv7, "rwkvab")]


@pytest.mark.parametrize("prepare", [ssm_scan, gated_delta_net, *FLAT])
def test_one_call_equals_two_chained_calls(device, prepare):
    state, call = prepare(device)
    whole, final = call(slice(None), state)
    for cut in (0, 1, 4, TOKENS):
        first, middle = call(slice(cut), state)
        second, last = call(slice(cut, None), middle[0])
        np.testing.assert_allclose(ag.concat([first, second], 1), whole, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(last, final, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("prepare", [ssm_scan, gated_delta_net])
def test_a_snapshot_undoes_tokens(device, prepare):
    state, call = prepare(device)
    _, snapshots = call(slice(None), state, TOKENS + 2)
    for undone, snapshot in enumerate(snapshots):
        _, earlier = call(slice(max(0, TOKENS - undone)), state)
        np.testing.assert_allclose(snapshot, earlier[0], rtol=1e-5, atol=1e-5)


def test_a_recorded_step_advances_a_state_in_place(device):
    state, call = gated_delta_net(device)
    wanted, held = state, state.copy()

    @ag.jit
    def step():
        y, states = call(slice(1), held)
        held[...] = states[0]
        return y

    for _ in range(3):
        y, (wanted,) = call(slice(1), wanted)
        np.testing.assert_array_equal(step(), y)
    np.testing.assert_array_equal(held, wanted)


def test_a_convolution_continues_from_its_last_inputs(device):
    x, weight = placed(lambda d: (d.normal(2, 20, 43), d.normal(20, 4)), device)
    parts = nn.ssm_conv(x[..., :4], weight), nn.ssm_conv(x[..., 1:], weight)
    np.testing.assert_allclose(ag.concat(parts, 1), nn.ssm_conv(x, weight), rtol=1e-5, atol=1e-5)


def test_an_id_outside_the_pool_is_reported(device):
    arguments = placed(ssm_inputs(2, 1, 4, 3, 2, 16), device)
    with pytest.raises(IndexError):
        np.asarray(nn.ssm_scan(*arguments, [0, 2])[0])


def ones(*shapes):
    return [ag.ones(shape, ag.float32, device="cpu") for shape in shapes]


SSM = (1, 4, 3, 8), (1, 2, 4, 3), (1, 2, 4), (4, 1)
DELTA = (1, 2, 2, 8), (1, 2, 2, 8), (1, 2, 4, 8)


@pytest.mark.parametrize(
    ("layer", "shapes", "options", "text"),
    [
        (nn.ssm_scan, [*SSM, (1, 2, 3, 8), (1, 2, 3, 8)], {}, "4 heads cannot share 3"),
        (nn.ssm_scan, [*SSM, (1, 2, 2, 8), (1, 2, 2, 9)], {}, r"c has shape \(1, 2, 2, 9\).*N=8"),
        (nn.ssm_scan, [*SSM, (1, 2, 2, 8), (1, 2, 2, 8)], {"snapshots": 0}, "snapshots is 0"),
        (nn.ssm_scan, [*SSM, (1, 2, 2, 8), (1, 2, 2, 8)], {"ids": [0, 0]}, "ids has shape"),
        (nn.gated_delta_net, [*DELTA, (1, 2, 4, 2), (1, 2, 4, 1), (1, 4, 8, 8)], {}, "1 or 8"),
        (nn.gated_delta_net, [*DELTA, (1, 2, 4, 1), (1, 2, 4), (1, 4, 8, 8)], {}, "beta has"),
        (nn.wkv7, [*[(5, 2, 8)] * 6, (2, 2, 8, 8)], {}, "5 tokens do not make 2"),
        (nn.gated_linear_attn, [*[(1, 1, 1025)] * 4, (1, 1, 1025, 1025)], {}, "1025 keys"),
        (nn.ssm_conv, [(1, 6, 2), (6, 4)], {}, r"weight \(6, 4\)"),
        (nn.hc_pre, [(2, 4, 8), (2, 4)], {"gated": True}, "weight has shape"),
        (nn.hc_comb, [(2, 23), (3,), (23,)], {}, r"mix \(2, 23\)"),
        (nn.hc_comb, [(2, 24), (3,), (24,)], {"iterations": 0}, "iterations"),
        (nn.hc_post, [(2, 8), (2, 9, 8), (2, 9)], {}, "1 to 8 streams, not 9"),
        (nn.fwht, [(2, 12)], {}, r"\(2, 12\) is not a power of two"),
    ],
)
def test_refusals(layer, shapes, options, text):
    with pytest.raises(ValueError, match=f"{layer.__name__}.*{text}"):
        layer(*ones(*shapes), **options)


def test_dtypes_and_devices_are_checked():
    x, weight = ones((1, 6, 5), (6, 4))
    with pytest.raises(TypeError, match="ssm_conv: x is int32"):
        nn.ssm_conv(x.astype(ag.int32), weight)
    with pytest.raises(ValueError, match="ssm_conv got arrays on"):
        nn.ssm_conv(x, weight.to_device("cpu+floor"))
