"""Tracing, fusion, memory planning and `jit`."""
