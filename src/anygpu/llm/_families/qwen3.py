"""Qwen3, its mixtures of experts and Qwen3-VL: Qwen2 with a norm on each query and key head."""

from __future__ import annotations

from anygpu.llm._families.qwen2 import Qwen2
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.feed_forward import Experts, Gated


class Qwen3(Qwen2):
    head_norms = True

    def feed_forward(self, builder: Builder) -> Module:
        # A mixture may have dense layers.
        if not builder.checkpoint.architecture.endswith("moe") or builder.has("ffn_gate.weight"):
            return Gated(builder)
        return Experts(
            builder, norm=builder.settings.flag("norm_topk_prob", default=builder.is_gguf)
        )
