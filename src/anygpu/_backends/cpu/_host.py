"""What the operating system lets this process use: processors and memory."""

import contextlib
import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anygpu._errors import DeviceError

MAX_THREADS = 1024
_ROOT = Path("/")
_WINDOWS_ARM_DOT_PRODUCT = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _field(table: str, name: str) -> str:
    """What follows `name` on its line of a kernel's table."""
    for line in table.splitlines():
        if line.startswith(name):
            return line.removeprefix(name).strip(" \t:")
    return ""


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control group and its ancestors, in both versions."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _sysctl(name: str) -> int:
    """A number from macOS, or 0."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    query = ctypes.CDLL(None).sysctlbyname
    query(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def processor_name() -> str:
    name = _field(_read(_ROOT / "proc/cpuinfo"), "model name")
    return name or platform.processor() or platform.machine()


def has_arm_dot_product(root: Path = _ROOT) -> bool:
    """Whether this processor, which is an ARM one, has the instruction `sdot`."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_WINDOWS_ARM_DOT_PRODUCT))
    if platform.system() == "Darwin":
        return True  # every Mac with this architecture has it
    return "asimddp" in _field(_read(root / "proc/cpuinfo"), "Features").split()


class _WindowsRelation(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION. Kind 0 is the processors that share a core."""

    _fields_ = (
        ("processors", ctypes.c_size_t),
        ("kind", ctypes.c_int32),
        ("details", ctypes.c_uint64 * 2),
    )


def _windows_cores(kernel32: Any) -> int:
    """Those of this process's processor group that its affinity allows, or 0."""
    relations = (_WindowsRelation * MAX_THREADS)()
    size, allowed = ctypes.c_uint32(ctypes.sizeof(relations)), ctypes.c_size_t()
    kernel32.GetLogicalProcessorInformation(relations, ctypes.pointer(size))
    this_process, everywhere = ctypes.c_void_p(-1), ctypes.pointer(ctypes.c_size_t())
    kernel32.GetProcessAffinityMask(this_process, ctypes.pointer(allowed), everywhere)
    return sum(1 for each in relations if each.kind == 0 and each.processors & allowed.value)


def _physical_cores(root: Path) -> int:
    if hasattr(os, "sched_getaffinity"):
        folder = root / "sys/devices/system/cpu"
        allowed = os.sched_getaffinity(0)
        return len({_read(folder / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    if platform.system() == "Darwin":
        # Efficiency cores would only keep the others waiting.
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    if sys.platform == "win32" and (cores := _windows_cores(ctypes.windll.kernel32)):
        return cores
    return os.cpu_count() or 1


def thread_count(root: Path = _ROOT) -> int:
    """$ANYGPU_THREADS, or one thread for each physical core that affinity and quota allow."""
    wanted = os.environ.get("ANYGPU_THREADS", "").strip()
    if wanted:
        if not (wanted.isdecimal() and len(wanted) < 9 and 1 <= int(wanted) <= MAX_THREADS):
            raise DeviceError(
                f"ANYGPU_THREADS must be a whole number from 1 to {MAX_THREADS}, not {wanted!r}"
            )
        return int(wanted)
    count = min(_physical_cores(root), MAX_THREADS)
    for group in _control_groups("cpu", root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            count = min(count, math.ceil(int(quota) / int(period)))
    return max(count, 1)


def _system_memory(root: Path) -> int:
    available = _field(_read(root / "proc/meminfo"), "MemAvailable")
    if available:
        return int(available.split()[0]) * 1024
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which opens with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that this process could still take, counting file caches as free."""
    available = _system_memory(root)
    for group in _control_groups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        statistics = _read(group / "memory.stat")
        used = _field(statistics, "anon ") or _field(statistics, "total_rss ") or "0"
        with contextlib.suppress(ValueError):  # "max", or no such file
            available = min(available, max(int(limit) - int(used), 0))
    return available
