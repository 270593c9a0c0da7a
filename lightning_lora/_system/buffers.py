"""Reusing the memory of a pass's large tensors, outside glibc's heap.

In the heap, a temporary leaves a gap that the next tensor of its size cannot use, because torch aligns its tensors.
Between the activations that a pass saves, such gaps would add more than half to their memory.
"""

import math
import mmap
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lightning_lora._system.heap import glibc, map_buffer

_SMALLEST = 2**17  # bytes
_LARGEST = 2**25  # glibc maps a larger tensor on its own


class Buffers:
    """Each has room for a longer pass, but only the pages that have been written take memory."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by the bytes for a token

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer, _thread.buffers = _thread.buffers, self if glibc() else None
        try:
            yield
        finally:
            _thread.buffers = outer

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Its buffer comes back once nothing refers to the tensor or a view of it."""
        size, free = math.prod(shape) * dtype.itemsize, self._free[shape[-1] * dtype.itemsize]
        buffer = free.pop() if free else None
        if buffer is None or len(buffer) < size:
            buffer = map_buffer(2 * size)
        lent = np.frombuffer(buffer, np.uint8, size)
        weakref.finalize(lent, free.append, buffer)
        return torch.from_numpy(lent).view(dtype).view(*shape).detach()

    def release(self) -> None:
        self._free = defaultdict(list)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()


class _Thread(threading.local):
    buffers: Buffers | None = None


_thread = _Thread()


def reused(shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """For an operation's `out`. None, so that it allocates as usual, unless this thread has buffers in use."""
    if torch.compiler.is_compiling() or _thread.buffers is None:
        return None
    return _thread.buffers.take(shape, dtype) if _SMALLEST <= math.prod(shape) * dtype.itemsize < _LARGEST else None
