"""Pickles of arrays name this package."""
