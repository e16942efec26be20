"""Llama 1 to 3, and the models built like it: Mistral, SmolLM2, TinyLlama."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from anygpu import Array, nn
from anygpu.llm._engine.network import Batch, PagedState, Precision
from anygpu.llm._errors import ModelError
from anygpu.llm._families.rotary import rotary_frequencies
from anygpu.llm._files import Checkpoint, Settings
from anygpu.llm._weights import Weights


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    window: int | None

    @classmethod
    def read(cls, settings: Settings) -> Config:
        size = settings.size
        width = size("{arch}.embedding_length", "hidden_size")
        heads = size("{arch}.attention.head_count", "num_attention_heads")
        kv_heads = size("{arch}.attention.head_count_kv", "num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise ModelError(f"{settings.origin}: {heads} heads cannot share {kv_heads} keys")
        if (activation := settings.text("hidden_act", default="silu")) not in ("silu", "swish"):
            raise ModelError(f"{settings.origin}: the activation '{activation}' is not supported")
        if settings.get("llama.expert_count"):
            raise ModelError(f"{settings.origin}: mixtures of experts are not supported")
        windowed = settings.get("model_type") == "mistral" and "sliding_window" in settings
        return cls(
            layers=size("{arch}.block_count", "num_hidden_layers"),
            width=width,
            hidden=size("{arch}.feed_forward_length", "intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size("{arch}.attention.key_length", "head_dim", default=width // heads),
            eps=settings.number("{arch}.attention.layer_norm_rms_epsilon", "rms_norm_eps"),
            window=size("sliding_window") if windowed else None,
        )


class Block(Protocol):
    """What `Llama` asks of a layer. Families that differ only there subclass it."""

    def attention(
        self, x: Array, batch: Batch, rotation: nn.Rotation, cache: nn.KVCache
    ) -> Array: ...

    def feed_forward(self, x: Array) -> Array: ...


class SwiGLU:
    def __init__(self, name: str, config: Config, weights: Weights, precision: Precision) -> None:
        width, hidden = config.width, config.hidden
        self.gate = weights.linear(f"{name}.ffn_gate", (hidden, width), precision)
        self.up = weights.linear(f"{name}.ffn_up", (hidden, width), precision)
        self.down = weights.linear(f"{name}.ffn_down", (width, hidden), precision)

    def __call__(self, h: Array) -> Array:
        return self.down(nn.silu(self.gate(h)) * self.up(h))


class Layer:
    def __init__(self, name: str, config: Config, weights: Weights, precision: Precision) -> None:
        self.config, self.precision = config, precision
        width, size = config.width, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        self.attention_norm = weights.vector(f"{name}.attn_norm.weight", width)
        self.q = weights.linear(f"{name}.attn_q", (queries, width), precision, rotary_head=size)
        self.k = weights.linear(f"{name}.attn_k", (keys, width), precision, rotary_head=size)
        self.v = weights.linear(f"{name}.attn_v", (keys, width), precision)
        self.output = weights.linear(f"{name}.attn_output", (width, queries), precision)
        self.feed_forward_norm = weights.vector(f"{name}.ffn_norm.weight", width)
        self.mlp = SwiGLU(name, config, weights, precision)

    def attention(self, x: Array, batch: Batch, rotation: nn.Rotation, cache: nn.KVCache) -> Array:
        h = nn.rms_norm(x, self.attention_norm, eps=self.config.eps)
        by_head = (len(x), -1, self.config.head_size)
        q, k, v = (project(h).reshape(by_head) for project in (self.q, self.k, self.v))
        q, k = nn.rope(q, rotation), nn.rope(k, rotation)
        heads = batch.attend(q, k, v, cache, self.precision, self.config.window)
        return self.output(heads.reshape(len(x), -1))

    def feed_forward(self, x: Array) -> Array:
        return self.mlp(nn.rms_norm(x, self.feed_forward_norm, eps=self.config.eps))


class Llama:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, precision: Precision) -> None:
        settings = checkpoint.settings
        self.config = config = Config.read(settings)
        self.precision = precision
        self.vocabulary = checkpoint.take("token_embd.weight").shape[0]
        self.trained_context = settings.size("{arch}.context_length", "max_position_embeddings")
        self.widest_row = max(config.width, config.hidden, config.heads * config.head_size)

        table = (self.vocabulary, config.width)
        self.embedding = weights.matrix("token_embd.weight", table)
        self.layers = [self._layer(f"blk.{i}", weights) for i in range(config.layers)]
        self.norm = weights.vector("output_norm.weight", config.width)
        tied = "output.weight" not in checkpoint.tensors and settings.flag(
            "tie_word_embeddings", default=checkpoint.format == "gguf"
        )
        self.output = self.embedding if tied else weights.matrix("output.weight", table)
        self.frequencies = rotary_frequencies(checkpoint, config.head_size)
        self.states = [PagedState(config.kv_heads, config.head_size)] * config.layers

    def _layer(self, name: str, weights: Weights) -> Block:
        return Layer(name, self.config, weights, self.precision)

    def __call__(self, batch: Batch, states: list[nn.KVCache]) -> Array:
        x = nn.embedding(batch.ids, self.embedding)
        rotation = nn.rotary(batch.positions, self.frequencies, interleaved=True)
        for layer, cache in zip(self.layers, states, strict=True):
            x = x + layer.attention(x, batch, rotation, cache)
            if layer is self.layers[-1]:
                x = batch.wanted_rows(x)
            x = x + layer.feed_forward(x)
        h = nn.rms_norm(x, self.norm, eps=self.config.eps)
        return nn.linear(h, self.output, precision=self.precision)
