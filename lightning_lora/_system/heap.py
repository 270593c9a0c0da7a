"""Everything that tunes how this process gets memory from the system, and gives it back. It imports no torch.

torch aligns its tensors, and glibc then cannot put one into the gap that another of the same size has left. Work that
is done piece by piece to save memory, be it blocks, tiles or queries, would lose most of that saving to such gaps.
"""

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

ALLOWED_GROWTH = 3 * 2**26  # bytes. Pages that were given back are slow to use again
READ_AHEAD = 2**25  # bytes of mapped files that are read between two releases
# mallopt's parameters, from malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@cache
def glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Faster: glibc would map new pages for each large tensor, whose page faults cost a tenth of a CPU step."""
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory(above: int = 2**18) -> None:
    """Smaller: the gaps between tensors in glibc's heap can outgrow the tensors."""
    _set_allocator({_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: above, _M_TRIM_THRESHOLD: 2 * above + 2**22})


def keep_few_kernels() -> None:
    """On a CPU, torch keeps a thousand compiled bf16 matmuls. Experts bring so many shapes that those take a gigabyte.

    It reads these at its first such matmul.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def map_buffer(size: int) -> mmap.mmap:
    """Memory outside the heap. Only the pages that have been written count, so they should be small ones."""
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without huge pages does not know this advice
        buffer.madvise(mmap.MADV_NOHUGEPAGE)
    return buffer


class _Heap:
    def __init__(self) -> None:
        self._resident = 0  # the least since the last trim

    def trim_if_grown(self) -> None:
        """Gives the heap's gaps back to the system. It changes none of the allocator's settings."""
        libc = glibc()
        if libc is None:
            return
        resident = _resident()
        self._resident = min(self._resident, resident)
        if resident > self._resident + ALLOWED_GROWTH:
            libc.malloc_trim(0)
            self._resident = _resident()


HEAP = _Heap()  # a process has one


class MappedFiles:
    """The files that this process maps whole from now on. On Linux, the pages that it has read can be freed."""

    def __init__(self) -> None:
        self._earlier = {mapping.addr for mapping in _mappings()}
        self._resident = _resident_from_files()

    def release_if_grown(self) -> None:
        if _resident_from_files() > self._resident + READ_AHEAD:
            self.release()

    def release(self) -> None:
        """Pages that were never written to come back from the file if they are needed again."""
        for mapping in _mappings():
            is_written = mapping.anonymous or mapping.swap
            if mapping.addr in self._earlier or is_written or not os.path.isfile(mapping.path):
                continue
            start, end = (int(part, 16) for part in mapping.addr.split("-"))
            padding = end - start - os.path.getsize(mapping.path)
            if 0 <= padding < mmap.PAGESIZE:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
        self._resident = _resident_from_files()


def _set_allocator(options: dict[int, int]) -> None:
    libc = glibc()
    if libc is None:
        return
    for option, value in options.items():
        libc.mallopt(option, value)


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _resident_from_files() -> int:
    return getattr(psutil.Process().memory_info(), "shared", 0)  # only Linux reports it


def _mappings() -> list[Any]:
    if not psutil.LINUX:
        return []
    try:
        return psutil.Process().memory_maps(grouped=False)
    except (psutil.Error, OSError, AttributeError, ValueError):  # as in some sandboxes
        return []
