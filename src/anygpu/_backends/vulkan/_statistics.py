"""What a driver's compiler says of a pipeline, in the same words for every driver."""

from ctypes import byref

from anygpu._backends.vulkan import _bindings as vk
from anygpu._backends.vulkan._device import Device
from anygpu._backends.vulkan._loader import enumerated
from anygpu._runtime.backend import Statistics

# Each driver has its own names. AMD's spills of scalar registers go to vector ones, not to memory.
_NAMES = {
    "registers": (
        "vgprs",
        "numusedvgprs",
        "max live registers",
        "gprs",
        "registers used",
        "register count",
    ),
    "spills": ("spilled vgprs", "spills", "spill count", "stp count"),
    "occupancy": ("subgroups per simd", "max waves per core", "threads"),
    "instructions": ("instructions", "instruction count"),
}


def read_statistics(device: Device, pipeline: int) -> Statistics:
    """Of a pipeline that was built to capture them."""
    found = enumerated(
        device.api.vkGetPipelineExecutableStatisticsKHR,
        vk.PipelineExecutableStatisticKHR,
        device.handle,
        byref(vk.PipelineExecutableInfoKHR(pipeline=pipeline)),
    )
    counts = (
        vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR,
        vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR,
    )
    reported = {x.name.decode().lower(): int(x.value.u64) for x in found if x.format in counts}
    return Statistics(
        **{
            field: next((reported[name] for name in names if name in reported), None)
            for field, names in _NAMES.items()
        }
    )
