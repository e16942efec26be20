"""Llama 1 to 3, and the models built like it: Mistral, Mixtral, Ministral, SmolLM and TinyLlama."""

from __future__ import annotations

import anygpu as ag
from anygpu import Array, nn
from anygpu.llm._engine.network import Batch
from anygpu.llm._families.shared.attention import Attention, Heads, window_of
from anygpu.llm._families.shared.builder import Builder
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Experts, Gated
from anygpu.llm._families.shared.rotary import Rotary, RotarySettings


class SharpeningAttention(Attention):
    """Ministral 3 scales its queries up by how many first contexts lie before them."""

    strength: float
    span: int

    def project(
        self, h: Array, batch: Batch, rotation: nn.Rotation | None
    ) -> tuple[Array, Array, Array]:
        spans = (batch.positions // self.span).astype(ag.float32)
        factors = 1 + self.strength * ag.log(1 + spans)
        q, k, v = super().project(h, batch, rotation)
        return q * factors[:, None, None], k, v


class Llama(Decoder):
    def prepare(self, builder: Builder) -> None:
        self.heads, self.rope = Heads.read(builder), RotarySettings(builder)
        self.rotary = self.rope.read(self.heads.size, halves=not builder.is_gguf)

    def rotary_of(self, builder: Builder, index: int) -> Rotary | None:
        return self.rotary

    def layer(self, builder: Builder, index: int) -> Layer:
        rotary = self.rotary_of(builder, index)
        keys = "{arch}.attention.temperature_scale", *self.rope.keys("llama_4_scaling_beta")
        strength = builder.settings.number(*keys, default=0.0)
        norm, kind = builder.norm("attn_norm"), SharpeningAttention if strength else Attention
        attention = kind(builder, self.heads, rotary, window_of(builder, index))
        if isinstance(attention, SharpeningAttention):
            attention.strength, attention.span = strength, self.rope.first_context
        mlp = Experts(builder, norm=True) if builder.has("ffn_gate_inp.weight") else Gated(builder)
        return Layer(rotary, norm, attention, builder.norm("ffn_norm"), mlp)


class SmolLM3(Llama):
    """Some layers, usually every fourth, do not rotate."""

    def rotary_of(self, builder: Builder, index: int) -> Rotary | None:
        settings, keys = builder.settings, ("{arch}.attention.rope_pattern", "no_rope_layers")
        if settings.get(*keys) is not None:
            return self.rotary if settings.entry(index, *keys) else None
        period = settings.size("no_rope_layer_interval", default=4)
        return self.rotary if (index + 1) % period else None
