"""What differs between families of GPUs and no API reports, as one table.

Drivers describe their chip, and get a `Profile`. Operators read only the profile, never the chip.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

AMD, APPLE, INTEL, NVIDIA, QUALCOMM = 0x1002, 0x106B, 0x8086, 0x10DE, 0x5143  # PCI vendor ids
GOOGLE = 0x1AE0
UNRESTRICTED = "unrestricted"  # the option that keeps what a profile turns off


class Chip(NamedTuple):
    """What a driver knows of its device. Zeros are unknown."""

    vendor: int
    name: str
    product: int = 0
    narrowest_subgroup: int = 0
    software: bool = False
    open_driver: bool = False  # Mesa's
    mixed_dots: bool = False  # whether dots of signed with unsigned bytes are accelerated
    subgroups_per_unit: int = 0


class Costs(NamedTuple):
    """Of a typical chip, for weighing arithmetic against memory traffic and launches.

    Each names its chip. "Listed" peaks are the maker's, as public tables of GPUs repeat them.
    """

    flops_per_unit: float  # float32 operations a second, of one compute unit
    bytes_per_unit: float  # of the memory's bandwidth
    launch_seconds: float = 5e-6  # of a small launch after a barrier; an estimate but for NVIDIA's

    @staticmethod
    def of(units: int, teraflops: float, gigabytes: float) -> Costs:
        """From a whole chip's peaks, each for one second."""
        return Costs(teraflops * 1e12 / units, gigabytes * 1e9 / units)

    @property
    def flops_per_byte(self) -> float:
        """What moving a byte costs, in operations."""
        return self.flops_per_unit / self.bytes_per_unit

    @property
    def flops_per_launch(self) -> float:
        """What one more launch costs, in operations of each compute unit."""
        return self.flops_per_unit * self.launch_seconds


# Where the costs of tiles were measured. The bandwidth and the launch were timed there too.
H100_COSTS = Costs(5.1e11, 2.3e10, 2.2e-6)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The defaults are for a GPU of no known family: modest tiles, and short submissions."""

    family: str = "unknown"
    subgroup_size: int = 32  # the width to ask for, where a device has several
    registers: int = 128  # of 32 bits, that an invocation can use without spilling
    matrix_sums: int = 32  # of those, how many can be in matrix tiles
    largest_tile: int = 1 << 20  # the sums of a GEMM's workgroup
    roomy_workgroup: int = 512  # in a larger one, an invocation gets fewer registers
    shared_per_invocation: int = 192  # bytes; with more, too few subgroups stay resident
    compute_units: int = 0  # where the API does not count them
    submission_seconds: float = 0.01  # at the peak rate, which some kernels miss a hundredfold
    costs: Costs = Costs(2.5e11, 8e9)  # noqa: RUF009 (a tuple); an estimate
    races: bool = False  # whether to time matrix units and int8 dots before relying on them
    checks_spills: bool = True  # whether to compile each tiling at once, and retreat if it spills
    # What lets a GEMM keep dense factors narrow in its tiles, rather than widen them once.
    dense_dots: bool = False  # whether to use int8 dots for them
    float16_operands: bool = False  # an f32 multiply-add reads either half of a word for nothing
    float16_pairs: bool = False  # one instruction makes two f16 multiply-adds
    wide_head_rows: int = 1 << 10  # of queries in a workgroup, for heads of over 128 channels
    prefers_images: bool = False  # whether attention on many tokens reads images, where it can
    without: tuple[str, ...] = ()  # options such as "no-matrix", for the whole device
    untrusted: tuple[tuple[str, str], ...] = ()  # the name of a fast path, and an option for it


_NVIDIA = Profile(
    family="NVIDIA",
    registers=255,
    matrix_sums=128,
    roomy_workgroup=1024,
    shared_per_invocation=512,
    costs=H100_COSTS,
    dense_dots=True,
    float16_pairs=True,
    # The tiles were measured here, and its slow compiler must be left to work in parallel.
    checks_spills=False,
)
# Its compiler gets attention on matrix tiles wrong, and the GTX 16 series emulates them.
_TURING = replace(
    _NVIDIA,
    family="NVIDIA Turing",
    costs=Costs(2.2e11, 1.1e10, 2.2e-6),  # RTX 2060, listed: 6.45 TFLOP/s, 336 GB/s
    races=True,
    untrusted=(("attention", "no-matrix"), ("paged_attention", "no-matrix")),
)
# A SIMD holds two waves only if each takes half of its 256 registers, and a unit's four SIMDs
# share 64 KiB. The small chips are so slow that their watchdog needs short submissions.
_GCN = Profile(
    family="AMD GCN",
    subgroup_size=64,
    shared_per_invocation=128,
    submission_seconds=0.003,  # llama.cpp allows 0.5 GFLOP for each unit
    float16_pairs=True,  # from Vega on: v_pk_fma_f16
    costs=Costs.of(36, 6.175, 256),  # RX 580, listed
    without=("no-matrix",),  # AMD's own drivers claim matrix units on every GPU
)
# With 32 lanes a SIMD holds four waves of 256 registers, and four SIMDs share 128 KiB.
_RDNA3 = Profile(
    family="AMD RDNA 3 and 4",
    registers=232,
    matrix_sums=128,
    shared_per_invocation=256,
    submission_seconds=0.006,  # llama.cpp allows 2 GFLOP for each unit
    float16_pairs=True,
    costs=Costs.of(96, 61.4 / 2, 960),  # RX 7900 XTX, listed; half its peak needs dual issue
)
_RDNA = replace(
    _RDNA3,
    family="AMD RDNA 1 and 2",
    costs=Costs.of(60, 16.17, 512),  # RX 6800, listed
    without=("no-matrix",),
)
# A thread has 128 vectors of its narrowest width, so a wider subgroup divides a lane's share.
_XE2 = Profile(
    family="Intel Xe2",
    subgroup_size=16,
    compute_units=8,
    costs=Costs.of(20, 14, 456),  # Arc B580, listed
)
# llama.cpp found the A770 slower with its matrix units than without.
_XE = replace(
    _XE2,
    family="Intel Gen9 to Xe",
    subgroup_size=8,
    compute_units=6,
    # Iris Xe. By Intel's optimization guide a core has 16 x 8 multiply-adds a clock. The clock of
    # 1.35 GHz and the memory are estimates, since they depend on the laptop.
    costs=Costs.of(6, 2.07, 68),
    without=("no-matrix",),
)
_ARC_A_COSTS = Costs.of(32, 20, 560)  # Arc A770, listed
# llama.cpp turns off its tiles above 64 x 64 on these two.
_APPLE = Profile(
    family="Apple",
    largest_tile=64 * 64,
    float16_operands=True,  # Intel's and Adreno's compilers spend a move on each half
    compute_units=8,
    costs=Costs.of(8, 2.6, 68),  # M1: Apple's peak, and the listed memory
)
_LARGE_APPLE_COSTS = Costs.of(16, 5.3, 200)  # M1 Pro, listed; Max and Ultra are multiples of it
_ADRENO = Profile(
    family="Qualcomm Adreno",
    subgroup_size=64,
    largest_tile=64 * 64,
    roomy_workgroup=256,
    compute_units=6,
    # Adreno 740, an estimate. Mesa's table of devices gives it six units, as it does the X1-85,
    # whose listed 4.6 TFLOP/s at 1.5 GHz we scale to 0.68 GHz.
    costs=Costs.of(6, 2.09, 64),
    prefers_images=True,  # only its texture units have a first-level cache
)
# Its subgroup sums are wrong after divergent code. llama.cpp also found that it spills on wide
# heads, and then takes 40 times as long; it may not tell us of that, as Mesa's driver does.
_ADRENO_PROPRIETARY = replace(_ADRENO, without=("no-subgroups",), wide_head_rows=8)
# Small tiles compile sooner, and a software driver is for tests.
_SOFTWARE = Profile(
    family="software",
    # On vectors wider than the processor's, llvmpipe gets ties and large float64 wrong.
    # Mesa 22's ends long loops early.
    without=("no-native-rounding", "no-long-loops"),
    registers=112,
    dense_dots=True,  # these two, so that real drivers run those kernels
    float16_pairs=True,
    roomy_workgroup=1024,
    shared_per_invocation=512,
    checks_spills=False,
)

# With 16 lanes, some operations on 64-bit numbers overrun its stack.
_WIDE_LLVMPIPE = replace(_SOFTWARE, without=(*_SOFTWARE.without, "no-int64"))
# Its exp2 and log2 turn NaN into numbers.
_SWIFTSHADER = replace(_SOFTWARE, without=(*_SOFTWARE.without, "no-native-exp"))

# Xe-cores of Arc cards and of Panther Lake, by PCI id, as llama.cpp counts them.
_INTEL_CORES = {
    6: (0x56A6,),
    8: (0x5693, 0x56A5, 0x56B1),
    12: (0x5697, 0xB080),
    16: (0x5692, 0x56B3, 0xE212),
    18: (0xE20C,),
    20: (0xE20B, 0xE211, 0xE222),
    24: (0x56A2,),
    28: (0x5691, 0x56A1),
    32: (0x5690, 0x56A0, 0xE223),
}
_APPLE_CORES = {"Pro": 16, "Max": 32, "Ultra": 64}  # the M1's; later ones have up to a quarter more
_TURING_SUBGROUPS = 32  # resident on a multiprocessor; every other generation has more


def profile_of(chip: Chip) -> Profile:
    """By family, so that a chip that is listed nowhere is served too."""
    if chip.software:
        if chip.name.startswith("llvmpipe") and chip.narrowest_subgroup >= 16:
            return _WIDE_LLVMPIPE
        return _SWIFTSHADER if chip.vendor == GOOGLE else _SOFTWARE
    if chip.vendor == NVIDIA:
        return _TURING if chip.subgroups_per_unit == _TURING_SUBGROUPS else _NVIDIA
    return replace(_of_other_maker(chip), races=True, dense_dots=True)  # we have timed none


def _of_other_maker(chip: Chip) -> Profile:
    if chip.vendor == APPLE or chip.name.startswith("Apple "):
        tier = re.search("|".join(_APPLE_CORES), chip.name)
        if tier is None:
            return _APPLE
        return replace(_APPLE, compute_units=_APPLE_CORES[tier[0]], costs=_LARGE_APPLE_COSTS)
    if chip.vendor == AMD:
        if chip.narrowest_subgroup != 32:
            return _GCN
        return _RDNA3 if chip.mixed_dots else _RDNA
    if chip.vendor == INTEL:
        family = _XE2 if chip.narrowest_subgroup >= 16 else _XE
        for cores, products in _INTEL_CORES.items():
            if chip.product in products:
                costs = _ARC_A_COSTS if family is _XE else family.costs
                return replace(family, compute_units=cores, costs=costs)
        return family
    if chip.vendor == QUALCOMM or "Adreno" in chip.name:
        return _ADRENO if chip.open_driver else _ADRENO_PROPRIETARY
    return Profile()
