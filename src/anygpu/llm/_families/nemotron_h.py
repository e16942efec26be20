"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention or feed-forward."""

from __future__ import annotations

import anygpu as ag
from anygpu import Array
from anygpu.llm._engine.network import Batch, State
from anygpu.llm._families.mamba2 import StateSpace, state_space_sizes
from anygpu.llm._families.shared.attention import Attention, Heads
from anygpu.llm._families.shared.builder import Builder, Module
from anygpu.llm._families.shared.decoder import Decoder, Layer, Mixer
from anygpu.llm._families.shared.feed_forward import plain, routed


def _squared_relu(x: Array) -> Array:
    return ag.square(ag.maximum(x, 0.0))


def _dense(builder: Builder, suffix: str = "") -> Module:
    return plain(builder, builder.length(f"ffn_up{suffix}.weight"), _squared_relu, suffix)


class FeedForward:
    """Takes the place of a mixer. Experts may work in a latent space narrower than the model."""

    state: State = None

    def __init__(self, builder: Builder) -> None:
        builder.choice("activation", ["relu2"], "mlp_hidden_act", default="relu2")
        is_mixture, width = builder.has("ffn_gate_inp.weight"), builder.width
        self.dense, self.latent = _dense(builder, "_shexp" * is_mixture), None
        if builder.has("ffn_latent_down.weight"):
            width = builder.length("ffn_latent_down.weight")
            down = builder.linear("ffn_latent_down", width, builder.width)
            self.latent = down, builder.linear("ffn_latent_up", builder.width, width)
        self.experts = None
        if is_mixture:
            self.experts = routed(builder, "sigmoid", True, ungated=_squared_relu, width=width)

    def __call__(self, h: Array, batch: Batch, rotation: None, state: None) -> Array:
        if self.experts is None:
            return self.dense(h)
        if self.latent is None:
            return self.dense(h) + self.experts(h)
        down, up = self.latent
        return self.dense(h) + up(self.experts(down(h), self.experts.router(h)))


class NemotronH(Decoder):
    def prepare(self, builder: Builder) -> None:
        self.heads = Heads.read(builder)

    def layer(self, builder: Builder, index: int) -> Layer:
        norm = builder.norm("attn_norm")
        if builder.has("ssm_a"):
            mixer: Mixer = StateSpace(builder, state_space_sizes(builder))
        elif builder.has("attn_output.weight"):
            mixer = Attention(builder, self.heads, None)
        else:
            mixer = FeedForward(builder)
        return Layer(None, norm, mixer)
