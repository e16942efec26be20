"""Vulkan 1.1 and later, driven through ctypes, with kernels emitted as SPIR-V."""

from functools import partial

from anygpu._backends.vulkan._driver import VulkanDriver
from anygpu._backends.vulkan._loader import instance
from anygpu._backends.vulkan._plan import OPTIONS
from anygpu._backends.vulkan._survey import Survey
from anygpu._errors import DeviceError
from anygpu._runtime.backend import Adapter

__all__ = ["adapters"]


def adapters() -> list[Adapter]:
    found, refusals = [], []
    for handle in instance().physical_devices:
        survey = Survey(handle)
        if refusal := survey.refusal():
            refusals.append(f"{survey.name} {refusal}")
            continue
        opener = partial(VulkanDriver, handle)
        found.append(
            Adapter(survey.name, survey.driver, survey.kind, opener, OPTIONS, survey.layered)
        )
    if not found:
        raise DeviceError("; ".join(refusals) or "the Vulkan loader found no device")
    return found
