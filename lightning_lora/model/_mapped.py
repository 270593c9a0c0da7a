"""Letting go of a weight file's pages while it is read. transformers maps whole files, and keeps them to the end."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

READ_AHEAD = 2**25  # bytes read between two releases


@contextmanager
def releasing_pages() -> Iterator[None]:
    """On Linux, the files then never count towards the process's memory as a whole."""
    if not psutil.LINUX:
        yield
        return
    process = psutil.Process()
    known = {mapping.addr for mapping in process.memory_maps(grouped=False)}
    level = process.memory_info().shared

    def release(*_: Any) -> None:
        for mapping in process.memory_maps(grouped=False):
            # Pages that were never written to come back from the file if they are needed again.
            unwritten = not mapping.anonymous and not mapping.swap and mapping.path.startswith("/")
            if mapping.addr not in known and unwritten and mapping.rss > READ_AHEAD // 8:
                start, end = (int(part, 16) for part in mapping.addr.split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

    def after_each_weight(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        nonlocal level
        if not weight.is_meta and process.memory_info().shared > level + READ_AHEAD:
            release()
            level = process.memory_info().shared

    with register_module_parameter_registration_hook(after_each_weight):
        yield
    release()
