"""The errors that every layer may raise."""


class DeviceError(RuntimeError):
    """A device is absent, refuses the work, or has failed."""


class DeviceLostError(DeviceError):
    """The driver reset or dropped the device. Its arrays are gone."""


class KernelError(Exception):
    """A kernel does not compile. The message quotes the line."""
