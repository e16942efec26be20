"""Tells PyTorch of the device."""

from __future__ import annotations

import functools
import operator
import warnings
from types import FunctionType
from typing import Any

import torch
from torch.utils import backend_registration

from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device
from anygpu.random import Generator
from anygpu.torch._device import (  # noqa: F401  (some only add their kernels)
    attention,
    autocast,
    dispatch,
    distributed,
    draws,
    filling,
    foreach,
    library_patches,
    mixed_convolution,
    module,
    optimizers,
    patches,
    state,
)
from anygpu.torch._device.fusing import Fused
from anygpu.torch._device.kernels import COMPOSITES, DIFFERENTIATED
from anygpu.torch._device.mapped import Mapped
from anygpu.torch._device.state import NAME

_HOOKS = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._from_dlpack",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_C._are_functorch_transforms_active",
    "autograd._engine_run_backward",
    "_C._should_allow_numbers_as_tensors",
    "_TorchCompileInductorWrapper",
    "library.Library.fallback",
)
_libraries: list[torch.library.Library] = []  # a library's kernels go when it does


def _check_pytorch() -> None:
    for hook in _HOOKS:
        try:
            operator.attrgetter(hook)(torch)
        except AttributeError:
            raise RuntimeError(
                f"PyTorch {torch.__version__} lacks torch.{hook}, which the device '{NAME}' needs; "
                "it is tested with PyTorch 2.11 and 2.13"
            ) from None
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"PyTorch has room for one outside device, and '{taken}' has taken it")


def _library(namespace: str, kind: str) -> Any:
    _libraries.append(torch.library.Library(namespace, kind))  # type: ignore[no-untyped-call]
    return _libraries[-1]


def _hide_from_dynamo(function: Any) -> None:
    """At a graph break it would compile the kernel's own Python, and all that this calls.

    A mark on the code costs nothing for each call, as `torch.compiler.disable` would.
    """
    while isinstance(function, functools.partial):
        function = function.func
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    if isinstance(function, Fused | Mapped):
        function = type(function).__call__
    if isinstance(function, FunctionType):
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _implement(library: Any, target: Any, function: Any, key: str) -> None:
    _hide_from_dynamo(function)
    library.impl(target, function, key)


def _run(target: Any, *arguments: Any, **keywords: Any) -> Any:
    return dispatch.kernel_for(target)(*arguments, **keywords)


def _refuse_layout(target: Any, *_: Any, **__: Any) -> None:
    raise NotImplementedError(
        f"the device '{NAME}' has no sparse, nested or quantized tensors, which {target} needs; "
        "for an embedding, pass sparse=False"
    )


def _add_kernels() -> None:
    aten, everything = _library("aten", "IMPL"), _library("_", "IMPL")
    attention.define(_library(NAME, "DEF"))
    everything.fallback(_run, "PrivateUse1")
    for layout in ("Sparse", "SparseCsr", "NestedTensor", "Quantized"):
        everything.fallback(_refuse_layout, f"{layout}PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for target in dispatch.overriding():
        _implement(aten, target, dispatch.kernel_for(target), "PrivateUse1")
    for target, function in foreach.kernels():
        _implement(aten, target, function, "PrivateUse1")
    for target, function in COMPOSITES.items():
        _implement(aten, target, function, "PrivateUse1")
        _implement(aten, target, function, "AutogradPrivateUse1")
    for target, function in DIFFERENTIATED.items():
        _implement(
            aten, target, dispatch.by_parts_for_autograd(target, function), "AutogradPrivateUse1"
        )
    for key in ("Conjugate", "Negative"):  # PyTorch resolves both by copying, which ends here
        _implement(aten, "_copy_from", torch.library.fallthrough_kernel, key)
    for target, function in (*autocast.kernels(), *mixed_convolution.kernels()):
        _implement(aten, target, function, "AutocastPrivateUse1")
    c10d = _library("c10d", "IMPL")
    with warnings.catch_warnings():  # PyTorch's kernels would ask gloo for our device
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, function in distributed.kernels():
            _implement(c10d, name, function, "PrivateUse1")


def register(device: Device | str | None = None, *, strict: bool = False) -> None:
    """Make "anygpu" a PyTorch device, for `model.to("anygpu")`, in this process and for good.

    `device` defaults to `$ANYGPU_DEVICE`, else the best. An operator that we lack runs on the CPU
    after one warning; with `strict`, it is an error. A later call may change only `strict`.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"register: strict is True or False, not {strict!r}")
    if state.registered:
        if device is not None and get_device(device) is not state.current().device:
            raise ValueError(f"PyTorch's device '{NAME}' is {state.current().device} for good")
        state.current().strict = strict
        return
    chosen = get_device(device)
    _check_pytorch()
    state.registered.append(state.Registration(chosen, strict, Generator(0, device=chosen)))
    draws.seed(torch.initial_seed())
    backend_registration._setup_privateuseone_for_python_backend(
        NAME, module, device_guard=patches.device_guard()
    )
    _add_kernels()
    for function in (_run, patches.device_guard().type_.__func__, module.current_stream):
        _hide_from_dynamo(function)
    patches.apply()
    library_patches.apply()
