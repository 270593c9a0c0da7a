"""Recording a GPU's kernels once, to launch them all in one call."""

import gc
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F

Replay = Callable[[], None]

_idle_streams = defaultdict[torch.device, list[torch.cuda.Stream]](list)
_pools = weakref.WeakSet["GraphPool"]()
_recording = threading.Lock()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def bytes_in_pools(device: torch.device) -> int:
    """torch counts them as cached, but only a graph can use them."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return sum(sum(pool.reserved) for pool in _pools if pool.device.index == index)


class GraphPool:
    """Graphs that use the same memory, so each replay overwrites what the others left. They end together.

    A pool has a stream to itself: cuBLAS has one workspace for each stream, which torch frees with any graph of it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        idle = _idle_streams[device]
        self._stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self._stream)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.reserved: list[int] = []
        _pools.add(self)

    def reserve(self, size: int) -> None:
        """In all. Tensors of any size can be cut from it, where other memory serves only the size it was made for."""
        if size > sum(self.reserved):
            self.reserved.append(size - sum(self.reserved))
            self.record(lambda: _allocate(self.device, self.reserved))

    def record(self, run: Callable[[], object], *, may_wait: bool = True) -> Replay:
        """No kernel runs yet. A replay reads and writes the memory of the tensors that `run` did.

        If it `may_wait` for the GPU, that raises an error. Meanwhile it does so in other threads too.
        """
        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else None
        with (
            _recording,
            torch.cuda.device(self.device),
            _without_collection(),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            torch.autograd.set_multithreading_enabled(False),
            _refusing_to_wait() if may_wait else nullcontext(),
        ):
            run()
        self._graphs.append(graph)
        return graph.replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """An operation that would wait for the GPU raises an error, before it spoils the recording."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _allocate(device: torch.device, sizes: list[int]) -> None:
    """cuBLAS takes its workspace first. It may outlive the pool, and would keep all of the reserved bytes alive."""
    square = torch.zeros(16, 16, device=device)
    F.linear(square @ square, square, square[0])
    blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]  # all but the last exist
    blocks.clear()


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage may hold a graph, and CUDA lets none be destroyed while another is being recorded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
