"""Giving the gaps in glibc's heap back to the system.

torch aligns its tensors, and glibc then cannot put one into the gap that another of the same size has left. Block after
block, such gaps would take most of the memory that activation checkpointing saves.
"""

import ctypes
import platform
from functools import cache

import psutil

_ALLOWED_GROWTH = 3 * 2**26  # bytes. Pages that were given back are slow to use again


class HeapTrimmer:
    """It changes none of the allocator's settings."""

    def __init__(self) -> None:
        self._resident = 0  # the least since the last trim

    def trim_if_grown(self) -> None:
        if (libc := glibc()) is None:
            return
        resident = _resident()
        self._resident = min(self._resident, resident)
        if resident > self._resident + _ALLOWED_GROWTH:
            libc.malloc_trim(0)
            self._resident = _resident()


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _resident() -> int:
    return psutil.Process().memory_info().rss
