"""ModernBERT: norms before each block, rotary positions, and a window on most layers."""

from __future__ import annotations

from anygpu import Array, nn
from anygpu.llm._families.shared.attention import Heads
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.encoder import Encoder, FullAttention
from anygpu.llm._families.shared.feed_forward import Gated, activation_of, gate_of, hidden_size
from anygpu.llm._families.shared.rotary import RotarySettings


class Layer:
    def __init__(self, builder: Builder, attention: FullAttention, is_first: bool) -> None:
        self.attention = attention
        self.attention_norm = None if is_first else builder.layer_norm("attn_norm", biased=False)
        self.mlp_norm = builder.layer_norm("ffn_norm", biased=False)
        if not builder.has("ffn_gate.weight"):
            builder.split("ffn_up", ffn_gate=hidden_size(builder), ffn_up=hidden_size(builder))
        self.mlp = Gated(builder, gate=gate_of(builder, "gelu"))

    def __call__(self, x: Array, seen: Array, rotation: nn.Rotation) -> Array:
        h = x if self.attention_norm is None else self.attention_norm(x)
        x = x + self.attention(h, seen, rotation)
        return x + self.mlp(self.mlp_norm(x))


def _is_local(builder: Builder, index: int) -> bool:
    keys = "{arch}.attention.sliding_window_pattern", "layer_types", "global_attn_every_n_layers"
    if isinstance(builder.settings.get(*keys), list):
        return builder.settings.entry(index, *keys) in (True, "sliding_attention")
    return index % builder.settings.size(*keys, default=3) != 0


class ModernBert(Encoder):
    def prepare(self, builder: Builder) -> None:
        heads = Heads.read(builder)
        span = builder.settings.size("{arch}.attention.sliding_window", "local_attention")
        self.rotaries = [RotarySettings(builder, local).read(heads.size) for local in (False, True)]
        self.first_norm = builder.layer_norm("token_embd_norm", biased=False)
        self.layers = []
        for index in range(self.depth):
            within, local = builder.layer(index), _is_local(builder, index)
            reach = span // 2 if local else None
            attention = FullAttention(within, heads, self.rotaries[local], reach)
            self.layers.append((Layer(within, attention, index == 0), local))
        self.last_norm = builder.layer_norm("output_norm", biased=False)

    def scoring(self, builder: Builder) -> tuple[str, Module]:
        mode = builder.choice("pooling", ["cls", "mean"], "classifier_pooling", default="cls")
        if builder.is_gguf:  # as in llama.cpp, a file from before the setting means the mean
            number = builder.settings.integer("{arch}.classifier.pooling_type", default=1)
            mode = "mean" if number == 1 else "cls"
        keys = "{arch}.classifier.activation", "classifier_activation"
        activation = activation_of(builder, "gelu", keys)
        dense = builder.linear("cls", builder.width, builder.width, delicate=True)
        norm = builder.layer_norm("cls.norm", biased=False)
        return mode, lambda x: norm(activation(dense(x)))

    def hidden(self, x: Array, places: Array, seen: Array, second: Array) -> Array:
        x, rotations = self.first_norm(x), [rotary(places) for rotary in self.rotaries]
        for layer, local in self.layers:
            x = layer(x, seen, rotations[local])
        return self.last_norm(x)
