"""The backend of `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch.fx import GraphModule

from anygpu.torch._decompositions import decompositions, keeping_ours_whole, without_onednn
from anygpu.torch._program import Program
from anygpu.torch._settings import Settings
from anygpu.torch._watching import WeightCache


class _InferenceOnly(torch.autograd.Function):
    """Ties results to the inputs, so that `backward` fails rather than finding nothing to do."""

    @staticmethod
    def forward(context: Any, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            'backend="anygpu" is for inference and has no backward(); '
            "train the module that was not compiled"
        )


def _compile_aten(settings: Settings, module: GraphModule, inputs: Sequence[Any]) -> Any:
    facts: Any = TracingContext.get().fw_metadata
    weights = [
        position
        for position in facts.static_input_indices
        if isinstance(inputs[position], Tensor) and not facts.input_info[position].mutates_data
    ]
    make_program = functools.partial(Program, module, settings=settings, gives_tensors=True)
    cache = WeightCache(make_program, weights)

    def run(given: list[Any]) -> list[Any]:
        return cache.run(given)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _without_gradient_switches(module: GraphModule) -> bool:
    """Removes them, and says whether gradients are on when the graph ends."""
    enabled = torch.is_grad_enabled()
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        enabled = node.args[0]
        module.graph.erase_node(node)
    module.recompile()
    return enabled


def _needing_gradients(nodes: Any) -> list[int]:
    examples = (getattr(node, "meta", {}).get("example_value") for node in nodes)
    return [i for i, value in enumerate(examples) if getattr(value, "requires_grad", False)]


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Named by the package's entry point. PyTorch calls it for each graph that it captures."""
    if mode is not None:
        raise ValueError(f"anygpu has no mode {mode!r}; its options are device, precision, strict")
    compiler: Any = functools.partial(_compile_aten, Settings.of(options or {}))
    sources = _needing_gradients(module.graph.find_nodes(op="placeholder"))
    tied = _needing_gradients(module.graph.output_node().args[0])
    ends_enabled = _without_gradient_switches(module)
    with torch.no_grad(), keeping_ours_whole(), without_onednn():
        compiled = aot_module_simplified(module, inputs, compiler, decompositions=decompositions())
    if not ends_enabled and not torch.is_grad_enabled() and not tied:
        return compiled

    def run(*given: Any) -> list[Any]:
        with torch.no_grad():
            results = list(compiled(*given))
        if tied:
            with torch.enable_grad():
                marked = _InferenceOnly.apply(  # type: ignore[no-untyped-call]
                    [results[i] for i in tied], *(given[i] for i in sources)
                )
            for position, result in zip(tied, marked, strict=True):
                results[position] = result
        torch.set_grad_enabled(ends_enabled)
        return results

    return run
