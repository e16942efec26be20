"""What programs take from `numpy.lib`."""

from anygpu.lib import stride_tricks

__all__ = ["stride_tricks"]
