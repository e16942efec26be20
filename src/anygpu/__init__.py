"""NumPy-style arrays, neural operators and language models on any GPU."""

import typing as _typing
from importlib import import_module as _import_module

from anygpu._array.absent import absent as _absent
from anygpu._array.array import Array as Array
from anygpu._array.constants import *  # noqa: F403
from anygpu._errors import DeviceError as DeviceError
from anygpu._errors import DeviceLostError as DeviceLostError
from anygpu._errors import KernelError as KernelError
from anygpu._runtime.device import Device as Device
from anygpu._runtime.discovery import devices as devices
from anygpu._runtime.discovery import synchronize as synchronize
from anygpu._runtime.profiler import profile as profile

__array_api_version__ = "2025.12"

__version__ = "0.1.0"

_SUBPACKAGES = ("backend", "fft", "lang", "linalg", "llm", "nn", "quant", "random", "special")
_IMPORTED = [name for name in globals() if not name.startswith("_") and name not in _SUBPACKAGES]
# The rest is these modules' `__all__`, or the names given. Each module is loaded when a name is in
# none before it.
_SOURCES = {
    "_array.creation": (),
    "_array.views": (),
    "_array.jit": (),
    "_array.kernel": (),
    "_array.arithmetic": (),
    "_array.logic": (),
    "_array.ranges": (),
    "_array.inspection": (),
    "_array.numeric": (),
    "_array.elementary": (),
    "_array.matmul": ("matmul",),
    "_array.joining": (),
    "_array.padding": (),
    "_array.triangles": (),
    "_routines": (),
    "_array.aliases": (),
    "linalg": ("cross", "matrix_transpose", "tensordot", "vecdot"),
}

if _typing.TYPE_CHECKING:
    from anygpu import backend as backend
    from anygpu import fft as fft
    from anygpu import lang as lang
    from anygpu import linalg as linalg
    from anygpu import llm as llm
    from anygpu import nn as nn
    from anygpu import quant as quant
    from anygpu import random as random
    from anygpu import special as special
    from anygpu._array.aliases import *  # noqa: F403
    from anygpu._array.arithmetic import *  # noqa: F403
    from anygpu._array.creation import *  # noqa: F403
    from anygpu._array.elementary import *  # noqa: F403
    from anygpu._array.inspection import *  # noqa: F403
    from anygpu._array.jit import *  # noqa: F403
    from anygpu._array.joining import *  # noqa: F403
    from anygpu._array.kernel import *  # noqa: F403
    from anygpu._array.logic import *  # noqa: F403
    from anygpu._array.matmul import matmul as matmul
    from anygpu._array.numeric import *  # noqa: F403
    from anygpu._array.padding import *  # noqa: F403
    from anygpu._array.ranges import *  # noqa: F403
    from anygpu._array.triangles import *  # noqa: F403
    from anygpu._array.views import *  # noqa: F403
    from anygpu._routines import *  # noqa: F403
    from anygpu.linalg import cross as cross
    from anygpu.linalg import matrix_transpose as matrix_transpose
    from anygpu.linalg import tensordot as tensordot
    from anygpu.linalg import vecdot as vecdot
else:

    def _sources() -> _typing.Iterator[tuple[_typing.Any, _typing.Sequence[str]]]:
        for source, names in _SOURCES.items():
            module = _import_module(f"anygpu.{source}")
            yield module, names or module.__all__

    def __getattr__(name: str) -> _typing.Any:
        if name in _SUBPACKAGES or name == "torch":  # not listed, as it imports PyTorch
            return _import_module(f"anygpu.{name}")
        if name == "__all__":
            return sorted({*_IMPORTED, *(name for _, names in _sources() for name in names)})
        could_be_ours = not name.startswith("_") or name == "__array_namespace_info__"
        for module, names in _sources() if could_be_ours else ():
            if name in names:
                from anygpu._array.boundary import public_form

                found = public_form(getattr(module, name), __name__, name)
                return globals().setdefault(name, found)
        raise _absent(__name__, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *_SUBPACKAGES, "__array_api_version__", "__version__"]
