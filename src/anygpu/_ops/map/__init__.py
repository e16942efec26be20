"""Elementwise work and copies."""
