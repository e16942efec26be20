"""Phi-3, Phi-3.5 and Phi-4: Qwen2's layers, stored as fused matrices."""

from __future__ import annotations

from anygpu.llm._families.qwen2 import Qwen2
from anygpu.llm._families.shared.feed_forward import Gated, hidden_size
from anygpu.llm._families.shared.parts import Module, Parts


class Phi3(Qwen2):
    def feed_forward(self, parts: Parts) -> Module:
        if not parts.has("ffn_gate.weight"):
            parts.split("ffn_up", ffn_gate=hidden_size(parts), ffn_up=hidden_size(parts))
        return Gated(parts)
