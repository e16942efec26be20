"""GLM-4.5 to 4.7: plain attention in which half of a head rotates, and DeepSeek's experts."""

from __future__ import annotations

from anygpu.llm._families.shared.attention import Attention, Heads
from anygpu.llm._families.shared.builder import Builder
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Gated, routed_and_shared
from anygpu.llm._families.shared.rotary import RotarySettings


class Glm4Moe(Decoder):
    def prepare(self, builder: Builder) -> None:
        self.heads = Heads.read(builder)
        self.rotary = RotarySettings(builder).read(self.heads.size)

    def layer(self, builder: Builder, index: int) -> Layer:
        norm, head_norms = builder.norm("attn_norm"), builder.has("attn_q_norm.weight")
        attention = Attention(builder, self.heads, self.rotary, head_norms=head_norms)
        mlp = routed_and_shared(builder) if builder.has("ffn_gate_inp.weight") else Gated(builder)
        return Layer(self.rotary, norm, attention, builder.norm("post_attention_norm"), mlp)
