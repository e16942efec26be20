"""Feed-forward blocks: plain, gated, and mixtures of experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anygpu import Array, nn
from anygpu.llm._engine.partitions import beside
from anygpu.llm._errors import ModelError
from anygpu.llm._families.shared.builder import Builder, Module

Gate = Callable[[Array, Array], Array]

_ACTIVATIONS: dict[str, Module] = {
    "silu": nn.silu,
    "swish": nn.silu,
    "relu": nn.relu,
    "gelu": nn.gelu,
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), partial(nn.gelu, approximate="tanh")),
}
_ACTIVATION_KEYS = (
    "{arch}.hidden_activation",
    "hidden_activation",
    "hidden_act",
    "activation_function",
)
_MOST_EXPERTS = 1024


def activation_of(builder: Builder, default: str, keys: Sequence[str] = _ACTIVATION_KEYS) -> Module:
    return _ACTIVATIONS[builder.choice("activation", _ACTIVATIONS, *keys, default=default)]


def gate_of(builder: Builder, default: str = "silu") -> Gate:
    activation = activation_of(builder, default)
    return lambda gate, up: activation(gate) * up


def hidden_size(builder: Builder, default: int | None = None) -> int:
    keys = "{arch}.feed_forward_length", "intermediate_size", "n_inner"
    return builder.settings.size(*keys, default=default)


def plain(builder: Builder, hidden: int, activation: Module) -> Module:
    up = builder.linear("ffn_up", hidden, builder.width)
    down = builder.linear("ffn_down", builder.width, hidden)
    return lambda h: down(activation(up(h)))


class Gated:
    def __init__(
        self,
        builder: Builder,
        hidden: int | None = None,
        gate: Gate | None = None,
        suffix: str = "",
    ) -> None:
        width, hidden = builder.width, hidden or hidden_size(builder)
        self.combine = gate or gate_of(builder)
        self.gate = builder.linear(f"ffn_gate{suffix}", hidden, width)
        self.up = builder.linear(f"ffn_up{suffix}", hidden, width)
        self.down = builder.linear(f"ffn_down{suffix}", width, hidden)

    def hidden(self, h: Array) -> Array:
        return self.combine(self.gate(h), self.up(h))

    def __call__(self, h: Array) -> Array:
        return self.down(self.hidden(h))


class Experts:
    """`routing` holds options of `nn.topk_moe`."""

    def __init__(self, builder: Builder, combine: Gate | None = None, **routing: Any) -> None:
        size, width = builder.settings.size, builder.width
        count = size("{arch}.expert_count", "num_experts", "n_routed_experts", "num_local_experts")
        used = size("{arch}.expert_used_count", "num_experts_per_tok", "top_k_experts")
        if used > count:
            raise ModelError(
                f"{builder.settings.origin}: a token cannot use {used} of {count} experts"
            )
        if count > _MOST_EXPERTS:
            raise builder.refusal(f"a mixture of over {_MOST_EXPERTS} experts")
        hidden = size(
            "{arch}.expert_feed_forward_length", "moe_intermediate_size", "intermediate_size"
        )
        self.count, self.used, self.hidden, self.routing = count, used, hidden, routing
        self.precision, self.combine = builder.precision, combine or gate_of(builder)
        builder.row_widths.add(used * max(width, hidden))
        builder.split("ffn_gate_up_exps", ffn_gate_exps=hidden, ffn_up_exps=hidden)
        self.router = builder.linear("ffn_gate_inp", count, width, delicate=True)
        self.choice_bias = builder.optional("exp_probs_b.bias", count)
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        self.matrices = {
            role: builder.matrix(f"ffn_{role}_exps.weight", count, *shape)
            for role, shape in shapes.items()
        }
        self.biases = {
            role: builder.optional(f"ffn_{role}_exps.bias", count, shape[0])
            for role, shape in shapes.items()
        }
        self.scales = {role: builder.scale(f"ffn_{role}_exps", count) for role in shapes}

    def __call__(self, h: Array, logits: Array | None = None) -> Array:
        logits = self.router(h) if logits is None else logits
        shares, ids = nn.topk_moe(logits, self.used, self.choice_bias, **self.routing)
        return beside(self.matrices["down"], self._mix, h, ids, shares)

    def _mix(self, h: Array, ids: Array, shares: Array) -> Array:
        def product(role: str, x: Array) -> Array:
            y = nn.matmul_id(x, self.matrices[role], ids, precision=self.precision)
            scales, bias = self.scales[role], self.biases[role]
            if scales is not None and (role != "down" or bias is not None):
                y = y * scales[ids][..., None]
            return y if bias is None else nn.add_id(y, bias, ids)

        if self.scales["down"] is not None and self.biases["down"] is None:
            shares = shares * self.scales["down"][ids]  # fewer numbers than the results
        results = product("down", self.combine(product("gate", h), product("up", h)))
        return (results * shares[..., None]).sum(axis=1)
