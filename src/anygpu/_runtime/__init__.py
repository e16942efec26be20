"""Devices, memory, the launcher and the backend protocol."""
