"""All that `register` replaces in PyTorch, for want of a hook."""

from __future__ import annotations

import ctypes
import functools
import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_storage
from torch.utils import _pytree as pytree
from wrapt import register_post_import_hook

from anygpu.torch._device import generator, module, tensors
from anygpu.torch._device.memory import check_index
from anygpu.torch._device.state import NAME

_NOT_SHARED = f"processes cannot share a tensor on '{NAME}'; send its .cpu()"
_set_aside: list[BaseException] = []


def _allocate_storages() -> None:
    """The device has no C++ allocator, so `torch.load`, `deepcopy` and `pickle` would crash."""
    original: Any = torch.UntypedStorage.__new__

    def new(cls: Any, *arguments: Any, device: Any = None, **keywords: Any) -> Any:
        if device is None:
            return original(cls, *arguments, **keywords)
        if torch.device(device).type != NAME:
            return original(cls, *arguments, device=device, **keywords)
        check_index(torch.device(device))
        if arguments and not isinstance(arguments[0], int):
            return torch.tensor(arguments[0], dtype=torch.uint8, device=device).untyped_storage()
        return tensors.torch_storage(tensors.new_memory(arguments[0] if arguments else 0))

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _allocate_like_storages() -> None:
    """`storage.new()` asks the storage's own allocator, and ours have none."""
    original = torch.UntypedStorage.new

    def new(storage: Any) -> Any:
        ours = storage.device.type == NAME
        return torch.UntypedStorage(device=storage.device) if ours else original(storage)  # type: ignore[no-untyped-call]

    torch.UntypedStorage.new = new  # type: ignore[method-assign, assignment]


def _file_storages_through_host() -> None:
    """For `pickle`, PyTorch would reach a storage by its address, and ours are made up."""
    storages: Any = torch.UntypedStorage
    write, read = storages._write_file, storages._set_from_file

    def write_file(storage: Any, *arguments: Any) -> Any:
        return write(storage.cpu() if storage.device.type == NAME else storage, *arguments)

    def set_from_file(storage: Any, *arguments: Any) -> Any:
        if storage.device.type != NAME:
            return read(storage, *arguments)
        return storage.copy_(read(storages(storage.nbytes()), *arguments))

    storages._write_file, storages._set_from_file = write_file, set_from_file


def _refuse_for_storages(name: str, reason: str) -> None:
    """`share_memory_` would do nothing, so a child process would train a copy without a word.
    `resize_` would ask for C++ hooks."""
    original = getattr(torch.UntypedStorage, name)

    def refuse(storage: Any, *arguments: Any, **keywords: Any) -> Any:
        if storage.device.type == NAME:
            raise RuntimeError(reason)
        return original(storage, *arguments, **keywords)

    setattr(torch.UntypedStorage, name, refuse)


def _uploaded(host: Any) -> Any:
    return tensors.torch_storage(tensors.new_memory(host.nbytes())).copy_(host)


def _send_batches_through_host() -> None:
    """Processes cannot share the device's memory. A worker of a `DataLoader` would meet that in
    its sending thread, and the loader would wait for ever. Its batches may as well be copies."""

    def reduce(storage: Any) -> Any:
        if storage.device.type != NAME:
            return reduce_storage(storage)  # type: ignore[no-untyped-call]
        if torch.utils.data.get_worker_info() is None:
            raise RuntimeError(_NOT_SHARED)
        return _uploaded, (storage.cpu(),)

    ForkingPickler.register(torch.UntypedStorage, reduce)


def _make_generators() -> None:
    """PyTorch's class would ask the device's C++ hooks, and cannot be changed."""
    torch.Generator = generator.Generator  # type: ignore[misc]


def _break_graphs_at_generators(script_object: Any) -> None:
    """Dynamo does so for PyTorch's own class. It would try to trace ours."""
    variable = script_object.TorchScriptObjectVariable
    matches = variable.is_matching_cls
    variable.is_matching_cls = staticmethod(
        lambda kind: kind is not generator.DeviceGenerator and matches(kind)
    )


@functools.cache
def device_guard() -> Any:
    """When a hook raises in the backward pass, PyTorch asks this object for its type while the
    exception is still pending, and would abort. So it takes the exception aside."""
    kind, raise_pending = torch._C._autograd.DeviceType.PrivateUse1, ctypes.pythonapi.PyErr_Occurred

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            try:
                raise_pending()  # as any call through `pythonapi` does
            except BaseException as error:
                _set_aside.append(error)
            return kind

    return Guard()


def _run_backward_here() -> None:
    """PyTorch would hand the pass to a thread of the device's, in which our operators are slower.

    And without the exception that the guard took aside, it would end in a SystemError.
    """
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(*arguments: Any, **keywords: Any) -> Any:
        _set_aside.clear()
        try:
            with autograd.set_multithreading_enabled(False):
                return original(*arguments, **keywords)
        except SystemError:
            if not _set_aside:
                raise
        raise _set_aside.pop()

    autograd._engine_run_backward = run_backward


def _skip_pinning() -> None:
    """PyTorch asks the registered device for pinned memory, as `DataLoader` does, and would raise.
    Our uploads go through buffers of our own, so any memory will do."""

    def pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"only CPU tensors can be pinned, not one on {tensor.device}")
        return tensor

    Tensor.pin_memory = pin_memory  # type: ignore[method-assign, assignment]

    offloading: Any = torch.autograd.graph.save_on_cpu
    start = offloading.__init__

    def start_unpinned(hooks: Any, pin_memory: bool = False, device_type: str = "cuda") -> None:
        start(hooks, False, device_type)

    offloading.__init__ = start_unpinned


def _scatter_to_one_device() -> None:
    """`DataParallel` would move a model to CUDA if there is any, and always use its `scatter`."""
    wrapper: Any = torch.nn.DataParallel
    start, original = wrapper.__init__, wrapper.scatter

    def start_here(
        model: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        if any(each.device.type not in ("cpu", NAME) for each in module.parameters()):
            start(model, module, device_ids, output_device, dim)
            return
        torch.nn.Module.__init__(model)
        model.src_device_obj, model.dim = torch.device(NAME, 0), dim
        model.device_ids, model.output_device = device_ids or [0], 0
        model.module = module.to(NAME)

    def scatter(model: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        if model.src_device_obj.type != NAME:
            return original(model, inputs, kwargs, device_ids)
        for index in device_ids:
            module.set_device(index)
        return pytree.tree_map_only(Tensor, lambda x: x.to(NAME), ((inputs,), (kwargs or {},)))

    wrapper.__init__, wrapper.scatter = start_here, scatter


def _save_from_any_device(filesystem: Any) -> None:
    """The usual loader of distributed checkpoints copies from one kind of device, CUDA first."""
    filesystem._OverlappingCpuLoader = lambda resolve, **_: filesystem._SerialCpuLoader(resolve)


def _compile_by_default() -> None:
    """`torch.compile` with no backend means Inductor, which cannot write code for the device."""
    inductor: Any = torch._TorchCompileInductorWrapper
    original = inductor.__call__

    def compile_graph(settings: Any, graph: Any, inputs: Any, **keywords: Any) -> Any:
        from anygpu.torch._device import compiling  # it imports Dynamo, which takes seconds

        if not compiling.uses_device(graph):
            return original(settings, graph, inputs, **keywords)
        if settings.config:
            warnings.warn(f"Inductor's mode and options have no effect on '{NAME}'", stacklevel=1)
        return compiling.compile_on_device(graph, inputs, {})

    inductor.__call__ = compile_graph


def _answer_accelerator() -> None:
    """These go to the C++ allocator and device guard."""
    same = """
        current_stream empty_cache empty_host_cache max_memory_allocated max_memory_reserved
        memory_allocated memory_reserved memory_stats reset_accumulated_memory_stats
        reset_peak_memory_stats synchronize
    """
    answers = {name: getattr(module, name) for name in same.split()}
    for name, answer in (answers | {"get_memory_info": module.mem_get_info}).items():
        for place in (torch.accelerator, torch.accelerator.memory):
            if hasattr(place, name):
                setattr(place, name, answer)


def apply() -> None:
    _allocate_storages()
    _allocate_like_storages()
    _file_storages_through_host()
    _refuse_for_storages("share_memory_", _NOT_SHARED)
    _refuse_for_storages("resize_", f"a storage on '{NAME}' cannot be resized, but a tensor can")
    _send_batches_through_host()
    _make_generators()
    _run_backward_here()
    _skip_pinning()
    _scatter_to_one_device()
    _compile_by_default()
    _answer_accelerator()
    register_post_import_hook(_break_graphs_at_generators, "torch._dynamo.variables.script_object")
    register_post_import_hook(_save_from_any_device, "torch.distributed.checkpoint.filesystem")
