"""OpenCL 1.2 and later through pyopencl, with kernels emitted as OpenCL C."""

from functools import partial

from anygpu._errors import DeviceError
from anygpu._runtime.backend import Adapter

__all__ = ["adapters"]


def adapters() -> list[Adapter]:
    # Imported here, so that the emitter works without pyopencl.
    from anygpu._backends.opencl._driver import OpenClDriver
    from anygpu._backends.opencl._loader import devices
    from anygpu._backends.opencl._survey import OPTIONS, Survey

    found, refusals = [], []
    for survey in map(Survey, devices()):
        if refusal := survey.refusal():
            refusals.append(f"{survey.name} {refusal}")
            continue
        opener = partial(OpenClDriver, survey)
        found.append(
            Adapter(survey.name, survey.driver, survey.kind, opener, OPTIONS, survey.layered)
        )
    if not found:
        raise DeviceError("; ".join(refusals) or "no OpenCL driver found a device")
    return found
