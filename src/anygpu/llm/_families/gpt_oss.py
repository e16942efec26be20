"""gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

from __future__ import annotations

from functools import partial

from anygpu import nn
from anygpu.llm._families.shared.attention import Attention, Heads, window_of
from anygpu.llm._families.shared.builder import Builder
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Experts
from anygpu.llm._families.shared.rotary import RotarySettings


class GptOss(Decoder):
    def prepare(self, builder: Builder) -> None:
        self.heads = Heads.read(builder)
        self.rotary = RotarySettings(builder).read(self.heads.size)
        limit = builder.settings.positive("swiglu_limit", default=7.0)
        alpha = builder.settings.number("swiglu_alpha", default=1.702)
        self.gate = partial(nn.gated, kind="swiglu_oai", limit=limit, alpha=alpha)

    def layer(self, builder: Builder, index: int) -> Layer:
        norm, window = builder.norm("attn_norm"), window_of(builder, index, period=2)
        sinks = builder.array("attn_sinks.weight", self.heads.count)
        attention = Attention(builder, self.heads, self.rotary, window, sinks=sinks)
        experts = Experts(builder, self.gate, gate="late_softmax")
        return Layer(self.rotary, norm, attention, builder.norm("post_attention_norm"), experts)
