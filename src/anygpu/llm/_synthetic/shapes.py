"""The sizes of well-known models, and the tensors and settings that follow from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MIXES = ("Q4_K_M", "MXFP4_MOE")  # the second has MXFP4 experts, and Q8_0 for the rest
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
_TAPS, _ATTENTION_PERIOD = 4, 4  # of Qwen3.5


@dataclass(frozen=True)
class Shape:
    """A model's sizes. Derive others with `dataclasses.replace`."""

    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    types: str | Sequence[str] = "Q4_K_M"
    experts: int = 0
    experts_used: int = 0
    context: int = 32768
    rope_base: float = 500_000.0
    window: int = 128  # of gpt-oss
    delta_heads: int = 32  # of Qwen3.5, which has half as many for keys
    delta_size: int = 128


SHAPES = {
    "tiny": Shape("llama", 2, 256, 512, 4, 2, 64, 512, types=TYPES, context=2048),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True, types="Q8_0"),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-30b-a3b": Shape(
        "qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8
    ),
    "qwen3.5-4b": Shape("qwen35", 32, 2560, 9216, 16, 4, 256, 248320, tied=True, rope_base=1e7),
    "qwen3.5-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, rope_base=1e7),
    "gpt-oss-20b": Shape(
        *("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088),
        types="MXFP4_MOE",
        experts=32,
        experts_used=4,
        context=131072,
        rope_base=150_000.0,
    ),
}


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    finer: bool = False  # whether the Q4_K_M mix gives it more bits
    mean: float | None = None  # of one that is no matrix, and so stays float32


def _norm(name: str, size: int) -> Slot:
    return Slot(f"{name}.weight", (size,), mean=1.0)


def _linear(model: Shape, name: str, *shape: int, finer: bool = False) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", shape, finer)
    if model.architecture == "gpt-oss":
        yield Slot(f"{name}.bias", shape[:-1], mean=0.0)


def _attention(model: Shape, finer: bool) -> Iterator[Slot]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    gated = model.architecture == "qwen35"
    yield from _linear(model, "attn_q", queries * (1 + gated), model.width)
    yield from _linear(model, "attn_k", keys, model.width)
    yield from _linear(model, "attn_v", keys, model.width, finer=finer)
    yield from _linear(model, "attn_output", model.width, queries)
    if model.architecture.startswith("qwen3"):
        yield from (_norm(name, model.head_size) for name in ("attn_q_norm", "attn_k_norm"))
    if model.architecture == "gpt-oss":
        yield Slot("attn_sinks.weight", (model.heads,), mean=1.0)


def _delta_net(model: Shape, finer: bool) -> Iterator[Slot]:
    heads, values = model.delta_heads, model.delta_heads * model.delta_size
    yield from _linear(model, "attn_qkv", 2 * values, model.width, finer=finer)
    yield from _linear(model, "attn_gate", values, model.width)
    yield from _linear(model, "ssm_alpha", heads, model.width)
    yield from _linear(model, "ssm_beta", heads, model.width)
    yield Slot("ssm_conv1d.weight", (2 * values, _TAPS), mean=0.3)
    yield Slot("ssm_dt.bias", (heads,), mean=-3.0)
    yield Slot("ssm_a", (heads,), mean=-1.0)
    yield _norm("ssm_norm", model.delta_size)
    yield from _linear(model, "ssm_out", model.width, values)


def _layer(model: Shape, layer: int) -> Iterator[Slot]:
    width, hidden, eighth = model.width, model.hidden, model.layers // 8
    finer = layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2
    recurrent = model.architecture == "qwen35" and (layer + 1) % _ATTENTION_PERIOD
    stack, suffix = ((model.experts,), "_exps") if model.experts else ((), "")
    yield _norm("attn_norm", width)
    yield from (_delta_net if recurrent else _attention)(model, finer)
    if model.experts:
        yield from _linear(model, "ffn_gate_inp", model.experts, width)
    renamed = model.architecture in ("qwen35", "gpt-oss")
    yield _norm("post_attention_norm" if renamed else "ffn_norm", width)
    yield from _linear(model, f"ffn_gate{suffix}", *stack, hidden, width)
    yield from _linear(model, f"ffn_up{suffix}", *stack, hidden, width)
    yield from _linear(model, f"ffn_down{suffix}", *stack, width, hidden, finer=finer)


def slots(model: Shape) -> Iterator[Slot]:
    yield Slot("token_embd.weight", (model.vocabulary, model.width), model.tied)
    for layer in range(model.layers):
        yield from (s._replace(name=f"blk.{layer}.{s.name}") for s in _layer(model, layer))
    yield _norm("output_norm", model.width)
    if not model.tied:
        yield Slot("output.weight", (model.vocabulary, model.width), True)


def own_settings(model: Shape) -> dict[str, Any]:
    """Those that not every architecture has."""
    if model.architecture == "gpt-oss":
        return {
            "attention.sliding_window": model.window,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": model.context // 32,
        }
    if model.architecture == "qwen35":
        pairs = model.head_size // 8
        return {
            "ssm.conv_kernel": _TAPS,
            "ssm.state_size": model.delta_size,
            "ssm.group_count": model.delta_heads // 2,
            "ssm.time_step_rank": model.delta_heads,
            "ssm.inner_size": model.delta_heads * model.delta_size,
            "full_attention_interval": _ATTENTION_PERIOD,
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [(pairs + i) // 3 for i in (2, 1, 0)] + [0],
        }
    return {"rope.dimension_count": model.head_size}
