"""What the library tells its user, and what it keeps other libraries from telling."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers
from lightning.pytorch.utilities import rank_zero_only

from lightning_lora._system.warn import warn

# As it is imported, bitsandbytes looks for a kernel on the hub, which we never use, and says how to allow its code.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@rank_zero_only
def notice(message: str) -> None:
    warn(message)


@contextmanager
def tolerating_failed_write(path: object) -> Iterator[None]:
    """For a log or a report, which must not end a run. On Windows, a file that Excel has open cannot be replaced."""
    try:
        yield
    except OSError as error:
        notice(f"{path} could not be written, and the run goes on: {error.strerror or error}.")


@contextmanager
def quietly() -> Iterator[None]:
    """For our own checks of a model, whose warnings are not about the user's job."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)
