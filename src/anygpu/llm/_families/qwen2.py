"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from __future__ import annotations

from anygpu.llm._families.shared.attention import Attention, Heads, window_of
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Gated
from anygpu.llm._families.shared.rotary import RotarySettings


class Qwen2(Decoder):
    head_norms = False

    def prepare(self, builder: Builder) -> None:
        self.heads = Heads.read(builder)
        self.rotary = RotarySettings(builder).read(self.heads.size)

    def feed_forward(self, builder: Builder) -> Module:
        return Gated(builder)

    def layer(self, builder: Builder, index: int) -> Layer:
        norm, window = builder.norm("attn_norm"), window_of(builder, index)
        attention = Attention(builder, self.heads, self.rotary, window, head_norms=self.head_norms)
        ffn_norm = builder.norm("ffn_norm")
        return Layer(self.rotary, norm, attention, ffn_norm, self.feed_forward(builder))
