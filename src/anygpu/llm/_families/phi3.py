"""Phi-3, Phi-3.5 and Phi-4: Qwen2's layers, stored as fused matrices."""

from __future__ import annotations

from anygpu.llm._families.qwen2 import Qwen2
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.feed_forward import Gated, hidden_size


class Phi3(Qwen2):
    def feed_forward(self, builder: Builder) -> Module:
        if not builder.has("ffn_gate.weight"):
            builder.split("ffn_up", ffn_gate=hidden_size(builder), ffn_up=hidden_size(builder))
        return Gated(builder)
