"""How wide launches should be on a device."""

from __future__ import annotations

import math

from anygpu._compiler.fused_io import WIDEST
from anygpu._runtime.devices import Device
from anygpu.lang._target import Target


def simd_lanes(device: Device) -> int:
    """The width of a subgroup where that is one thread's vector unit, else 0."""
    return device.target.subgroup_size if device.capabilities.simd_registers else 0


def run_width(device: Device, columns: int = WIDEST) -> int:
    """How many of `columns` one invocation takes. SIMD lanes already form a run."""
    return 1 if simd_lanes(device) else math.gcd(columns, WIDEST)


def full_workgroup(device: Device) -> int:
    return simd_lanes(device) or (256 if device.target.max_workgroup >= 256 else 128)


def roomy_workgroup(device: Device) -> int:
    """The largest workgroup in which an invocation still has all its registers."""
    return min(device.target.max_workgroup, device.capabilities.profile.roomy_workgroup)


def shared_budget(device: Device, threads: int) -> int:
    """The bytes of shared memory that a workgroup can take, and still leave room for others."""
    share = threads * device.capabilities.profile.shared_per_invocation
    return min(device.target.shared_bytes, max(share, Target().shared_bytes))


def busy_groups(device: Device) -> int:
    """How many full workgroups keep a device busy."""
    return device.capabilities.compute_units * (2 if simd_lanes(device) else 8)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
