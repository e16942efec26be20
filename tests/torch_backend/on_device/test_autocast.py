"""`torch.autocast` on the device."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from anygpu.torch._device import mixed_convolution

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def test_autocast_does_not_reach_inside_an_operator():
    x = X[:, :3].to("anygpu")
    with torch.autocast("anygpu", torch.bfloat16):
        for _ in range(4):
            assert_close(torch.matrix_exp(x).cpu(), torch.matrix_exp(X[:, :3]))
        assert (x @ x).dtype == torch.bfloat16


def test_it_casts_for_the_operators_that_cuda_does():
    def casts(name, device):
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device}")

    names = torch._C._dispatch_get_all_op_names()
    # Other libraries add their own, and named tensors are gone from later releases.
    names = [name for name in names if re.match(r"aten::(?!.*(imname|\.names))", name)]
    names = [name for name in names if casts(name, "CUDA")]
    parts_of_others = "cudnn", "_thnn", "flash", "deprecated"
    missing = [name for name in names if not casts(name, "PrivateUse1")]
    assert len(names) > 100
    assert [name for name in missing if not any(part in name for part in parts_of_others)] == []


def derivatives(layer, x):
    with torch.autocast("anygpu", x.dtype):
        result = layer(x)
    sources = [each for each in (x, *layer.parameters()) if each.requires_grad]
    first = torch.autograd.grad(result, sources, result.detach(), retain_graph=True)
    (slope,) = torch.autograd.grad(result, x, result, create_graph=True)
    second = torch.autograd.grad(slope, sources, slope.detach())
    return result, first, [each.to(x.dtype) for each in second]  # its terms are added in either


@pytest.mark.parametrize(
    ("layer", "dtype", "frozen"),
    [
        (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), torch.float16, False),
        (lambda: nn.Conv1d(4, 2, 2, dilation=2, bias=False), torch.bfloat16, True),
    ],
)
def test_a_convolution_that_casts_its_own_weights_equals_its_parts(
    layer, dtype, frozen, monkeypatch
):
    layer = layer().to("anygpu").requires_grad_(not frozen)
    x = torch.randn(2, 4, *[5] * len(layer.kernel_size)).to("anygpu", dtype).requires_grad_()
    found = [derivatives(layer, x) for _ in range(3)]  # the third call is fused
    monkeypatch.setattr(mixed_convolution, "_is_plain", lambda x: False)
    wanted = derivatives(layer, x)
    assert [each[0].grad_fn.name() for each in (found[0], wanted)] == [
        "_ConvolutionBackward",
        "ConvolutionBackward0",
    ]
    assert_close(found, [wanted] * 3)


def test_a_convolution_shows_its_parts_to_pytorchs_tools():
    layer, x = nn.Conv1d(3, 2, 1).to("anygpu"), X[None].to("anygpu", torch.float16)
    with torch.autocast("anygpu"):
        wanted = layer(x)
        with FlopCounterMode(display=False) as counter:
            layer(x)
        assert_close(torch.func.vjp(layer, x)[0], wanted)
        assert_close(torch.compile(layer, backend="anygpu", fullgraph=True)(x), wanted)
        with pytest.raises(RuntimeError, match="should be the same"):
            copy.deepcopy(layer).cpu()(x)
    assert counter.get_total_flops() == 2 * wanted.numel() * 3
