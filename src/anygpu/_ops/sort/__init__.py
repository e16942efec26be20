"""Sorting, top-k and binary search."""
