"""Marking moments on the host or on a GPU's stream."""

import time
from collections.abc import Callable
from typing import Any

import torch


class HostClock:
    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.mark: Callable[[], Any] = now

    def ready(self, mark: Any, *, wait: bool) -> bool:
        return True

    def between(self, earlier: Any, later: Any) -> float:
        return later - earlier


class CudaClock:
    """Marks are events on the stream. They are read once the GPU has passed them, so the host does not wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def ready(self, mark: Any, *, wait: bool) -> bool:
        if wait:
            mark.synchronize()
        return mark.query()

    def between(self, earlier: Any, later: Any) -> float:
        return earlier.elapsed_time(later) / 1000
