"""An open device: its memory, its compiled kernels and its queue."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import numpy as np

from anygpu._errors import DeviceError, DeviceLostError
from anygpu._interrupts import SureExit, after_fork, fork_safe_lock
from anygpu._runtime import profiler
from anygpu._runtime.backend import (
    Adapter,
    Bytes,
    Capabilities,
    Driver,
    HostDriver,
    Kind,
    Launch,
    Span,
)
from anygpu._runtime.compiling import compiled
from anygpu._runtime.deferred import DeferredErrors
from anygpu._runtime.hazards import Hazards
from anygpu._runtime.launcher import Command, Program, binding_limit
from anygpu._runtime.masking import SAFE, currently_off, in_safe_mode, masked
from anygpu._runtime.pacing import FIRST_WORK, measured_work
from anygpu._runtime.pool import Allocator, Pool
from anygpu._runtime.recording import Recording
from anygpu._runtime.storage import Storage
from anygpu.lang._builder import Shape
from anygpu.lang._function import Function
from anygpu.lang._target import Target

P = ParamSpec("P")
T = TypeVar("T")

CHECKED = "checked"  # tests every memory access of every kernel
_MOST_DISCARDED = 16
_WORTH_STARTING = 2e8  # operations that take a fast GPU longer than a submission takes the host
_WORK_WITHOUT_WATCHDOG = 4e10  # so that Ctrl-C is still soon seen
_NO_PLACES: Mapping[Storage, Span] = {}


class _DriverLock(SureExit):
    """`with device._locked as driver` holds the driver, opening it on first use."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._acquisitions = iter(device._lock.acquire, False)
        self.close = device._lock.release

    def __enter__(self) -> Driver:  # type: ignore[override]
        device = self._device
        if device._failure is not None:
            raise type(device._failure)(*device._failure.args)
        driver = device._driver or device._open()
        for _ in self._acquisitions:  # Ctrl-C can strike after a call, but not after this
            break
        return driver


class _Once(Generic[T]):
    """As `functools.cached_property`, under the device's lock rather than one of its own."""

    def __init__(self, make: Callable[[Device], T]) -> None:
        self._make = make

    def __get__(self, device: Device, owner: type) -> T:
        if device is None:
            return self
        with device._locked:
            if self._make.__name__ not in vars(device):
                setattr(device, self._make.__name__, self._make(device))
        return cast(T, getattr(device, self._make.__name__))


def _noting_loss(
    method: Callable[Concatenate[Device, P], T],
) -> Callable[Concatenate[Device, P], T]:
    @functools.wraps(method)
    def call(device: Device, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(device, *arguments, **keywords)
        except DeviceLostError as error:
            device._note_loss(error)
            raise

    return call


class Device:
    """Where arrays live and kernels run. Get one from `anygpu.devices()` or `array.device`."""

    name: str
    """What `device=` takes, such as "vulkan:0"."""
    adapter: Adapter
    """The product, its driver and its kind."""

    def __init__(self, name: str, adapter: Adapter, options: frozenset[str] = frozenset()) -> None:
        self.name = name
        self.adapter = adapter
        self._options = options
        self._discarded: deque[Any] = deque()
        self._allocator: Allocator | None = None  # replaces the pool while operators are checked
        self._verdicts: dict[str, str] = {}  # for each fast path tried, the option that it needs
        self._lock = fork_safe_lock()
        self._locked = _DriverLock(self)
        self._failure: DeviceError | None = None
        self._driver: Driver | None = None
        self._capabilities: dict[tuple[str, ...], Capabilities] = {}
        self._programs: dict[Hashable, Program] = {}
        self._hazards = Hazards()
        self._is_timed = adapter.kind in (Kind.CPU, Kind.SOFTWARE)  # which have no watchdog
        self._work_per_submission = _WORK_WITHOUT_WATCHDOG if self._is_timed else FIRST_WORK
        self._queued_work = 0.0
        self._worth_starting = _WORTH_STARTING
        self._errors = DeferredErrors(self)
        after_fork(self, Device._after_fork)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name}: {self.adapter.description}>"

    def _open(self) -> Driver:
        with self._lock:
            if self._driver is None:
                self._driver = self.adapter.open(self._options & self.adapter.options)
            return self._driver

    def _note_loss(self, error: DeviceLostError) -> None:
        if self._failure is None:
            self._failure = DeviceLostError(f"{self} was lost, and its arrays with it: {error}")

    def _after_fork(self) -> None:
        if self.adapter.kind is not Kind.CPU:
            self._failure = DeviceError(
                f"{self} cannot be used in a forked process; start workers with "
                'multiprocessing.get_context("spawn")'
            )

    @property
    def _is_open(self) -> bool:
        return self._driver is not None and self._failure is None

    @property
    def capabilities(self) -> Capabilities:
        """Its memory and limits. Asking opens the device."""
        off = currently_off.get()
        if off not in self._capabilities:
            safe = [SAFE] * (self.adapter.kind is not Kind.CPU and in_safe_mode())
            with self._locked as driver:
                self._capabilities[off] = masked(driver.capabilities, *self._options, *safe, *off)
        return self._capabilities[off]

    @property
    def target(self) -> Target:
        """The features that kernels may use on it, as `lang.target()` gives them."""
        return self.capabilities.target

    @property
    def free_memory(self) -> int:
        """The bytes that arrays can still take."""
        return self.capabilities.memory_bytes - self._pool.used

    @property
    def binding_limit(self) -> int:
        """The most bytes of one array that a kernel can be given."""
        return binding_limit(self)

    @_noting_loss
    def _submission_for(self, work: float) -> float:
        """The most operations in a submission. A GPU is timed when `work` is first too much."""
        if work > self._work_per_submission and not self._is_timed:
            with self._locked as driver:
                if not self._is_timed:
                    self._work_per_submission = measured_work(self, driver)
                    self._is_timed = True
        return self._work_per_submission

    @_Once
    def _binding_alignment(self) -> int:
        return self.target.binding_alignment

    @_Once
    def _pool(self) -> Pool:
        with self._locked as driver:
            return Pool(self.name, driver, self.capabilities, self._lock)

    @_Once
    def _host(self) -> HostDriver | None:
        """The driver, if the device's memory is the host's own."""
        with self._locked as driver:
            return cast(HostDriver, driver) if hasattr(driver, "adopt") else None

    @_Once
    def _error_word(self) -> Span:
        return self._errors.word

    def _program(
        self, function: Function, arguments: tuple[Any, ...], key: Hashable, workgroup: Shape
    ) -> Program:
        key = (function, key, workgroup, currently_off.get())
        try:
            program = self._programs.get(key)
        except TypeError as error:
            raise TypeError(f"kernel {function.name}: a Const argument is {error}") from None
        if program is None:
            with self._locked as driver:  # so that threads do not each compile it
                program = self._programs.get(key)
                if program is None:
                    checked = function.checked or CHECKED in self._options
                    found, code = compiled(
                        driver, function, arguments, key[1:], self.target, workgroup, checked
                    )
                    program = self._programs[key] = Program(found, driver.load(found.kernel, code))
        return program

    @property
    def _program_count(self) -> int:
        return len(self._programs)

    def _run(self, command: Command) -> None:
        if 0 in command.groups:
            return
        if profiler.active:
            profiler.run([command], _NO_PLACES)
            return
        with self._locked as driver:
            try:
                if command.program.reports_errors:
                    self._errors.expect(driver)
                launches = command.launches(_NO_PLACES, self._hazards)
                for launch in launches:
                    self._dispatch(driver, driver.dispatch, launch, command.work / len(launches))
            except BaseException:
                self._hazards.seen = None  # they may count on a barrier that was never queued
                raise
        self._spread_doubts(command)

    def _spread_doubts(self, command: Command) -> None:
        bindings, program = command.bindings, command.program
        if program.reports_errors or any(binding.storage.doubts for binding in bindings):
            read = (bindings[index].storage for index in program.reads)
            written = (bindings[index].storage for index in program.writes)
            self._errors.spread(read, written, program.reports_errors)

    def _dispatch(self, driver: Driver, send: Callable[[T], None], launch: T, work: float) -> None:
        try:
            self._queued_work += work
            if self._queued_work > self._work_per_submission:
                driver.flush()
                self._queued_work = work
                self._submission_for(2 * self._worth_starting)  # many small launches count too
            send(launch)
            # An idle device should start early; the busier it is, the longer a batch may wait.
            if self._worth_starting <= self._queued_work < self._work_per_submission:
                driver.flush()
                self._worth_starting, self._queued_work = 2 * self._queued_work, 0.0
        except DeviceLostError as error:
            self._note_loss(error)
            raise

    def _expect_errors(self) -> Span:
        """The error word, which this thread's next read will now look at."""
        with self._locked as driver:
            self._errors.expect(driver)
        return self._error_word

    @_noting_loss
    def _record(self, commands: Sequence[Command], places: Mapping[Storage, Span]) -> Recording:
        with self._locked as driver:
            if len(self._discarded) > _MOST_DISCARDED:
                self.synchronize()
            hazards, work = Hazards(), 0.0
            most = self._submission_for(sum(command.work for command in commands))
            parts: list[list[Launch]] = []
            for command in commands:
                launches = command.launches(places, hazards)
                for launch in launches:
                    work += command.work / len(launches)
                    if not parts or work > most:
                        parts.append([])
                        work = command.work / len(launches)
                    parts[-1].append(launch)
            prepared = [driver.record(part) for part in parts]
        return Recording(commands, places, prepared, [launch for part in parts for launch in part])

    @_noting_loss
    def _replay(self, recording: Recording) -> None:
        if profiler.active:
            profiler.run(recording.commands, recording.places)
            return
        with self._locked as driver:
            if recording.reports_errors:
                self._errors.expect(driver)
            # Whatever is queued may be long as well, so a second replay starts a new submission.
            for part in recording.parts:
                if self._queued_work >= self._work_per_submission:
                    driver.flush()
                driver.replay(part)
                self._queued_work = self._work_per_submission

    @_noting_loss
    def _measure(
        self, commands: Sequence[Command], places: Mapping[Storage, Span] = _NO_PLACES
    ) -> list[tuple[float, float]]:
        """Run commands one after another: the start and duration of each, in seconds."""
        with self._locked as driver:
            if any(command.program.reports_errors for command in commands):
                self._errors.expect(driver)
            sliced = [command.launches(places, Hazards()) for command in commands]
            times = iter(driver.measure([launch for slices in sliced for launch in slices]))
        grouped = [[next(times) for _ in slices] for slices in sliced]
        return [(parts[0][0], sum(duration for _, duration in parts)) for parts in grouped]

    @_noting_loss
    def _upload(self, span: Span, data: Bytes) -> None:
        """Write at the start of `span`, and zeros up to the next whole word."""
        if data.size % 4:
            data = np.concatenate([data, np.zeros(-data.size % 4, np.uint8)])
        if data.size:
            with self._locked as driver:
                driver.upload(Span(span.allocation, span.offset, data.size), data)

    @_noting_loss
    def _copy(self, destination: Span, source: Span, size: int) -> None:
        size += -size % 4
        if size:
            with self._locked as driver:
                driver.copy(destination._replace(size=size), source._replace(size=size))

    @_noting_loss
    def _download(self, storage: Storage, offset: int, size: int) -> Callable[[], Bytes]:
        """Queue a read. Calling the result waits for it, but not for work queued later."""
        lead = offset % 4
        allocation, start, _ = storage.span
        spans = [Span(allocation, start + offset - lead, max(4, (lead + size + 3) // 4 * 4))]
        with self._locked as driver:
            words, check = self._errors.watch(storage)
            self._queued_work, self._worth_starting = 0.0, _WORTH_STARTING
            wait = driver.download(spans + words)

        def finish() -> Bytes:
            try:
                with self._locked:
                    data, *found = wait()
                    if check is not None:
                        check(found)
            except DeviceLostError as error:
                self._note_loss(error)
                raise
            return data[lead : lead + size]

        return finish

    @_noting_loss
    def flush(self) -> None:
        """Start all work queued on it, without waiting."""
        with self._locked as driver:
            driver.flush()

    @_noting_loss
    def synchronize(self) -> None:
        """Wait for all work queued on it."""
        with self._locked as driver:
            driver.synchronize()
            self._queued_work, self._worth_starting = 0.0, _WORTH_STARTING
            while self._discarded:
                driver.discard(self._discarded.popleft())

    def trim(self) -> None:
        """Give unused memory back to the driver."""
        with self._locked:
            self.synchronize()
            self._pool.trim()
