"""Process-wide settings of the command line: signals and output."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast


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
