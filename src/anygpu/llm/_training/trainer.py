"""The loss of a row, its gradient, and the update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

import anygpu as ag
from anygpu import Array, Device, nn, optim
from anygpu.llm._engine.network import Batch, PagedState, SharedState
from anygpu.llm._families.shared.decoder import Decoder
from anygpu.llm._training.examples import UNSCORED, Passage
from anygpu.llm._training.factors import Factors
from anygpu.llm._training.rows import Keys, PackedBatch, Row, packed

_MOST_LOGITS = 1 << 25  # at once
_LARGEST_GRADIENT = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
_LIVE_ROWS = 12  # of the widest activations, in a layer's backward pass
_PIECES = 1 << 27  # numbers, of the unpacked weights, scores and logits that exist at once


def training_bytes(network: Decoder, parameters: int, length: int) -> int:
    """What a run takes beside the model's weights: its state, and the values of a row."""
    activations = length * (3 * network.depth * network.width + _LIVE_ROWS * network.widest_row)
    largest = max(network.vocabulary, network.widest_row, length) * max(network.width, length)
    return 4 * (4 * parameters + activations + min(_PIECES, 4 * largest)) + length * length


def _recomputed(layer: Callable[..., Array], x: Array, *rest: Any) -> Array:
    return ag.checkpoint(lambda x: layer(x, *rest))(x)


class Trainer:
    """`loaded` is where the network looks up its factors at each call."""

    def __init__(
        self,
        network: Decoder,
        loaded: dict[str, Any],
        factors: Factors,
        length: int,
        device: Device,
    ) -> None:
        self._network, self._loaded, self._factors = network, loaded, factors
        self._length, self._device = length, device
        self._parameters = {name: loaded[name] for name in factors.names}
        self._sums = {name: ag.zeros_like(x) for name, x in self._parameters.items()}
        self._optimizer = optim.Adam(self._parameters)
        # Only each layer's input is kept for the backward pass, unless later layers read its keys.
        shared = {state.layer for state in network.states if isinstance(state, SharedState)}
        network.layers = [
            layer if index in shared else partial(_recomputed, layer)
            for index, layer in enumerate(network.layers)
        ]
        self._score = ag.jit(partial(self._loss, self._parameters))
        self._learn, self._apply = ag.jit(self._accumulate), ag.jit(self._update)

    def _loss(self, parameters: Mapping[str, Array], row: Array) -> Array:
        """The sum over the row's scored tokens."""
        self._loaded.update(parameters)
        network, (ids, labels, positions, passages) = self._network, row
        keys: list[Keys] = []
        for state in network.states:
            is_shared = isinstance(state, SharedState)
            keys.append(keys[state.layer] if is_shared else Keys(cast(PagedState, state).window))
        batch = PackedBatch(ids, positions, passages[:, None] == passages)
        x = network.hidden(cast(Batch, batch), keys)

        @ag.checkpoint
        def part(x: Array, labels: Array) -> Array:
            return nn.cross_entropy(
                network.logits(x), labels, ignore_index=UNSCORED, reduction="sum"
            )

        step = max(_MOST_LOGITS // network.vocabulary // 16, 1) * 16
        starts = range(0, len(x), step)
        total: Array = ag.stack([part(x[at:][:step], labels[at:][:step]) for at in starts]).sum()
        return total

    def _accumulate(self, row: Array) -> Array:
        loss, gradients = ag.value_and_grad(self._loss)(self._parameters, row)
        self._loaded.update(self._parameters)
        for name, gradient in gradients.items():
            self._sums[name] += gradient
        return cast(Array, loss)

    def _update(self, share: Array) -> None:
        means = {name: total * share for name, total in self._sums.items()}
        self._optimizer.step(optim.clip_grad_norm(means, _LARGEST_GRADIENT)[0])
        for total in self._sums.values():
            total[...] = 0

    def _mean(self, run: Callable[[Array], Array], passages: Sequence[Passage]) -> float:
        rows: list[Row] = packed(passages, self._length)
        losses = [run(ag.asarray(row, device=self._device)) for row in rows]
        return sum(map(float, losses)) / scored_tokens(passages)

    def evaluate(self, passages: Sequence[Passage]) -> float:
        """The mean loss of their scored tokens."""
        return self._mean(self._score, passages)

    def backward(self, passages: Sequence[Passage]) -> float:
        """As `evaluate`, and keeps the gradient for `update`."""
        return self._mean(self._learn, passages)

    def update(self, tokens: int, rate: float) -> None:
        self._optimizer.lr = rate
        self._apply(ag.asarray(np.float32(1 / tokens), device=self._device))

    def state(self) -> dict[str, Any]:
        trees = {"values": self._parameters} | {n: self._optimizer.state[n] for n in _MOMENTS}
        return {name: self._factors.flattened(tree) for name, tree in trees.items()}

    def restore(self, state: Mapping[str, Any], steps: int) -> None:
        self._factors.assign(self._parameters, state["values"])
        for name in _MOMENTS:
            self._factors.assign(self._optimizer.state[name], state[name])
        self._optimizer.state["step"][...] = steps


def scored_tokens(passages: Sequence[Passage]) -> int:
    return sum(int((passage.labels != UNSCORED).sum()) for passage in passages)
