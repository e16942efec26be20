"""An ATen graph as stages: recordings on the device, between operators that PyTorch runs."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from anygpu._array.array import Array
from anygpu._array.jit import jit
from anygpu.torch._constants import Constants
from anygpu.torch._folding import fold_into_weights
from anygpu.torch._nodes import example, example_tensors
from anygpu.torch._placement import Placement
from anygpu.torch._segment import Segment
from anygpu.torch._settings import Settings
from anygpu.torch._tensors import to_device, to_host_later


def _check_on_cpu(nodes: Sequence[Node]) -> None:
    for tensor in (tensor for node in nodes for tensor in example_tensors(node)):
        if tensor.device.type != "cpu":
            raise ValueError(
                f"anygpu takes a model and inputs on PyTorch's CPU, not on {tensor.device}; "
                'choose the GPU with options={"device": ...}'
            )


class Program:
    """It rewrites the graph. `weights` are the positions of the inputs that seldom change."""

    def __init__(
        self, module: GraphModule, weights: Collection[int], settings: Settings, gives_tensors: bool
    ) -> None:
        graph = module.graph
        given = graph.find_nodes(op="placeholder")
        _check_on_cpu(given)
        self.device, self.gives_tensors = settings.device, gives_tensors
        self.weights = [given[position] for position in weights]
        placement = Placement(graph, self.weights, settings.device, gives_tensors)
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


class Bound:
    """A program with one set of weights, as they are when it first needs them."""

    def __init__(self, program: Program, weights: Sequence[Tensor]) -> None:
        given = dict(zip(program.weights, (w.detach() for w in weights), strict=True))
        self._program = program
        self._constants = Constants(given | program.attributes, program.device)
        self.recordings: dict[Segment, Callable[..., list[Any]]] = {
            stage: jit(functools.partial(stage.trace, self._constants))
            for stage in program.stages
            if isinstance(stage, Segment)
        }

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        program = self._program
        values = _Values(program, self._constants, inputs)
        for stage in program.stages:
            if isinstance(stage, Segment):
                results = self.recordings[stage](*map(values.on_device, stage.inputs))
                values.made.update(zip(stage.outputs, results, strict=True))
            else:
                values.fetch(stage.all_input_nodes)
                arguments, keywords = map_arg((stage.args, stage.kwargs), values.on_host)
                function: Any = stage.target
                values.made[stage] = function(*arguments, **keywords)
        if program.gives_tensors:
            values.fetch([node for node in program.outputs if isinstance(node, Node)])
        place = values.on_host if program.gives_tensors else values.on_device
        return [place(node) if isinstance(node, Node) else node for node in program.outputs]


class _Values:
    """Of one call. Each is where it was made, and crosses to the other side at most once."""

    def __init__(self, program: Program, constants: Constants, inputs: Sequence[Any]) -> None:
        self._device, self._constants = program.device, constants
        self.made: dict[Node, Any] = dict(zip(program.inputs, inputs, strict=True))
        self._crossed: dict[Node, Any] = {}

    def _value(self, node: Node) -> Any:
        if node not in self.made:
            self.made[node] = self._constants.on_host(node)
        return self.made[node]

    def on_device(self, node: Node) -> Any:
        if not isinstance(value := self._value(node), Tensor):
            return value
        if node not in self._crossed:
            self._crossed[node] = to_device(value, self._device)
        return self._crossed[node]

    def fetch(self, nodes: Sequence[Node]) -> None:
        reads = {
            node: to_host_later(value, example(node).dtype)
            for node in nodes
            if isinstance(value := self.made.get(node), Array) and node not in self._crossed
        }
        self._crossed.update((node, read()) for node, read in reads.items())

    def on_host(self, node: Node) -> Any:
        """After `fetch`."""
        value = self._value(node)
        return self._crossed[node] if isinstance(value, Array) else value
