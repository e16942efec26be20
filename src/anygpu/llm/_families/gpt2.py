"""GPT-2: learned positions, layer norms and a plain feed-forward block."""

from __future__ import annotations

from anygpu import Array, nn
from anygpu.llm._engine.network import Batch
from anygpu.llm._families.shared.attention import Attention, Heads
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import activation_of, hidden_size, plain


class Gpt2(Decoder):
    def prepare(self, builder: Builder) -> None:
        self.heads = Heads.read(builder)
        self.places = builder.matrix("position_embd.weight", self.trained_context, self.width)
        builder.checkpoint.skip("*.attn.bias", "*.attn.masked_bias")  # causal masks

    def layer(self, builder: Builder, index: int) -> Layer:
        flag, norm = builder.settings.flag, builder.layer_norm("attn_norm")
        scale = self.heads.size**-0.5 if flag("scale_attn_weights", default=True) else 1.0
        if flag("scale_attn_by_inverse_layer_idx", default=False):
            scale /= index + 1
        attention = Attention(builder, self.heads, None, scale=scale)
        mlp = plain(
            builder, hidden_size(builder, 4 * self.width), activation_of(builder, "gelu_new")
        )
        return Layer(None, norm, attention, builder.layer_norm("ffn_norm"), mlp)

    def final_norm(self, builder: Builder) -> Module:
        return builder.layer_norm("output_norm")

    def embedded(self, batch: Batch) -> Array:
        return super().embedded(batch) + nn.embedding(batch.positions, self.places)
