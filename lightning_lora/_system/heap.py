"""Giving the gaps in glibc's heap back to the system.

torch aligns its tensors, and glibc then cannot put one into the gap that another of the same size has left. Work that
is done piece by piece to save memory, be it blocks, tiles or queries, would lose most of that saving to such gaps.
"""

import ctypes
import platform
from functools import cache

import psutil

ALLOWED_GROWTH = 3 * 2**26  # bytes. Pages that were given back are slow to use again


class _Heap:
    def __init__(self) -> None:
        self._resident = 0  # the least since the last trim

    def trim_if_grown(self) -> None:
        """It changes none of the allocator's settings."""
        if (libc := glibc()) is None:
            return
        resident = _resident()
        self._resident = min(self._resident, resident)
        if resident > self._resident + ALLOWED_GROWTH:
            libc.malloc_trim(0)
            self._resident = _resident()


HEAP = _Heap()  # a process has one


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _resident() -> int:
    return psutil.Process().memory_info().rss
