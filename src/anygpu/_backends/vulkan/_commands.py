"""Command buffers, and recordings that are made of them."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from functools import partial

from anygpu._backends.vulkan import _bindings as vk
from anygpu._backends.vulkan._device import Device
from anygpu._backends.vulkan._loader import create, unconverted
from anygpu._backends.vulkan._program import Arena, Prepared
from anygpu._runtime.backend import Launch

_COMPUTE, _TRANSFER = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = vk.ACCESS_SHADER_READ_BIT | vk.ACCESS_SHADER_WRITE_BIT
_BETWEEN_LAUNCHES = vk.MemoryBarrier(
    srcAccessMask=vk.ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS
)
_BETWEEN_ANY = vk.MemoryBarrier(
    srcAccessMask=vk.ACCESS_SHADER_WRITE_BIT | vk.ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADER_ACCESS | vk.ACCESS_TRANSFER_READ_BIT | vk.ACCESS_TRANSFER_WRITE_BIT,
)
_BEFORE_HOST = vk.MemoryBarrier(
    srcAccessMask=vk.ACCESS_TRANSFER_WRITE_BIT, dstAccessMask=vk.ACCESS_HOST_READ_BIT
)

# One runs while the next is queued. A buffer that may be queued twice is slower on some drivers.
_EXCLUSIVE_COPIES = 2


def create_pool(device: Device, flags: int = 0) -> int:
    info = vk.CommandPoolCreateInfo(flags=flags, queueFamilyIndex=device.plan.survey.queue_family)
    return create(device.api.vkCreateCommandPool, device.handle, info)


class CommandBuffer:
    """Launches avoid ctypes' conversion of arguments, which is most of a call's cost."""

    def __init__(self, device: Device, pool: int, usage: int) -> None:
        self._api = api = device.api
        self.handle = handle = c_void_p()
        info = vk.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        api.vkAllocateCommandBuffers(device.handle, byref(info), byref(handle))
        self._begin = byref(vk.CommandBufferBeginInfo(flags=usage))
        self._pipeline: c_uint64 | None = None
        self._bind = unconverted(api.vkCmdBindPipeline)
        self._push = unconverted(api.vkCmdPushConstants)
        self._dispatch = unconverted(api.vkCmdDispatch)
        self.launch_barrier = self._barrier(_COMPUTE, _COMPUTE, _BETWEEN_LAUNCHES)
        self.full_barrier = self._barrier(_COMPUTE | _TRANSFER, _COMPUTE | _TRANSFER, _BETWEEN_ANY)
        self.host_barrier = self._barrier(_TRANSFER, vk.PIPELINE_STAGE_HOST_BIT, _BEFORE_HOST)

    def _barrier(self, before: int, after: int, memory: vk.MemoryBarrier) -> Callable[[], None]:
        stages, zero = (c_uint32(before), c_uint32(after)), c_uint32(0)
        barriers = (c_uint32(1), byref(memory), zero, None, zero, None)
        return partial(self._api.vkCmdPipelineBarrier, self.handle, *stages, zero, *barriers)

    def begin(self) -> None:
        self._pipeline = None
        self._api.vkBeginCommandBuffer(self.handle, self._begin)

    def launch(self, prepared: Prepared) -> None:
        handle = self.handle
        pipeline, layout, pushed, descriptors, (x, y, z) = prepared
        if pipeline is not self._pipeline:
            self._pipeline = pipeline
            self._bind(handle, vk.PIPELINE_BIND_POINT_COMPUTE, pipeline)
        if descriptors is not None:
            self._api.vkCmdBindDescriptorSets(
                handle, vk.PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1, byref(descriptors), 0, None
            )
        if pushed:
            self._push(handle, layout, vk.SHADER_STAGE_COMPUTE_BIT, 0, len(pushed), pushed)
        self._dispatch(handle, x, y, z)


class Recording:
    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._arena = Arena(device)
        self._pool = create_pool(device)
        self._reentrant: CommandBuffer | None = None
        self._last_batches = [0] * _EXCLUSIVE_COPIES
        try:
            self._launches = [
                (launch.barrier, launch.program.prepare(launch, self._arena)) for launch in launches
            ]
            self._copies = [self._encode(0) for _ in range(_EXCLUSIVE_COPIES)]
        except BaseException:
            self.destroy()
            raise

    def _encode(self, usage: int) -> CommandBuffer:
        commands = CommandBuffer(self._device, self._pool, usage)
        commands.begin()
        commands.full_barrier()
        for position, (barrier, prepared) in enumerate(self._launches):
            if barrier and position:
                commands.launch_barrier()
            commands.launch(prepared)
        self._device.api.vkEndCommandBuffer(commands.handle)
        return commands

    def claim(self, batch: int, finished: int) -> CommandBuffer:
        """A copy that may run in one batch, given the last batch known to have finished."""
        for position, last in enumerate(self._last_batches):
            if last <= finished:
                self._last_batches[position] = batch
                return self._copies[position]
        if self._reentrant is None:
            self._reentrant = self._encode(vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        return self._reentrant

    def destroy(self) -> None:
        pool, self._pool = self._pool, 0
        self._device.api.vkDestroyCommandPool(self._device.handle, pool, None)
        self._arena.destroy()
