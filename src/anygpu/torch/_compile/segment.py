"""A run of nodes as one function of arrays, for `jit` to trace."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.default_float import local_default_float
from anygpu._core.dtypes import DType
from anygpu.torch._aten import OPERATORS
from anygpu.torch._aten.evaluating import combined, operand_dtype
from anygpu.torch._aten.memory_order import arranged, cast, inverse, memory_order, permuted
from anygpu.torch._aten.tensors import our_dtype, to_device
from anygpu.torch._compile.constants import Constants
from anygpu.torch._compile.masks import without_plain_mask
from anygpu.torch._compile.nodes import example, example_tensors, traced_order
from anygpu.torch._compile.placement import SHAPE_READERS
from anygpu.torch._compile.settings import Settings


class Segment:
    def __init__(
        self, nodes: list[Node], ours: Collection[Node], constants: set[Node], settings: Settings
    ) -> None:
        self.nodes, self.ours, self.settings = nodes, ours, settings
        inside = set(nodes)
        needed = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        self.inputs = [node for node in needed if node not in inside and node not in constants]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]

    def trace(self, constants: Constants, *inputs: Any) -> list[Any]:
        run = _Run(dict(zip(self.inputs, inputs, strict=True)), constants, self.settings)
        with local_default_float(dtypes.float32):  # under which promotion is PyTorch's
            for node in self.nodes:
                run.values[node] = run.on_device(node) if node in self.ours else run.on_host(node)
        taken = {x._storage for x in inputs if isinstance(x, Array)}
        results = []
        for node in self.outputs:
            value = run.array(node)
            if isinstance(value, Array):
                order = traced_order(node)
                value = arranged(value, order, run.dtype(node))
                if value._storage in taken or not value._storage.placeholder:
                    value = permuted(permuted(value, order).copy(), inverse(order))
                taken.add(value._storage)
            results.append(value)
        return results


class _Run:
    """The value of a node is an array, a size, or a tensor that is the same in every call.

    At fast precision, an array may be float16 where PyTorch has float32.
    """

    def __init__(self, values: dict[Node, Any], constants: Constants, settings: Settings) -> None:
        self.values, self._constants, self._settings = values, constants, settings
        self._uploaded: dict[Node, Array] = {}

    def dtype(self, node: Node) -> DType:
        return our_dtype(example(node).dtype)

    def array(self, node: Node) -> Any:
        if node not in self.values:
            return self._constants.on_device(node)
        if not isinstance(value := self.values[node], Tensor):
            return value
        if node not in self._uploaded:
            self._uploaded[node] = to_device(value, self._settings.device)
        return self._uploaded[node]

    def _host_value(self, node: Node) -> Any:
        return self.values[node] if node in self.values else self._constants.on_host(node)

    def on_host(self, node: Node) -> Any:
        arguments, keywords = map_arg((node.args, node.kwargs), self._host_value)
        if node.target in SHAPE_READERS and isinstance(arguments[0], Array):
            blank = torch.empty((), dtype=example(node.args[0]).dtype).expand(arguments[0].shape)
            arguments = (blank, *arguments[1:])
        function: Any = node.target
        return function(*arguments, **keywords)

    def _is_rounded(self, node: Node) -> bool:
        value = self.values.get(node)
        halved = isinstance(value, Array) and value.dtype == dtypes.float16
        return halved and example(node).dtype == torch.float32

    def _widened(self, node: Node) -> Any:
        return (
            cast(self.array(node), dtypes.float32) if self._is_rounded(node) else self.array(node)
        )

    def on_device(self, node: Node) -> Any:
        mapping, examples = OPERATORS[node.target], example(node)
        several = not isinstance(examples, Tensor)
        first = example_tensors(node)[0].dtype
        if mapping.elementwise:
            dtype = operand_dtype(mapping, map_arg(node.args, example), first)
            results = [combined(mapping, dtype, *map_arg((node.args, node.kwargs), self._widened))]
            halves = all(self._is_rounded(x) for x in node.all_input_nodes if example_tensors(x))
        else:
            given: Any = node.args, node.kwargs
            if node.target is torch.ops.aten.scaled_dot_product_attention.default:
                given = without_plain_mask(node, self._host_value)
            source = self.array if mapping.keeps_float16 else self._widened
            arguments, keywords = map_arg(given, source)
            rounds = mapping.rounds if self._settings.fast and first == torch.float32 else ()
            arguments = [_rounded(x) if i in rounds else x for i, x in enumerate(arguments)]
            made = mapping.function(*arguments, **keywords)
            results = list(itertools.islice(made, _results_used(node))) if several else [made]
            halves = bool(rounds) or (mapping.keeps_float16 and results[0].dtype == dtypes.float16)
        for i, (x, wanted) in enumerate(
            zip(results, examples if several else [examples], strict=False)
        ):
            if x is not None:
                stays = halves and mapping.keeps_float16 and wanted.dtype == torch.float32 and not i
                results[i] = cast(x, dtypes.float16 if stays else our_dtype(wanted.dtype))
        return results if several else results[0]


def _results_used(node: Node) -> int:
    positions: list[Any] = [user.args[1] for user in node.users]
    return 1 + int(max(positions, default=0))


def _rounded(x: Array) -> Array:
    return x if x.dtype == dtypes.float16 else arranged(x, memory_order(x), dtypes.float16)
