"""The CPU backend: invocations become SIMD lanes, compiled by LLVM and run by a pool of threads.

The options "avx2" and "baseline" leave newer instructions unused.
"""

from anygpu._backends.cpu._host import processor_name
from anygpu._errors import DeviceError
from anygpu._runtime.backend import Adapter, Driver, Kind


def adapters() -> list[Adapter]:
    import llvmlite  # type: ignore[import-untyped]  # only its version; LLVM loads on opening

    options = frozenset({"avx2", "baseline"})
    return [Adapter(processor_name(), f"llvmlite {llvmlite.__version__}", Kind.CPU, _open, options)]


def _open(options: frozenset[str]) -> Driver:
    try:
        from anygpu._backends.cpu._driver import CpuDriver
    except OSError as error:
        raise DeviceError(f"llvmlite could not load LLVM: {error}") from error
    return CpuDriver(options)
