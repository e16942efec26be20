"""Distances between points."""

from anygpu.scipy._arguments import lacking as _lacking
from anygpu.scipy.spatial import distance

__all__ = ["distance"]

__getattr__ = _lacking(__name__)
