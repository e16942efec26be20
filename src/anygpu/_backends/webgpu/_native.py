"""The C interface of the wgpu package's library, without that package's Python layer.

Importing that layer parses a header for most of a second, and it adds microseconds to each call.
So the parsed header is kept in the disk cache, and only the library is loaded.
"""

import contextlib
import functools
import importlib.util
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import _cffi_backend  # type: ignore[import-not-found,import-untyped,unused-ignore]

from anygpu._errors import DeviceError
from anygpu._runtime import cache

_MAJOR_VERSION = 29  # wgpu-native changes its interface with each one
_NO_SELECTION = "NODEVICE_SELECT"


def _resources() -> Path:
    package = importlib.util.find_spec("wgpu")
    if package is None or package.origin is None:
        raise DeviceError("the wgpu package is not installed; run `pip install wgpu`")
    return Path(package.origin).parent / "resources"


def _parse(header: str) -> bytes:
    import cffi  # type: ignore[import-untyped,unused-ignore]
    from cffi.recompiler import make_py_source  # type: ignore[import-untyped,unused-ignore]

    parser, module = cffi.FFI(), io.StringIO()
    parser.cdef(header)
    make_py_source(parser, "wgpu_native", module)
    return module.getvalue().encode()


def _load() -> tuple[Any, Any]:
    resources = _resources()
    try:
        header = (resources / "combined_header.h").read_text("utf-8")
        # cffi takes a constant's value from the header only if it is a plain number.
        header = re.sub(r"= 1 << (\d+);", lambda found: f"= {1 << int(found[1])};", header)
        path = os.environ.get("WGPU_LIB_PATH") or min(resources.glob("*wgpu_native*"), default="")
        key = ("wgpu header", _cffi_backend.__version__, header)
        if (module := cache.load(*key)) is None:
            module = _parse(header)
            cache.store(module, *key)
        names: dict[str, Any] = {}
        exec(module, names)
        library = names["ffi"].dlopen(str(path))
        version = library.wgpuGetVersion() >> 24
    except (OSError, AttributeError) as error:
        raise DeviceError(f"the wgpu package is too old or incomplete ({error})") from None
    if version != _MAJOR_VERSION:
        raise DeviceError(f"wgpu-native is version {version}; run `pip install wgpu==0.33.*`")
    return names["ffi"], library


ffi, lib = _load()


def text_of(view: Any) -> str:
    return str(ffi.string(view.data, view.length).decode(errors="replace")) if view.data else ""


def string_view(text: bytes) -> dict[str, Any]:
    """The caller keeps this alive for as long as a structure that is filled from it."""
    return {"data": ffi.from_buffer(text), "length": len(text)}


@contextlib.contextmanager
def _without_mesas_device_selection() -> Iterator[None]:
    """That layer looks for a Wayland display, and on a server prints an error about it."""
    leave_alone = {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", _NO_SELECTION} & os.environ.keys()
    if not leave_alone:
        os.environ[_NO_SELECTION] = "1"
    try:
        yield
    finally:
        if not leave_alone:
            del os.environ[_NO_SELECTION]


@functools.cache
def instance() -> Any:
    """Without OpenGL, whose adapters repeat the others, and are slow and noisy to find."""
    extras = ffi.new("WGPUInstanceExtras *")
    extras.chain.sType = lib.WGPUSType_InstanceExtras
    extras.backends = (
        lib.WGPUInstanceBackend_Vulkan
        | lib.WGPUInstanceBackend_Metal
        | lib.WGPUInstanceBackend_DX12
    )
    extras.flags = lib.WGPUInstanceFlag_DiscardHalLabels
    chain = ffi.cast("WGPUChainedStruct *", extras)
    with _without_mesas_device_selection():
        return lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", {"nextInChain": chain}))
