"""Qwen3, and its mixtures of experts: Qwen2 with a norm on each query and key head."""

from __future__ import annotations

from anygpu.llm._families.qwen2 import Qwen2
from anygpu.llm._families.shared.feed_forward import Experts, Gated
from anygpu.llm._families.shared.parts import Module, Parts


class Qwen3(Qwen2):
    head_norms = True

    def feed_forward(self, parts: Parts) -> Module:
        # A mixture may have dense layers.
        if parts.checkpoint.architecture == "qwen3" or parts.has("ffn_gate.weight"):
            return Gated(parts)
        return Experts(parts, norm=parts.settings.flag("norm_topk_prob", default=parts.is_gguf))
