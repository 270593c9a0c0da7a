"""How a command ends when it is told to, or loses its terminal."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import TextIO, cast


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the command as Ctrl-C does, so that it removes what it had half written."""

    def leave(number: int, _: FrameType | None) -> None:
        sys.exit(128 + number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name) and in_main_thread]
    with ExitStack() as undo:
        for number in numbers:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
                undo.callback(signal.signal, number, signal.signal(number, leave))
        yield


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """For a command whose result is its files. Once nobody takes its output, that is dropped."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None:
                stack.enter_context(redirect(cast(TextIO, _Forgiving(stream))))
                stack.callback(_Forgiving(stream).flush)
        yield


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._drop()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._drop()

    def _drop(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
