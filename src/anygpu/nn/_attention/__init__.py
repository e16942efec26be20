"""Attention. The flash kernels see a `Batch` of queries and a `Source` of keys and values."""
