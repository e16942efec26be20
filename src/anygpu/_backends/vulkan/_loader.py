"""Finds the Vulkan loader, makes the one instance, and turns failed calls into exceptions."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any

from anygpu._backends.vulkan import _bindings as vk
from anygpu._errors import DeviceError, DeviceLostError

VULKAN_1_1, VULKAN_1_2, VULKAN_1_3, VULKAN_1_4 = (1 << 22 | minor << 12 for minor in range(1, 5))

_LIBRARIES = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        folder + name
        for name in ("libvulkan.1.dylib", "libMoltenVK.dylib")
        for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/")
    ],
}.get(sys.platform, ["libvulkan.so.1", "libvulkan.so"])
_OUT_OF_MEMORY = (
    vk.ERROR_OUT_OF_HOST_MEMORY,
    vk.ERROR_OUT_OF_DEVICE_MEMORY,
    vk.ERROR_TOO_MANY_OBJECTS,
)
# These never block, and winning the GIL back from a busy thread would take far longer than they do.
_KEEP_GIL = ("vkCmd", "vkBegin", "vkEnd", "vkReset", "vkUpdate", "vkAllocateDescriptor")


class Functions:
    """The commands of an instance or a device, as attributes. Each raises if it fails."""

    def __init__(self, look_up: Callable[[bytes], int | None]) -> None:
        self._look_up = look_up
        self.lost = False

    def __getattr__(self, name: str) -> Any:
        if name not in vk.COMMANDS:
            raise AttributeError(name)
        address = self._look_up(name.encode()) or self._look_up(name.encode() + b"KHR")
        if not address:
            raise DeviceError(f"the Vulkan driver has no {name}")
        result, *parameters = vk.COMMANDS[name]
        prototype = ctypes.PYFUNCTYPE if name.startswith(_KEEP_GIL) else ctypes.CFUNCTYPE
        function: Any = prototype(result, *parameters)(address)
        function.name = name
        if result is ctypes.c_int32:
            function.errcheck = self._check
        setattr(self, name, function)
        return function

    def _check(self, result: int, function: Any, _arguments: object) -> int:
        if result >= 0 and not self.lost:
            return result
        # Waits may succeed after a loss, and what they waited for is still garbage.
        if self.lost or result == vk.ERROR_DEVICE_LOST:
            self.lost = True
            raise DeviceLostError(
                "the Vulkan device was lost: a kernel ran too long or left its buffers, or the "
                "driver was reset; restart the program to use it again"
            )
        message = f"{function.name} failed with {vk.RESULTS.get(result, result)}"
        raise MemoryError(message) if result in _OUT_OF_MEMORY else DeviceError(message)


def unconverted(command: Any) -> Any:
    """A faster form of a vkCmd command, in which a Python int is passed as a 32-bit one."""
    return ctypes.cast(command, ctypes.PYFUNCTYPE(None))


def create(function: Any, device: c_void_p, info: ctypes.Structure) -> int:
    """Calls a command of the usual form for making an object, and returns the handle."""
    handle = c_uint64()
    function(device, byref(info), None, byref(handle))
    return handle.value


def enumerated(function: Any, item: Any, *arguments: object) -> list[Any]:
    """Calls a command that first counts and then fills an array."""
    count = c_uint32()
    function(*arguments, byref(count), None)
    items = (item * count.value)(*(item() for _ in range(count.value)))
    function(*arguments, byref(count), items)
    return list(items[: count.value])


def chain(structures: Sequence[vk.Extensible]) -> int | None:
    """Links structures, which the caller keeps alive, and returns the first one's address."""
    following = None
    for structure in reversed(structures):
        structure.pNext = following
        following = ctypes.addressof(structure)
    return following


def extension_fields(names: Iterable[str]) -> dict[str, Any]:
    encoded = [name.encode() for name in sorted(names)]
    return {
        "enabledExtensionCount": len(encoded),
        "ppEnabledExtensionNames": (c_char_p * len(encoded))(*encoded),
    }


def _load_library() -> ctypes.CDLL:
    if ctypes.sizeof(c_void_p) != 8:
        raise DeviceError("Vulkan needs a 64-bit Python")
    failures = []
    for name in _LIBRARIES:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            failures.append(error)
    raise DeviceError(f"the Vulkan loader is not installed ({failures[0]})")


class Instance:
    def __init__(self) -> None:
        look_up = _load_library().vkGetInstanceProcAddr
        look_up.restype, look_up.argtypes = c_void_p, (c_void_p, c_char_p)
        loader = Functions(functools.partial(look_up, None))

        version = c_uint32()
        loader.vkEnumerateInstanceVersion(byref(version))  # absent from Vulkan 1.0
        self.version = min(version.value, VULKAN_1_3)
        offered = enumerated(
            loader.vkEnumerateInstanceExtensionProperties, vk.ExtensionProperties, None
        )
        portability = {"VK_KHR_portability_enumeration"} & {
            extension.extensionName.decode() for extension in offered
        }
        application = vk.ApplicationInfo(pEngineName=b"anygpu", apiVersion=self.version)
        info = vk.InstanceCreateInfo(
            flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
            pApplicationInfo=ctypes.pointer(application),
            **extension_fields(portability),
        )
        self.handle = c_void_p()
        try:
            loader.vkCreateInstance(byref(info), None, byref(self.handle))
            self.api = Functions(functools.partial(look_up, self.handle))
            devices = enumerated(self.api.vkEnumeratePhysicalDevices, c_void_p, self.handle)
        except DeviceError as error:
            raise DeviceError(f"no working Vulkan driver is installed ({error})") from None
        self.physical_devices: list[int] = devices


@functools.cache
def instance() -> Instance:
    return Instance()
