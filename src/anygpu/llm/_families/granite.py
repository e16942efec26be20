"""Granite 3 and 4: Llama with constant factors, and perhaps with experts and Mamba-2 layers."""

from __future__ import annotations

from typing import Any

from anygpu import Array
from anygpu.llm._engine.network import Batch
from anygpu.llm._families.mamba2 import StateSpace, state_space_sizes
from anygpu.llm._families.shared.attention import Attention, Heads
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.decoder import Decoder, Layer, Mixer
from anygpu.llm._families.shared.feed_forward import Experts, Gated
from anygpu.llm._families.shared.rotary import RotarySettings


class Scaled:
    def __init__(self, mixer: Mixer, factor: float) -> None:
        self.mixer, self.factor, self.state = mixer, factor, mixer.state

    def __call__(self, h: Array, batch: Batch, rotation: Any, state: Any) -> Array:
        return self.mixer(h, batch, rotation, state) * self.factor


def _feed_forward(builder: Builder) -> list[Module]:
    """Blocks whose results add up."""
    blocks: list[Module] = [Gated(builder)] if builder.has("ffn_gate.weight") else []
    if builder.has("ffn_down_shexp.weight"):
        hidden = builder.tensor("ffn_down_shexp.weight").shape[-1]
        builder.split("ffn_gate_up_shexp", ffn_gate_shexp=hidden, ffn_up_shexp=hidden)
        blocks.append(Gated(builder, hidden, suffix="_shexp"))
    if builder.has("ffn_gate_inp.weight") or not blocks:
        blocks.append(Experts(builder, gate="late_softmax"))
    return blocks


class Granite(Decoder):
    def prepare(self, builder: Builder) -> None:
        settings, positive = builder.settings, builder.settings.positive
        self.heads = Heads.read(builder)
        usual = self.heads.size**-0.5 if builder.is_gguf else 1.0
        self.attention_scale = positive(
            "{arch}.attention.scale", "attention_multiplier", default=usual
        )
        self.input_scale = positive("{arch}.embedding_scale", "embedding_multiplier", default=1.0)
        self.residual_scale = positive("{arch}.residual_scale", "residual_multiplier", default=1.0)
        self.divisor = positive("{arch}.logit_scale", "logits_scaling", default=1.0)
        # GGUF has no setting for whether it rotates, and borrows this one.
        rotates = settings.flag("{arch}.rope.scaling.finetuned", default=True)
        if settings.get("model_type") == "granitemoehybrid":
            rotates = settings.text("position_embedding_type", default="") == "rope"
        rope = RotarySettings(builder)
        self.rotary = rope.read(self.heads.size, halves=not builder.is_gguf) if rotates else None

    def layer(self, builder: Builder, index: int) -> Layer:
        norm, recurrent = builder.norm("attn_norm"), builder.has("ssm_a")
        rotary, factor = None if recurrent else self.rotary, self.residual_scale
        mixer: Mixer = (
            StateSpace(builder, state_space_sizes(builder))
            if recurrent
            else Attention(builder, self.heads, rotary, scale=self.attention_scale)
        )
        first, *others = _feed_forward(builder)

        def feed_forward(h: Array) -> Array:
            return sum((block(h) for block in others), first(h)) * factor

        return Layer(rotary, norm, Scaled(mixer, factor), builder.norm("ffn_norm"), feed_forward)

    def embedded(self, batch: Batch) -> Array:
        return super().embedded(batch) * self.input_scale

    def logits(self, x: Array) -> Array:
        return super().logits(x) / self.divisor
