"""Compiles a graph that `torch.compile` captured from a model on PyTorch's CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from anygpu.torch._compile.decompositions import decompositions, keeping_ours_whole, without_onednn
from anygpu.torch._compile.program import Program
from anygpu.torch._compile.settings import Settings
from anygpu.torch._compile.watching import WeightCache


class _InferenceOnly(torch.autograd.Function):
    """Ties results to the inputs, so that `backward` fails rather than finding nothing to do."""

    @staticmethod
    def forward(context: Any, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            'on the CPU, backend="anygpu" is for inference and has no backward(); to train, '
            'call anygpu.torch.register() and model.to("anygpu")'
        )


def _compile_aten(settings: Settings, module: GraphModule, inputs: Sequence[Any]) -> Any:
    facts: Any = TracingContext.get().fw_metadata
    weights = [
        position
        for position in facts.static_input_indices
        if isinstance(inputs[position], Tensor) and not facts.input_info[position].mutates_data
    ]
    make_program = functools.partial(Program, module, settings=settings, gives_tensors=True)
    cache = WeightCache(make_program, weights, settings.frozen)

    def run(given: list[Any]) -> list[Any]:
        return cache.run(given)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _needing_gradients(nodes: Any) -> list[int]:
    examples = (getattr(node, "meta", {}).get("example_value") for node in nodes)
    return [i for i, value in enumerate(examples) if getattr(value, "requires_grad", False)]


def _detach(module: GraphModule, inputs: Sequence[Node]) -> None:
    """So that no backward graph is made. Gradients that the graph takes itself are unaffected."""
    start = next(node for node in module.graph.nodes if node.op != "placeholder")
    with module.graph.inserting_before(start):
        for node in inputs:
            detached = module.graph.call_method("detach", (node,))
            node.replace_all_uses_with(detached)
            detached.args = (node,)
    module.recompile()


def compile_for_inference(
    module: GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    given = module.graph.find_nodes(op="placeholder")
    sources = _needing_gradients(given)
    tied = _needing_gradients(module.graph.output_node().args[0])
    _detach(module, [given[i] for i in sources])
    compiler: Any = functools.partial(_compile_aten, settings)
    with keeping_ours_whole(), without_onednn():
        compiled = aot_module_simplified(module, inputs, compiler, decompositions=decompositions())

    def run(*given: Any) -> list[Any]:
        try:
            results = list(compiled(*given))
        except (IndexError, ZeroDivisionError):
            module(*given)  # the device knows only that a value was refused; PyTorch says which
            raise
        if tied:
            with torch.enable_grad():
                marked = _InferenceOnly.apply(  # type: ignore[no-untyped-call]
                    [results[i] for i in tied], *(given[i] for i in sources)
                )
            for position, result in zip(tied, marked, strict=True):
                results[position] = result
        return results

    return run
