"""A run of nodes as one function of arrays, for `jit` to trace."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from anygpu._core import dtypes
from anygpu._core.array import Array
from anygpu._core.default_float import local_default_float
from anygpu._core.dtypes import DType
from anygpu._core.layout import broadcast_shapes
from anygpu.torch._constants import Constants
from anygpu.torch._masks import without_plain_mask
from anygpu.torch._memory_order import arranged, cast, inverse, memory_order, permuted
from anygpu.torch._nodes import example, example_tensors, traced_order
from anygpu.torch._operators import OPERATORS, Mapping
from anygpu.torch._placement import SHAPE_READERS
from anygpu.torch._settings import Settings
from anygpu.torch._tensors import held_as, to_device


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


def _elementwise(function: Any, operands: Sequence[Any], keywords: Any) -> Array:
    """With the axes in the order that the largest operand has in memory, so that it can fuse."""
    arrays = [x for x in operands if isinstance(x, Array)]
    shape = broadcast_shapes("an elementwise operator", [x.shape for x in arrays])
    whole = next((x for x in arrays if x.shape == shape and not x._layout.repeats), None)
    order = tuple(range(len(shape))) if whole is None else memory_order(whole)
    ordered = [
        permuted(x[(None,) * (len(shape) - x.ndim)], order) if isinstance(x, Array) else x
        for x in operands
    ]
    return permuted(function(*ordered, **keywords), inverse(order))


class _Run:
    """The value of a node is an array, a size, or a tensor that is the same in every call.

    At fast precision, an array may be float16 where PyTorch has float32.
    """

    def __init__(self, values: dict[Node, Any], constants: Constants, settings: Settings) -> None:
        self.values, self._constants, self._settings = values, constants, settings
        self._uploaded: dict[Node, Array] = {}

    def dtype(self, node: Node) -> DType:
        return held_as(self._settings.device, example(node).dtype)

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
        mapping = OPERATORS[node.target]
        wanted = [held_as(self._settings.device, t.dtype) for t in example_tensors(node)]
        source = self.array if mapping.keeps_float16 else self._widened
        if mapping.elementwise:
            result = self._combined(node, mapping)
            halves = all(self._is_rounded(x) for x in node.all_input_nodes if example_tensors(x))
        else:
            given: Any = node.args, node.kwargs
            if node.target is torch.ops.aten.scaled_dot_product_attention.default:
                given = without_plain_mask(node, self._host_value)
            arguments, keywords = map_arg(given, source)
            rounds = mapping.rounds if self._settings.fast and wanted[0] == dtypes.float32 else ()
            arguments = [_rounded(x) if i in rounds else x for i, x in enumerate(arguments)]
            result = mapping.function(*arguments, **keywords)
            first = result if isinstance(result, Array) else result[0]
            halves = bool(rounds) or first.dtype == dtypes.float16
        if halves and mapping.keeps_float16 and wanted[0] == dtypes.float32:
            wanted = [dtypes.float16] * len(wanted)
        if not isinstance(result, Array):
            return [cast(x, dtype) for x, dtype in zip(result, wanted, strict=True)]
        return [cast(result, wanted[0])] if mapping.first_result_only else cast(result, wanted[0])

    def _combined(self, node: Node, mapping: Mapping) -> Array:
        dtype = None
        if mapping.elementwise == "promoted":
            dtype = self.dtype(node)
            dtype = dtypes.widened(dtype) if dtypes.is_float(dtype) else dtype
        elif mapping.elementwise == "compared":
            left, right = (_plain(example(x)) for x in node.args)
            dtype = held_as(self._settings.device, torch.result_type(left, right))

        def operand(source: Node) -> Any:
            value = self._widened(source)
            return cast(value, dtype) if isinstance(value, Array) and dtype is not None else value

        return _elementwise(mapping.function, *map_arg((node.args, node.kwargs), operand))


def _plain(value: Any) -> Any:
    """Something of the same kind and dtype, to ask PyTorch how it would promote."""
    if isinstance(value, Tensor):
        return torch.empty((1,) * min(value.ndim, 1), dtype=value.dtype)
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)


def _rounded(x: Array) -> Array:
    return x if x.dtype == dtypes.float16 else arranged(x, memory_order(x), dtypes.float16)
