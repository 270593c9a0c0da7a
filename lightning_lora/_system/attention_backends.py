"""Keeping torch's attention away from cuDNN, which it prefers on an H100 and later.

cuDNN builds a plan for each new shape, in about half a second. Nearly every pass and every decoded token has a new one.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _Switch:
    """torch has one setting for all threads, so the last to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._was_enabled = False

    @contextmanager
    def off(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


without_cudnn_attention = _Switch().off
