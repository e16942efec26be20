"""Calls of every mapped operator. Each row runs as one graph, and its results must be PyTorch's."""

import itertools

import torch
from torch.nn import functional as F

aten = torch.ops.aten
ROWS = {}


def row(name, function, *inputs):
    assert name not in ROWS
    ROWS[name] = function, inputs


_generator = torch.Generator().manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator, dtype=dtype)


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def called(names, *arguments):
    return [getattr(torch, name)(*arguments) for name in names.split()]


X, Y, CUBE = normal(5, 6), normal(6), normal(3, 4, 5)
WHOLE, DIVISORS = integers(-9, 9, 5, 6), torch.tensor([-4, -3, -1, 2, 3, 7])
ODD = torch.tensor([0.0, -0.0, 0.5, -2.5, 3.5, torch.inf, -torch.inf, torch.nan])
IMAGE, VOLUME = normal(2, 4, 7, 9), normal(1, 2, 4, 5, 6)

row(
    "functions",
    lambda x: [
        *called("abs asinh atan cos cosh erf erfc exp exp2 expm1 neg reciprocal sin sinh tan", x),
        *called("acos asin atanh erfinv", x / 4),
        *called("acosh lgamma log log10 log1p log2 rsqrt sqrt", x.abs() + 1),
    ],
    X,
)
row(
    "odd values",
    lambda x: called("ceil floor round trunc sign isinf isnan relu tanh sigmoid logical_not", x),
    ODD,
)
row("functions of integers", lambda i: called("abs neg sign floor relu sin sigmoid", i), WHOLE)
row(
    "activations",
    lambda x: [
        *(f(x) for f in (F.gelu, F.silu, F.hardswish, F.hardsigmoid, F.relu6, F.selu, F.mish)),
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x, 0.3),
        F.elu(x, 0.7),
        F.softplus(x, 2, 1),
        F.hardtanh(x),
    ],
    X * 3,
)
row(
    "arithmetic",
    lambda x, y: [
        *called("add sub mul div atan2 hypot maximum minimum copysign fmod remainder", x, y),
        *(
            getattr(aten, n).Scalar(x, -1.5)
            for n in ["add", "sub", "mul", "div", "copysign", "fmod", "remainder"]
        ),
        torch.add(x, y, alpha=3),
        torch.sub(x, 2, alpha=3),
        aten.div.Scalar_mode(x, 0.3, rounding_mode="floor"),
        torch.div(x, y, rounding_mode="trunc"),
        *(x.abs() ** exponent for exponent in (2, 3, 0.5, -0.5, -2, 1.7, y)),
        2**x,
        1 - x,
    ],
    X,
    Y,
)
row(
    "integer arithmetic",
    lambda i, j: [
        *called("add mul div fmod remainder floor_divide bitwise_and bitwise_or bitwise_xor", i, j),
        *(i & 5, i | 5, i ^ 5, ~i, i**2, i**5, i * 0.5, i.int() + j, i.to(torch.uint8) + 200),
        torch.div(i, j, rounding_mode="trunc"),
    ],
    WHOLE,
    DIVISORS,
)
row(
    "comparisons",
    lambda i, j, x: [
        *called("eq ne lt le gt ge logical_and logical_or logical_xor", i, j),
        *called("eq ne lt le gt ge", i, 2),
        *(i < 2.5, i > x, ~(x > 0), (x > 0) + (i > 0), (x > 0) * (i > 0), (x > 0) * 3),
        *(torch.where(x > 0, x, i), torch.where(x > 0, 1, 0), x.masked_fill(i > 0, -torch.inf)),
        *(x.clamp(-0.5), x.clamp(max=0.5), i.clamp(-1.5, 2), x.clamp(i, i + 1), x.clamp(1, -1)),
    ],
    WHOLE,
    DIVISORS,
    X,
)
row(
    "conversions",
    lambda x, h: [
        *(x.to(dtype) for dtype in (torch.bool, torch.int32, torch.float16, torch.bfloat16)),
        *(h * 1e5 * 1e-3, h + x, h * x[0, 0], h.bfloat16() * 2, h.sum(), h.softmax(1)),
        torch.ops.prims.convert_element_type(x, torch.int8),
        aten.copy(h, x[0]),
    ],
    X * 3,
    (X / 8).half(),
)
row(
    "views",
    lambda x: [
        view + 1
        for view in (
            *(x.permute(2, 0, 1).reshape(-1, 4), x.mT.contiguous(), aten.alias(x), x.flip(0, -1)),
            *(x[:, 1::2, -3:], x[-1], x[:, 9:], x[..., None, :].expand(2, -1, -1, 3, -1)),
            *(x[:1, :, :1].squeeze(), x.squeeze(1), x.diagonal(1, 2, 0), x.unfold(-1, 2, 2)),
            *(
                *x.split([1, 0, 3], 1),
                *x.chunk(2, -1),
                x.repeat(2, 1, 2, 1),
                x.roll(2, 1),
                x.tril(),
            ),
            aten._unsafe_view(x, (12, 5)),
        )
    ],
    CUBE,
)
row(
    "joining and padding",
    lambda x, i: [
        *(torch.cat([x, x * 2], dim) for dim in (0, 1, -1)),
        torch.cat([torch.empty(0), x, i]),
        torch.stack([x, x], 2),
        *(F.pad(x, widths, value=1.5) for widths in ((1, 2), (-1, 2, 3, -2), (0, 0, 0, 0, 1, 0))),
        *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        x.slice_scatter(x[:, :2], 1, 1, None, 2),
        F.pixel_shuffle(x, 2),
    ],
    last(IMAGE),
    integers(0, 5, 1, 4, 7, 9),
)
row(
    "indexing",
    lambda x, i, order: [
        *(x[i], x[:, i], x[i, :, i - 3], x[i[:, :1], i], x.index_select(2, i[0])),
        *(F.embedding(i, x[0], padding_idx=1), x[0].gather(1, i), x.index_put((order,), x * 2)),
        x.index_put((i, i), x[0, 0], accumulate=True),
        x.index_put((x[..., 0] > 0,), torch.tensor(7.0)),
        *(x[0].scatter(0, order[:, None], x[1]), x[0].scatter(1, i, 2.5)),
        x[0].scatter_add(1, i, x[1]),
        x[0].scatter_reduce(1, i, x[1], "amax", include_self=False),
        x[0].scatter_reduce(1, i, x[1], "mean"),
    ],
    CUBE,
    integers(0, 3, 2, 4),
    torch.tensor([2, 0, 1]),
)
row(
    "reductions",
    lambda x: [
        *called("sum mean prod amax amin max min argmax argmin var", x),
        *called("sum mean prod amax argmin", x, 1, True),
        *(x.sum((0, -1)), (x > 0).sum(1), x.sum(0, dtype=torch.int32), x[:0].sum(0)),
        *(*x.max(1), *x.min(-1, True), (x > 2).any(), (x > 1).any(1), (x > 1).any((0, 2), True)),
        *(
            aten.any.dims(x, []),
            (x > -1).all(1),
            x.var(1, correction=0),
            *torch.var_mean(x, (0, 2)),
        ),
        *(torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, torch.inf, -torch.inf)),
    ],
    CUBE,
)
row(
    "along an axis",
    lambda x: [
        *(x.cumsum(1), (x > 0).cumsum(-1), x.cumprod(0), x.softmax(1), x.log_softmax(-1)),
        *(*x.sort(), *x.round().sort(dim=1, descending=True, stable=True)),
        *(*x.topk(2), *x.topk(3, 1, largest=False)),
    ],
    CUBE,
)
row(
    "no dimensions",
    lambda x: [
        x.sum(0),
        x.cumsum(0),
        x.softmax(0),
        *x.max(0),
        *x.sort(),
        x.flip(0),
        x.squeeze(0) * 2,
    ],
    torch.tensor(1.5),
)
row(
    "products",
    lambda a, b, c: [
        *(a @ b, a[0] @ b[:, 0], a[0].mm(b), a.bmm(a.mT), F.linear(a, b.T), F.linear(a, b.T, c)),
        *(torch.addmm(c, a[0], b), torch.addmm(c, a[0], b, beta=2, alpha=-3)),
        torch.addmm(c * torch.nan, a[0], b, beta=0),
        torch.einsum("bij,jk->bki", a, b),
    ],
    normal(2, 9, 5),
    normal(5, 8),
    normal(8),
)
row(
    "convolutions",
    lambda x, w, b, volume: [
        F.conv2d(x, w, b, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
        F.conv2d(last(x), w[:, :2], None, padding="same", groups=2),
        F.conv2d(x[0], w[:4, :1], b[:4], groups=4),
        F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, 1),
        F.conv3d(volume, w[:, :2, None], b),
        F.conv_transpose2d(x, w[:4, :3], b, 2, 1, (1, 0), groups=2),
        F.conv_transpose1d(x[:, :, 0], w[:4, :, 0], dilation=2),
    ],
    IMAGE,
    normal(6, 4, 3, 3),
    normal(6),
    VOLUME,
)
attend = F.scaled_dot_product_attention
row(
    "attention",
    lambda q, k, v, mask: [
        attend(q, k, v),
        attend(q, k, v, is_causal=True, scale=0.2),
        attend(q, k, v, mask > 0.5),
        attend(q[0], k[0, :1], v[0, :1, :, :5], mask),
        attend(q, k[:, :2], v[:, :2], enable_gqa=True),
    ],
    normal(2, 4, 5, 8),
    normal(2, 4, 7, 8),
    normal(2, 4, 7, 8),
    normal(5, 7),
)
row(
    "norms",
    lambda x, w, b: [
        *(F.layer_norm(x, (9,)), F.layer_norm(x, (7, 9), x[0, 0], x[0, 1], 0.1)),
        *(F.rms_norm(x, (9,), x[0, 0, 0]), F.rms_norm(x, (7, 9), eps=0.5)),
        *(F.group_norm(x, 2, w, b), F.group_norm(last(x), 4), F.instance_norm(x, weight=w)),
        *(F.batch_norm(x, b, w.abs(), w, b), F.batch_norm(x[..., 0, 0], b, w.abs())),
        F.normalize(x),
    ],
    IMAGE,
    normal(4),
    normal(4),
)
row(
    "pooling",
    lambda x, volume: [
        *(F.max_pool2d(x, 2), F.max_pool2d(last(x), (3, 2), 2, 1, (1, 2), ceil_mode=True)),
        *(F.avg_pool2d(x[0], 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False)),
        *(F.max_pool1d(x[0], 2), F.avg_pool1d(x[0], 3), F.adaptive_avg_pool1d(x[0], 4)),
        *(F.max_pool3d(volume, 2), F.avg_pool3d(volume, (2, 3, 3), 1, 1)),
        *(F.adaptive_avg_pool2d(last(x), 1), aten._adaptive_avg_pool2d(x[0], (3, 4))),
        *(F.adaptive_max_pool2d(last(x), 1), F.adaptive_max_pool2d(x[0], (3, 4))),
        *(F.adaptive_max_pool1d(x[0], 2), F.adaptive_max_pool3d(volume, (3, None, 2))),
        *(
            F.adaptive_avg_pool3d(volume, (3, None, 2)),
            aten._adaptive_avg_pool3d(volume, (2, 1, 3)),
        ),
    ],
    IMAGE,
    VOLUME,
)
row(
    "resizing",
    lambda x, volume: [
        *(
            F.interpolate(each, scale_factor=1.7, mode=mode)
            for each, mode in itertools.product((x[0], x, volume), ("nearest", "nearest-exact"))
        ),
        F.interpolate(x[0], 13, mode="linear"),
        F.interpolate(volume, (3, 7, 7), mode="trilinear", align_corners=True),
        *(
            F.interpolate(x, mode=mode, **options)
            for mode in ("bilinear", "bicubic")
            for options in (
                {"scale_factor": (2, 1.3)},
                {"size": (12, 5), "align_corners": True},
                {"size": (3, 4), "antialias": True},
            )
        ),
    ],
    IMAGE,
    VOLUME,
)
row(
    "grid_sample",
    lambda x, grid, volume, places: [
        *(
            F.grid_sample(x, grid, mode, padding, corners)
            for mode in ("bilinear", "nearest", "bicubic")
            for padding, corners in (("zeros", False), ("border", True), ("reflection", False))
        ),
        F.grid_sample(last(x), grid, "bicubic", "reflection", True),
        F.grid_sample(volume, places, align_corners=False),
    ],
    IMAGE,
    normal(2, 5, 3, 2),
    VOLUME,
    normal(1, 2, 3, 4, 3),
)
row(
    "further arithmetic",
    lambda x, y, i: [
        *called("logaddexp nextafter clamp_min clamp_max", x, y),
        *(x.sinc(), x.signbit(), x.clamp_min(0.5), x.clamp_max(0.5), aten._conj_physical(x)),
        *(
            torch.special.ndtri(x.sigmoid()),
            torch.special.log_ndtr(x),
            x.lerp(y, 0.7),
            x.lerp(y, x),
        ),
        *(x.addcmul(x, y, value=2), x.addcdiv(x, y), x.masked_fill(i > 0, y[0])),
        *(i << 3, i >> 1, i << i.abs(), i >> i.abs()),
        *called("bitwise_left_shift bitwise_right_shift", i, i.abs()),
    ],
    X,
    Y,
    WHOLE,
)
row(
    "slices by index",
    lambda x, i: [
        x.index_add(1, i, x[:, :3], alpha=2),
        x.index_copy(2, i[1:], x[..., :2] + 1),
        x.index_reduce(0, i, x * 2, "amax", include_self=False),
        aten.embedding_dense_backward(x[0, :3], i, 4, 0, True),
    ],
    CUBE,
    torch.tensor([2, 0, 2]),
)
row(
    "further results",
    lambda x, volume: [
        *F.max_pool2d(x.round(), 3, 2, 1, return_indices=True),
        *F.max_pool3d(volume.log(), 2, return_indices=True),
        *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        *aten.native_layer_norm(x, (7, 9), None, None, 1e-5),
        *aten.native_group_norm(x, None, None, 2, 4, 63, 2, 1e-5),
        F.avg_pool2d(x, 3, 2, 1, divisor_override=5),
        F.conv_transpose3d(volume, x.reshape(2, 2, 2, 7, 9)[..., :3, :2], None, 2, 1),
    ],
    IMAGE,
    VOLUME,
)


def gradient(function, x):
    return torch.func.grad(lambda x: function(x).square().sum() / 10)(x)


row(
    "gradients of layers",
    lambda x, w, volume: [
        gradient(lambda x: F.conv2d(x, w, None, 2, 1), x),
        gradient(lambda w: F.conv2d(x, w[:, :2], None, 2, 1, (1, 2), 2), w),
        gradient(lambda x: F.conv_transpose2d(x, w[:4], None, 2, 1, 1), x),
        *(gradient(lambda x, f=f: f(x, 3, 2, 1), x) for f in (F.max_pool2d, F.avg_pool2d)),
        *(gradient(lambda x, f=f: f(x, 2), volume) for f in (F.max_pool3d, F.avg_pool3d)),
        gradient(lambda x: F.adaptive_max_pool2d(x, 3), x),
        gradient(lambda x: F.adaptive_max_pool3d(x, 3), volume),
        gradient(lambda x: aten._adaptive_avg_pool2d(x, (3, 4)), x),
        gradient(lambda x: aten._adaptive_avg_pool3d(x, (3, 4, 4)), volume),
    ],
    IMAGE,
    normal(6, 4, 3, 3) / 4,
    VOLUME,
)


def resized_both_ways(name, x, *corners):
    sizes = [n + 2 for n in x.shape[2:]]
    y = getattr(aten, name).default(x, sizes, *corners)
    return y, getattr(aten, f"{name}_backward").default(y, sizes, x.shape, *corners)


row(
    "gradients of resizing",
    lambda x, volume: [
        *resized_both_ways("upsample_linear1d", x[0], True),
        *resized_both_ways("upsample_trilinear3d", volume, False),
        *(
            result
            for mode in ("bilinear", "bicubic")
            for name in (f"upsample_{mode}2d", f"_upsample_{mode}2d_aa")
            for result in resized_both_ways(name, x, False)
        ),
        *(
            result
            for n, each in enumerate((x[0], x, volume), 1)
            for name in (f"upsample_nearest{n}d", f"_upsample_nearest_exact{n}d")
            for result in resized_both_ways(name, each)
        ),
    ],
    IMAGE,
    VOLUME,
)
row(
    "empty results",
    lambda x, y, nowhere, image: [
        *(x.softmax(1), x.log_softmax(1), x.log_softmax(0), x.sort(1).values, x.sum(1)),
        *(y.gather(0, nowhere), F.adaptive_avg_pool2d(image, (0, 2))),
    ],
    *(normal(3, 0), Y, integers(0, 1, 2, 0), IMAGE),
)
