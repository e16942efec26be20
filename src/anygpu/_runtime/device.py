"""How a device is pickled. Stored pickles name `_by_name` in this module, so it cannot move."""

import copyreg

from anygpu._runtime.devices import Device
from anygpu._runtime.discovery import get_device


def _by_name(name: str) -> Device:
    return get_device(name)


copyreg.pickle(Device, lambda device: (_by_name, (device.name,)))
