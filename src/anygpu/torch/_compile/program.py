"""An ATen graph as stages: recordings on the device, between operators that PyTorch runs."""

from __future__ import annotations

import copy
import itertools
import operator
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from anygpu.torch._compile.folding import fold_into_weights
from anygpu.torch._compile.nodes import example_tensors
from anygpu.torch._compile.placement import Placement
from anygpu.torch._compile.segment import Segment
from anygpu.torch._compile.settings import Settings


def _check_on_cpu(nodes: Sequence[Node]) -> None:
    for tensor in (tensor for node in nodes for tensor in example_tensors(node)):
        if tensor.device.type != "cpu":
            raise ValueError(
                f"anygpu takes a model and inputs on PyTorch's CPU, not on {tensor.device}; "
                'choose the GPU with options={"device": ...}'
            )


class Program:
    """`weights` are the positions of the inputs that seldom change."""

    def __init__(
        self, module: GraphModule, weights: Collection[int], settings: Settings, gives_tensors: bool
    ) -> None:
        graph = copy.deepcopy(module.graph)  # which is rewritten below
        given = graph.find_nodes(op="placeholder")
        _check_on_cpu(given)
        self.device, self.gives_tensors = settings.device, gives_tensors
        self.weights = [given[position] for position in weights]
        placement = Placement(graph, self.weights, gives_tensors)
        self._unreported = list(placement.lacking)
        if settings.strict and placement.lacking:
            raise NotImplementedError(
                f"anygpu lacks {'; '.join(placement.lacking)}, and strict is set; "
                "without it, PyTorch runs such operators"
            )
        fold_into_weights(graph, placement.ours, placement.constants, settings)
        constants, hosted, ours = placement.constants, placement.hosted, set(placement.ours)
        self.inputs = [node for node in given if node not in constants]
        self.outputs: Any = graph.output_node().args[0]
        self.attributes = {
            node: operator.attrgetter(node.target)(module)
            for node in graph.find_nodes(op="get_attr")
        }
        calls = [n for n in graph.nodes if n.op == "call_function" and n not in constants]
        self.stages: list[Segment | Node] = []
        for on_host, run in itertools.groupby(calls, hosted.__contains__):
            nodes = list(run)
            self.stages += nodes if on_host else [Segment(nodes, ours, constants, settings)]

    def report_gaps(self) -> None:
        while self._unreported:
            warnings.warn(
                f"anygpu lacks {self._unreported.pop(0)}, so PyTorch runs it on the CPU; "
                "the option strict makes this an error",
                stacklevel=2,
            )
