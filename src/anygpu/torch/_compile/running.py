"""Runs a program's stages, and moves values between them."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.fx import Node, map_arg

from anygpu._compiler.jit import jit
from anygpu._core.array import Array, upload
from anygpu.torch._aten.tensors import to_device, to_host_later
from anygpu.torch._compile.constants import Constants
from anygpu.torch._compile.nodes import example
from anygpu.torch._compile.program import Program
from anygpu.torch._compile.segment import Segment


class Bound:
    """A program with one set of weights, as they are when it first needs them."""

    def __init__(self, program: Program, weights: Sequence[Tensor]) -> None:
        given = dict(zip(program.weights, (w.detach() for w in weights), strict=True))
        self._program = program
        self._constants = Constants(given | program.attributes, program.device)
        self._recordings: dict[Segment, Callable[..., list[Any]]] = {
            stage: jit(functools.partial(stage.trace, self._constants))
            for stage in program.stages
            if isinstance(stage, Segment)
        }

    def start(self, inputs: Sequence[Any]) -> Call:
        return Call(self._program, self._constants, self._recordings, inputs)


class Call:
    """The device starts at once. Nothing that PyTorch could notice happens before `finish`."""

    def __init__(
        self,
        program: Program,
        constants: Constants,
        recordings: Mapping[Segment, Callable[..., list[Any]]],
        inputs: Sequence[Any],
    ) -> None:
        self._program, self._recordings = program, recordings
        self._values = _Values(program, constants, inputs)
        self._stages = deque(program.stages)
        self._run_on_device()

    def _run_on_device(self) -> None:
        """Up to the next stage on the host, or the end, with what is needed there on its way."""
        values, stages = self._values, self._stages
        if stages and isinstance(segment := stages[0], Segment):
            stages.popleft()
            results = self._recordings[segment](*map(values.on_device, segment.inputs))
            values.made.update(zip(segment.outputs, results, strict=True))
        if stages:
            values.fetch(cast(Node, stages[0]).all_input_nodes)
        elif self._program.gives_tensors:
            values.fetch(self._program.outputs)

    def finish(self) -> list[Any]:
        program, values = self._program, self._values
        while self._stages:
            node: Any = self._stages.popleft()
            values.wait()
            arguments, keywords = map_arg((node.args, node.kwargs), values.on_host)
            values.made[node] = node.target(*arguments, **keywords)
            self._run_on_device()
        values.wait()
        place = values.on_host if program.gives_tensors else values.on_device
        return [place(node) if isinstance(node, Node) else node for node in program.outputs]

    def abandon(self) -> None:
        """For a call with old weights, whose bad indices must not be blamed on the next."""
        device = self._program.device
        with contextlib.suppress(IndexError):
            self._values.wait()
            upload(np.zeros(1, np.int32), device)._read_later()()


class _Values:
    """Of one call. Each is where it was made, and crosses to the other side at most once."""

    def __init__(self, program: Program, constants: Constants, inputs: Sequence[Any]) -> None:
        self._device, self._constants = program.device, constants
        self.made: dict[Node, Any] = dict(zip(program.inputs, inputs, strict=True))
        self._crossed: dict[Node, Any] = {}
        self._reads: dict[Node, Callable[[], Tensor]] = {}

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

    def fetch(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            value = self.made.get(node) if isinstance(node, Node) else None
            if isinstance(value, Array) and node not in self._crossed and node not in self._reads:
                self._reads[node] = to_host_later(value, example(node).dtype)

    def wait(self) -> None:
        self._crossed.update((node, read()) for node, read in self._reads.items())
        self._reads.clear()

    def on_host(self, node: Node) -> Any:
        """After `fetch` and `wait`."""
        value = self._value(node)
        return self._crossed[node] if isinstance(value, Array) else value
