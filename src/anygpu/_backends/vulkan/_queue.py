"""Gathers commands into batches, submits them, and recycles what finished ones used.

Ctrl-C can strike when any call returns. So the state that tells whether a Vulkan call was made is
set just before that call, with no other call in between.
"""

from collections import deque
from ctypes import byref, c_uint64, c_void_p
from time import perf_counter

from anygpu._backends.vulkan import _bindings as vk
from anygpu._backends.vulkan._commands import CommandBuffer, Recording, create_pool
from anygpu._backends.vulkan._device import Device, Purpose
from anygpu._backends.vulkan._loader import create
from anygpu._backends.vulkan._program import Arena
from anygpu._errors import DeviceError
from anygpu._runtime.backend import Bytes, Kind

MAX_COMMANDS = 64  # in one batch, so that the device starts while the host is still queueing
_MAX_RUNNING = 16
_SPIN_SECONDS = 1e-3  # waking from a blocking wait can take longer than a small kernel
_BLOCK_NANOSECONDS = 50_000_000  # Python handles signals between waits
_STAGING_ALIGNMENT = 256


class Ring:
    """Mapped memory for transfers. Positions only grow, and count modulo the size."""

    def __init__(self, device: Device, size: int, purpose: Purpose) -> None:
        self.size = size
        self.piece = size // 4  # the host fills one while the device drains another
        self.allocation = device.allocate(size, purpose)
        self.mapped = device.map(self.allocation)
        self.reserved = 0
        self.released = 0


class Batch:
    """One submission, and all that must live until it has finished."""

    def __init__(self, device: Device) -> None:
        self.pool = create_pool(device, vk.COMMAND_POOL_CREATE_TRANSIENT_BIT)
        self.fence = c_uint64(create(device.api.vkCreateFence, device.handle, vk.FenceCreateInfo()))
        self.fences = byref(self.fence)
        self.arena = Arena(device)
        self.buffers: list[CommandBuffer] = []
        self.buffers_used = 0
        self.order = (c_void_p * (2 * MAX_COMMANDS + 2))()  # a replay takes up to two places
        self.submit = vk.SubmitInfo(pCommandBuffers=self.order)
        self.commands = 0
        self.reads: list[tuple[Bytes, Bytes]] = []  # each result, and where it will arrive
        self.ring_positions = (0, 0)


class Queue:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._api = device.api
        self._handle = c_void_p()
        survey = device.plan.survey
        self._api.vkGetDeviceQueue(device.handle, survey.queue_family, 0, byref(self._handle))
        # Spinning would take a core from a device that is itself the CPU.
        self._spin_seconds = 0.0 if survey.kind is Kind.SOFTWARE else _SPIN_SECONDS
        self.uploads = Ring(device, 32 << 20, Purpose.UPLOADS)
        self.downloads = Ring(device, 16 << 20, Purpose.DOWNLOADS)
        self.submitted = 0  # batches are numbered from 1
        self._finished = 0
        self._running: deque[Batch] = deque()
        self._spare: list[Batch] = []
        self._batch: Batch | None = None
        self._open: CommandBuffer | None = None

    def batch(self) -> Batch:
        """The batch to which one more command is about to be added."""
        if self._batch is not None and self._batch.commands >= MAX_COMMANDS:
            self.flush()
        batch = self._batch or self._start_batch()
        batch.commands += 1
        return batch

    def commands(self, batch: Batch) -> CommandBuffer:
        """Where that command goes."""
        if self._open is not None:
            return self._open
        if batch.buffers_used == len(batch.buffers):
            once = vk.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
            batch.buffers.append(CommandBuffer(self._device, batch.pool, once))
        commands = batch.buffers[batch.buffers_used]
        batch.buffers_used += 1
        commands.begin()
        self._open = commands
        return commands

    def replay(self, recording: Recording) -> None:
        batch = self.batch()
        commands = recording.claim(self.submitted + 1, self._finished)
        self._close(batch)
        batch.order[batch.submit.commandBufferCount] = commands.handle
        batch.submit.commandBufferCount += 1

    def reserve(self, ring: Ring, size: int) -> int:
        """The offset of at most `ring.piece` bytes for the next command, waiting for room."""
        if self._batch is not None and self._batch.commands >= MAX_COMMANDS:
            self.flush()  # now, or the bytes would be released with the batch before their own
        start = ring.reserved
        if start % ring.size + size > ring.size:
            start += -start % ring.size
        end = start + size + -size % _STAGING_ALIGNMENT
        while end - ring.released > ring.size:
            if not self._running:
                self.flush()
            if not self._running:  # left over from a command that was interrupted
                ring.released = ring.reserved
            self.wait(min(self._finished + 1, self.submitted))
        ring.reserved = end
        return start % ring.size

    def flush(self) -> None:
        batch = self._batch
        if batch is None or not batch.commands:
            return
        if batch.reads:
            self.commands(batch).host_barrier()
        self._close(batch)
        submit, arguments = self._api.vkQueueSubmit, (self._handle, 1, byref(batch.submit))
        batch.ring_positions = (self.uploads.reserved, self.downloads.reserved)
        self._batch = None
        self._running += (batch,)
        self.submitted += 1
        try:
            submit(*arguments, batch.fence)
        except (MemoryError, DeviceError):
            self.submitted -= 1
            self._batch = self._running.pop()
            raise
        self._start_batch()  # while the device is busy, not when the next command is waiting

    def wait(self, batch_number: int) -> None:
        """Wait for a submitted batch, and deliver the reads up to it."""
        api, device = self._api, self._device.handle
        while self._finished < batch_number:
            batch = self._running[0]
            status, deadline = api.vkGetFenceStatus, perf_counter() + self._spin_seconds
            while status(device, batch.fence) != vk.SUCCESS:
                if perf_counter() >= deadline:
                    api.vkWaitForFences(device, 1, batch.fences, True, _BLOCK_NANOSECONDS)
            self._retire(batch)

    def settle(self) -> None:
        """Give running batches a moment to end, changing nothing that other threads may use."""
        for batch in list(self._running):
            self._api.vkWaitForFences(self._device.handle, 1, batch.fences, True, 1_000_000_000)

    def _close(self, batch: Batch) -> None:
        if (commands := self._open) is not None:
            end = self._api.vkEndCommandBuffer
            batch.order[batch.submit.commandBufferCount] = commands.handle
            batch.submit.commandBufferCount += 1
            self._open = None
            end(commands.handle)

    def _retire(self, batch: Batch) -> None:
        for result, staged in batch.reads:
            result[:] = staged
        batch.reads = []
        self.uploads.released, self.downloads.released = batch.ring_positions
        self._finished += 1
        del self._running[0]
        self._spare.append(batch)

    def _start_batch(self) -> Batch:
        api, device = self._api, self._device.handle
        if not self._spare and self._running:
            oldest = self._running[0]
            if api.vkGetFenceStatus(device, oldest.fence) == vk.SUCCESS:
                self._retire(oldest)
            elif len(self._running) >= _MAX_RUNNING:
                self.wait(self._finished + 1)
        if self._spare:
            batch = self._spare.pop()
            api.vkResetFences(device, 1, batch.fences)
            api.vkResetCommandPool(device, batch.pool, 0)
            batch.arena.reset()
            batch.commands = batch.buffers_used = batch.submit.commandBufferCount = 0
        else:
            batch = Batch(self._device)
        self._batch = batch
        return batch
