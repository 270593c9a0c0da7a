"""Naming the work that keeps a user waiting. It imports no torch, so that it can name that import."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from tqdm import tqdm

from lightning_lora.errors import escape_controls

IMPORTING = "Importing PyTorch, Lightning and transformers"
SECONDS_BETWEEN_LINES = 15
_SECONDS_UNNAMED = 1.5
_SECONDS_TO_FIRST_LINE = 5

Advance = Callable[[float, float], None]  # gets how much is done, and of how much

_is_shown = ContextVar("is_shown", default=False)


@contextmanager
def showing_activities(is_shown: bool = True) -> Iterator[None]:
    """On standard error. Outside it, as in a user's own Trainer, an activity prints nothing."""
    token = _is_shown.set(is_shown)
    try:
        yield
    finally:
        _is_shown.reset(token)


@contextmanager
def activity(name: str, *, has_bar: bool = False) -> Iterator[Advance]:
    """Work that ends soon is never mentioned, and neither is work that a progress bar shows."""
    if has_bar or not _is_shown.get():
        yield lambda done, total: None
        return
    timer = threading.Timer(_SECONDS_UNNAMED, _write, [f"{name}..."])
    timer.start()
    try:
        yield _Progress(name).advance
    finally:
        timer.cancel()
        timer.join()


def time_left(seconds: float, done: float, to_do: float) -> str:
    """`done` took these seconds."""
    return f"{tqdm.format_interval(seconds * to_do / done)} left"


class _Progress:
    def __init__(self, name: str) -> None:
        self._name = name
        self._next_line_at = time.monotonic() + _SECONDS_TO_FIRST_LINE
        self._first: tuple[float, float] | None = None  # the time before it may have gone into other work

    def advance(self, done: float, total: float) -> None:
        now = time.monotonic()
        self._first = self._first or (now, done)
        began, done_then = self._first
        if now >= self._next_line_at and done_then < done < total < float("inf"):
            self._next_line_at = now + SECONDS_BETWEEN_LINES
            _write(f"{self._name}: {done / total:.0%}, {time_left(now - began, done - done_then, total - done)}")


def _write(line: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # a closed pipe must not end the work
            tqdm.write(escape_controls(line), sys.stderr)
