"""Process-wide settings of the command line: logging, the allocator, signals and output."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from lightning_lora._system.heap import glibc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def quiet_libraries() -> None:
    """Hide Lightning's tips, and its advice on settings that we chose on purpose."""
    import transformers
    from lightning.pytorch.utilities.warnings import PossibleUserWarning

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # about inference kernels that we do not use
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec|Total length of `list` across ranks is zero")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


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


def _set_allocator(options: dict[int, int]) -> None:
    if (libc := glibc()) is not None:
        for option, value in options.items():
            libc.mallopt(option, value)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Make the other signals to stop unwind the stack as Ctrl-C does, so that half-written files are removed."""
    names = ("SIGTERM", "SIGHUP", "SIGBREAK") if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as restore:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def ignoring_closed_output() -> Iterator[None]:
    """Keep running when the terminal or pipe closes, and discard the output."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None:
                wrapped = stack.enter_context(redirect(cast(TextIO, _DiscardOnError(stream))))
                stack.callback(wrapped.flush)
        yield


class _DiscardOnError:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., object], *args: str) -> None:
        try:
            method(*args)
        except OSError:
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())
