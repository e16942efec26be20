"""Gemma 2: Gemma 3's layers with a soft cap on attention, and no norm on queries and keys."""

from __future__ import annotations

from anygpu.llm._families.gemma3 import Gemma3
from anygpu.llm._families.shared.attention import Attention, window_of
from anygpu.llm._families.shared.builder import Builder


class Gemma2(Gemma3):
    layers_of_27b = 46

    def attention(self, builder: Builder, index: int) -> Attention:
        keys = "{arch}.attn_logit_softcapping", "attn_logit_softcapping"
        softcap = builder.settings.number(*keys, default=0.0) or None
        window, rotary = window_of(builder, index, period=2), self.rotaries[0]
        return Attention(builder, self.heads, rotary, window, scale=self.scale, softcap=softcap)
