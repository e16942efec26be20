"""WebGPU through wgpu-native, which reaches Metal, Direct3D 12 and Vulkan; kernels become WGSL."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from anygpu._errors import DeviceError
from anygpu._runtime.backend import Adapter, Driver

if TYPE_CHECKING:
    from anygpu._backends.webgpu._survey import Survey

__all__ = ["adapters"]


@functools.cache
def _surveys() -> list[Survey]:
    from anygpu._backends.webgpu._native import ffi, instance, lib
    from anygpu._backends.webgpu._survey import Survey

    # Each enumeration asks every driver anew, so this does not count first.
    handles = ffi.new("WGPUAdapter[]", 256)
    count = lib.wgpuInstanceEnumerateAdapters(instance(), ffi.NULL, handles)
    return [Survey(handle) for handle in handles[0:count]]


def _open(survey: Survey, options: frozenset[str]) -> Driver:
    from anygpu._backends.webgpu._driver import WebGpuDriver

    return WebGpuDriver(survey, options)


def adapters() -> list[Adapter]:
    from anygpu._backends.webgpu._survey import OPTIONS

    found, refusals = [], []
    on_vulkan = {survey.product for survey in _surveys() if survey.api == "Vulkan"}
    for survey in _surveys():
        if refusal := survey.refusal():
            refusals.append(f"{survey.name} {refusal}")
            continue
        repeated = survey.api != "Vulkan" and survey.product in on_vulkan
        layered = repeated or survey.name.startswith("Microsoft Direct3D12")
        driver = f"wgpu on {survey.api}, {survey.driver}".rstrip(", ")
        opener = functools.partial(_open, survey)
        found.append(Adapter(survey.name, driver, survey.kind, opener, OPTIONS, layered))
    if not found:
        raise DeviceError("; ".join(refusals) or "wgpu found no Vulkan, Metal or Direct3D device")
    return found
