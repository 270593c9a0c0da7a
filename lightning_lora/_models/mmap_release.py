"""Letting go of a weight file's pages while it is read. transformers maps whole files, and keeps them to the end."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_READ_AHEAD = 2**25  # bytes read between two releases


@contextmanager
def releasing_pages() -> Iterator[None]:
    """On Linux, the files then never count towards the process's memory as a whole."""
    process = psutil.Process()
    known = {mapping.addr for mapping in _mappings()}
    level = _file_bytes(process)

    def release() -> None:
        for mapping in _mappings():
            start, end = (int(part, 16) for part in mapping.addr.split("-"))
            # Pages that were never written to come back from the file if they are needed again.
            idle = mapping.addr not in known and not mapping.anonymous and not mapping.swap
            if (
                idle
                and os.path.isfile(mapping.path)
                and 0 <= end - start - os.path.getsize(mapping.path) < mmap.PAGESIZE
            ):
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

    def after_each_weight(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        nonlocal level
        if not weight.is_meta and _file_bytes(process) > level + _READ_AHEAD:
            release()
            level = _file_bytes(process)

    with register_module_parameter_registration_hook(after_each_weight):
        yield
    release()


def _mappings() -> list[Any]:
    try:
        return psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    except (psutil.Error, OSError, AttributeError, ValueError):  # as in some sandboxes
        return []


def _file_bytes(process: psutil.Process) -> int:
    return getattr(process.memory_info(), "shared", 0)
