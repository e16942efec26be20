"""Random models of the usual kinds, on every backend."""

import pytest
import torch
from compiling import compiled, launches, nmse, with_statistics
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.oracle


def normed(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = normed(3, 8, 3, 2), normed(8, 8, 3, groups=8)
        self.excite, self.project = nn.Conv2d(8, 8, 1), normed(8, 8, 1)
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5)
        )

    def forward(self, x):
        x = F.hardswish(self.stem(x))
        y = F.relu6(self.depthwise(x), inplace=True)
        y = y * F.hardsigmoid(self.excite(F.adaptive_avg_pool2d(y, 1)))
        return self.head(x + self.project(y)), y


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.up, self.flow = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(12, 2, 1)

    def forward(self, x):
        skip = F.silu(self.norm(self.down(x)))
        flow = self.flow(torch.cat([self.up(F.max_pool2d(skip, 2)), skip], 1))
        flow = F.interpolate(flow, scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
        return F.adaptive_avg_pool2d(F.grid_sample(x, flow, align_corners=False), (5, 7))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(20, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        x = self.layer(x, src_key_padding_mask=ids == 0)
        return x, x.argmax(-1)


@pytest.mark.parametrize("kind", [Mobile, UNet])
def test_images_match(kind, device):
    model, x = with_statistics(kind()), torch.randn(2, 3, 12, 16)
    assert nmse(compiled(model, device)(x), model(x)) < 1e-10


@pytest.mark.many_kernels
def test_tokens_match_at_any_length_and_attention_stays_whole(device):
    model = Tagger().eval()
    ours = compiled(model, device, dynamic=True)
    with torch.no_grad():
        for shape in [(2, 7), (3, 6)]:
            ids = torch.randint(1, 50, shape)
            ids[0, -2:] = 0
            assert nmse(ours(ids), model(ids)) < 1e-10
        assert "DenseAttention" in launches(ours, ids)


def test_fast_precision_rounds_the_products_alone(device):
    model = nn.Sequential(
        normed(3, 8, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(48, 16), nn.Softmax(-1)
    )
    model, x = with_statistics(model), torch.randn(2, 3, 6, 8)
    assert 1e-10 < nmse(compiled(model, device, precision="fast")(x), model(x)) < 1e-5


@pytest.mark.many_kernels
def test_other_batches_and_layouts_give_pytorchs_values_and_strides(device):
    model = with_statistics(Mobile()).to(memory_format=torch.channels_last)
    ours = compiled(model, device, dynamic=True)
    for batch, side in [(2, 12), (4, 8)]:
        x = torch.randn(batch, 3, side, 16).to(memory_format=torch.channels_last)
        got, wanted = ours(x), model(x)
        assert nmse(got, wanted) < 1e-10
        assert got[-1].stride() == wanted[-1].stride()


@pytest.mark.parametrize("bias", [False, True])
def test_projections_of_one_input_are_one_product(bias):
    layers, x = [nn.Linear(16, n, bias) for n in (16, 16, 32)], torch.randn(2, 9, 16)

    def attend(x):
        heads = [layer(x).view(2, 9, 2, -1).transpose(1, 2) for layer in layers]
        return F.scaled_dot_product_attention(*heads)

    ours = compiled(attend)
    assert nmse(ours(x), attend(x)) < 1e-10
    assert launches(ours, x).count("Matmul") == 1


@pytest.mark.many_kernels
def test_norm_activation_and_residual_join_the_convolution(device):
    first, second = with_statistics(normed(8, 8, 3)), with_statistics(normed(8, 8, 1))
    x = torch.randn(1, 8, 6, 6).to(memory_format=torch.channels_last)

    def block(x):
        x = (first(x) + x).relu()
        return (second(x) + x).relu()

    operators = launches(compiled(block, device), x)
    ends = ["Elementwise"] if device.capabilities.simd_registers else []  # a CPU's layout
    assert operators == [*ends, "Convolution", "Convolution", *ends]
