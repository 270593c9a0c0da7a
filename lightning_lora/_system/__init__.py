"""Devices, atomic files and logging."""
