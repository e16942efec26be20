"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from __future__ import annotations

from anygpu.llm._families.shared.attention import Attention, Heads, window_of
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Gated
from anygpu.llm._families.shared.parts import Module, Parts
from anygpu.llm._families.shared.rotary import RotarySettings


class Qwen2(Decoder):
    head_norms = False

    def prepare(self, parts: Parts) -> None:
        self.heads = Heads.read(parts)
        self.rotary = RotarySettings(parts).read(self.heads.size)

    def feed_forward(self, parts: Parts) -> Module:
        return Gated(parts)

    def layer(self, parts: Parts, index: int) -> Layer:
        norm, window = parts.norm("attn_norm"), window_of(parts, index)
        attention = Attention(parts, self.heads, self.rotary, window, head_norms=self.head_norms)
        return Layer(self.rotary, norm, attention, parts.norm("ffn_norm"), self.feed_forward(parts))
