"""Decides what runs where: once on the weights, on the device, or in PyTorch at every call."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection

import torch
from torch.fx import Graph, Node, map_arg

from anygpu.torch._aten import OPERATORS
from anygpu.torch._aten.tensors import is_held
from anygpu.torch._compile.nodes import example, example_tensors, is_pure, is_view, operator_name

aten = torch.ops.aten

# These use only the shape and dtype of their first argument.
SHAPE_READERS = {aten.sym_size.int, aten.sym_numel.default, aten.full_like.default}
# These hand a value to Python, so they are no gap in our operators.
_READS = {aten._local_scalar_dense.default, aten.sym_stride.int, aten.sym_storage_offset.default}
_TRAINING = {aten.native_dropout.default, aten._native_batch_norm_legit_functional.default}


def _lacking(node: Node) -> str | None:
    """Why we cannot run it, in words that follow its name."""
    mapping = OPERATORS.get(node.target)
    if mapping is None or mapping.eager_only:
        return " (call `model.eval()` for inference)" if node.target in _TRAINING else ""
    found = [t.dtype for each in (node, *node.all_input_nodes) for t in example_tensors(each)]
    if foreign := [dtype for dtype in found if not is_held(dtype)]:
        return f" of {foreign[0]}"
    return mapping.refuses(found, *map_arg((node.args, node.kwargs), example))


def _base(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


class Placement:
    """`hosted` nodes run in PyTorch at every call, and `lacking` names those that count as gaps.

    Nodes that are neither hosted nor constants are traced: `ours` on the device, and the rest,
    which depend on sizes but on no input's values, by PyTorch once for each set of shapes.
    """

    def __init__(self, graph: Graph, weights: Collection[Node], keeps_aliases: bool) -> None:
        self._graph = graph
        self.constants = set(weights)
        self.hosted: set[Node] = set()
        self.ours: list[Node] = []
        self.lacking: dict[str, None] = {}
        self._varying: set[Node] = set()
        self._sized: set[Node] = set()
        self._tidy()
        for node in list(graph.nodes):
            self._place(node)
        if keeps_aliases:
            self._keep_aliases(graph.output_node())
            graph.eliminate_dead_code(lambda node: node.op != "call_function" or not is_view(node))

    def _tidy(self) -> None:
        for node in list(self._graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:
                self._graph.erase_node(node)
            elif node.target is operator.getitem:
                node.args[0].append(node)  # so that no tuple passes between stages
        self._graph.eliminate_dead_code()

    def _place(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if node.op == "output" or node in self.constants:
            return
        if node.op == "placeholder":
            self._varying.update([node] if example_tensors(node) else [])
        elif node.op == "get_attr" or (is_pure(node) and self.constants.issuperset(inputs)):
            self.constants.add(node)
        elif node.target is operator.getitem:
            for group in (self._varying, self._sized, self.hosted):
                group.update([node] if inputs[0] in group else [])
        elif self._needs_no_values(node):
            self._sized.update([node] if example_tensors(node) else [])
        else:
            self._varying.update([node] if example_tensors(node) else [])
            if (reason := _lacking(node)) is None:
                self.ours.append(node)
            else:
                self._host(node, reason)

    def _needs_no_values(self, node: Node) -> bool:
        held = all(is_held(t.dtype) for t in example_tensors(node))
        blind = node.target in SHAPE_READERS or self._varying.isdisjoint(node.all_input_nodes)
        return held and blind and (is_pure(node) or node.target is aten._assert_scalar.default)

    def _host(self, node: Node, reason: str) -> None:
        self.hosted.add(node)
        self._varying.update(self._sized)  # they reach later stages as arrays
        name = operator_name(node)
        if node.target not in _READS and not name.startswith(("aten._assert", "aten.sym_")):
            self.lacking[name + reason] = None
        if name.startswith(("aten.as_strided", "aten.sym_st")):  # they see the memory behind a view
            node.update_arg(0, self._viewed_on_host(node.all_input_nodes[0], node))

    def _viewed_on_host(self, node: Node, user: Node) -> Node:
        """The same view, but taken by PyTorch of the tensor behind it."""
        if not is_view(node) or node in self.constants:
            return node
        source = self._viewed_on_host(node.all_input_nodes[0], user)
        with self._graph.inserting_before(user):
            copy = self._graph.node_copy(node)
        copy.update_arg(0, source)
        self.hosted.add(copy)
        return copy

    def _keep_aliases(self, output: Node) -> None:
        """Results that share memory with an input or with one another must still do so."""
        results = output.all_input_nodes
        uses = Counter(map(_base, results))
        for result in results:
            if _base(result).op == "placeholder" or uses[_base(result)] > 1:
                output.replace_input_with(result, self._viewed_on_host(result, output))
