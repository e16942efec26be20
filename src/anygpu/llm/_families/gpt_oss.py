"""gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

from __future__ import annotations

from functools import partial

from anygpu import nn
from anygpu.llm._families.shared.attention import Attention, Heads, window_of
from anygpu.llm._families.shared.decoder import Decoder, Layer
from anygpu.llm._families.shared.feed_forward import Experts
from anygpu.llm._families.shared.parts import Parts
from anygpu.llm._families.shared.rotary import RotarySettings


class GptOss(Decoder):
    def prepare(self, parts: Parts) -> None:
        self.heads = Heads.read(parts)
        self.rotary = RotarySettings(parts).read(self.heads.size)
        limit = parts.settings.positive("swiglu_limit", default=7.0)
        alpha = parts.settings.number("swiglu_alpha", default=1.702)
        self.gate = partial(nn.gated, kind="swiglu_oai", limit=limit, alpha=alpha)

    def layer(self, parts: Parts, index: int) -> Layer:
        norm, window = parts.norm("attn_norm"), window_of(parts, index, period=2)
        sinks = parts.array("attn_sinks.weight", self.heads.count)
        attention = Attention(parts, self.heads, self.rotary, window, sinks=sinks)
        experts = Experts(parts, self.gate, gate="late_softmax")
        return Layer(self.rotary, norm, attention, parts.norm("post_attention_norm"), experts)
