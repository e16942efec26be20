"""Graph rewrites that move work onto the weights, where it is done once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from anygpu.torch._aten.convolution import wants_channels_last
from anygpu.torch._compile.nodes import example, is_view
from anygpu.torch._compile.settings import Settings

aten = torch.ops.aten

_RUN = 4  # channels that a GPU loads at once


def _scaled(values: Tensor | None, factors: Tensor) -> Tensor | None:
    if values is None:
        return None
    return values * factors.reshape(-1, *[1] * (values.ndim - 1))


def _shifted(bias: Tensor | None, addends: Tensor) -> Tensor:
    return addends.reshape(-1) if bias is None else bias + addends.reshape(-1)


def _stacked(*parts: Tensor | None) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None


def _in_halves(weight: Tensor) -> Tensor:
    halves = weight.half()
    if halves.isinf().any() and not weight.isinf().any():
        raise OverflowError('a weight does not fit in float16; use precision "exact"')
    return halves


def _by_columns(weight: Tensor) -> Tensor:
    return weight.t().contiguous().t()


def _channels_last(filters: Tensor, groups: int) -> Tensor:
    last = filters.movedim(1, -1)
    if groups == 1 and last.shape[-1] > 1:
        last = functional.pad(last, (0, -last.shape[-1] % _RUN))
    return last.contiguous().movedim(-1, 1)


def _inputs_last(filters: Tensor) -> Tensor:
    return filters.movedim(0, -1).contiguous().movedim(-1, 0)


class _Folding:
    """`constants` are the nodes that depend on the weights alone. New ones join them."""

    def __init__(self, graph: Graph, constants: set[Node], settings: Settings) -> None:
        self.graph, self.constants, self.settings = graph, constants, settings

    def _change(self, node: Node, position: int, function: Callable[..., Any], *more: Any) -> None:
        with self.graph.inserting_before(node):
            changed = self.graph.call_function(function, (node.args[position], *more))
        self.constants.add(changed)
        node.update_arg(position, changed)

    def _per_channel(self, convolution: Node) -> tuple[Node, Node] | None:
        """The one use of the result, if it is to multiply or add a constant for each channel."""
        user, *others = convolution.users
        if others or user.kwargs or user.target not in (aten.mul.Tensor, aten.add.Tensor):
            return None
        other, result = user.args[user.args[0] is convolution], example(convolution)
        if not isinstance(other, Node) or other not in self.constants:
            return None
        shape = (1,) * (result.ndim - example(other).ndim) + tuple(example(other).shape)
        channels = (1, result.shape[1], *[1] * (result.ndim - 2))
        plain = all(isinstance(n, int) for n in (*shape, *channels))
        # In 16 bits, the folded weights would lose what a sum in float32 keeps.
        wide = example(other).dtype == result.dtype and result.itemsize >= 4
        fits = plain and shape == channels and wide
        return (user, other) if fits else None

    def absorb_norm(self, convolution: Node) -> None:
        bias, transposed = convolution.args[2], convolution.args[6]
        if transposed or (bias is not None and bias not in self.constants):
            return
        while found := self._per_channel(convolution):
            user, values = found
            user.prepend(convolution)  # past the nodes that compute `values`
            if user.target is aten.mul.Tensor:
                self._change(convolution, 1, _scaled, values)
                self._change(convolution, 2, _scaled, values)
            else:
                self._change(convolution, 2, _shifted, values)
            user.replace_all_uses_with(convolution)
            self.graph.erase_node(user)

    def siblings(self, nodes: list[Node]) -> list[list[Node]]:
        """Linear layers of one input with nothing to fuse after them, as before attention."""
        groups: defaultdict[tuple[Any, bool], list[Node]] = defaultdict(list)
        for node in nodes:
            if node.target is aten.linear.default and all(map(is_view, node.users)):
                x, weight, bias = (*node.args, None)[:3]
                known = weight in self.constants and (bias is None or bias in self.constants)
                if known and example(weight).ndim == 2 and type(example(weight).shape[0]) is int:
                    groups[x, bias is None].append(node)
        return [group for group in groups.values() if len(group) > 1]

    def join(self, layers: list[Node]) -> Node:
        """One wide product fills a GPU better. Each layer becomes a slice of it."""
        inputs, *learned = zip(*((*layer.args, None)[:3] for layer in layers), strict=True)
        with self.graph.inserting_before(layers[0]):
            stacks = [self.graph.call_function(_stacked, parts) for parts in learned]
            wide = self.graph.call_function(aten.linear.default, (inputs[0], *stacks))
        self.constants.update(stacks)
        # The examples are asked for their dtypes and axes, never for their sizes.
        wide.meta["val"], stacks[0].meta["val"] = example(layers[0]), example(learned[0][0])
        start = 0
        for layer in layers:
            end = start + example(layer.args[1]).shape[0]
            layer.target, layer.args, start = aten.slice.Tensor, (wide, -1, start, end), end
        return wide

    def prepare(self, node: Node, position: int) -> None:
        """Round the weights among a product's arguments, and lay them out for its kernel."""
        weight = example(node.args[position])
        if node.target is aten.convolution.default:
            self.absorb_norm(node)
            transposed, _, groups = node.args[6:]
            if transposed and groups == 1:
                self._change(node, position, _inputs_last)
            elif not transposed and wants_channels_last(self.settings.device):
                self._change(node, position, _channels_last, groups)
            else:
                self._change(node, position, Tensor.contiguous)
        elif weight.ndim == 2:
            is_linear = node.target is aten.linear.default
            self._change(node, position, _by_columns if is_linear else Tensor.contiguous)
        if self.settings.fast and weight.dtype == torch.float32:
            self._change(node, position, _in_halves)


_WEIGHT_POSITIONS: dict[Any, int] = {
    aten.convolution.default: 1,
    aten.linear.default: 1,
    aten.matmul.default: 1,
    aten.mm.default: 1,
    aten.addmm.default: 2,
}


def fold_into_weights(
    graph: Graph, ours: list[Node], constants: set[Node], settings: Settings
) -> None:
    """New nodes join `ours` and `constants`."""
    folding = _Folding(graph, constants, settings)
    ours += map(folding.join, folding.siblings(ours))
    for node in ours:
        position = _WEIGHT_POSITIONS.get(node.target)
        if position is not None and node.args[position] in constants:
            folding.prepare(node, position)
