"""`torch.distributed` through gloo, which knows only the CPU: tensors go there and come back."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from anygpu.torch._device.kernels import Kernel

# Each leaves its results in its first argument.
_COLLECTIVES = """
    _allgather_base_ _reduce_scatter_base_ allgather_ allgather_coalesced_
    allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_ alltoall_ alltoall_base_
    barrier broadcast_ gather_ recv_ reduce_ reduce_scatter_
    reduce_scatter_tensor_coalesced_ scatter_
"""


def _on_host(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    return operator(*pytree.tree_map_only(Tensor, Tensor.cpu, arguments), **keywords)


def _there_and_back(operator: Any, targets: Any, *rest: Any, **keywords: Any) -> Any:
    """It waits, since nothing could copy the results back later."""
    copies = pytree.tree_map_only(Tensor, Tensor.cpu, targets)
    result = _on_host(operator, copies, *rest, **keywords)
    work = result[1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()
    with torch.no_grad():
        pytree.tree_map(Tensor.copy_, targets, copies)
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(pytree.tree_leaves(targets))
    c10d: Any = torch._C._distributed_c10d
    work = c10d._create_work_from_future(done).boxed()  # gloo's own can be waited for only once
    return (targets, work) if isinstance(result, tuple) else work


def kernels() -> Iterator[tuple[str, Kernel]]:
    if torch.distributed.is_available():
        yield "send", functools.partial(_on_host, torch.ops.c10d.send.default)
        for name in _COLLECTIVES.split():
            yield name, functools.partial(_there_and_back, getattr(torch.ops.c10d, name).default)
