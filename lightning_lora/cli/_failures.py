"""Ending with a short message in place of a traceback."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console

from lightning_lora.cli._console import say
from lightning_lora.errors import DivergedError, UserError

_MEMORY_ADVICE = """Out of memory. In the order of what they cost you, try:
  --model.activation_checkpointing true
  --model.micro_batch_tokens 512    (the gradient stays the same)
  --model.quantize nf4
  --data.max_length 1024
`lightning-lora plan` with the same flags shows what needs the memory."""


def fail(message: str, status: int) -> NoReturn:
    say(Console(stderr=True), message)
    sys.exit(status)


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Status 2 for a user's mistake, 1 for a run that failed. A fault of ours keeps its traceback."""
    try:
        yield
    except UserError as error:
        fail(f"Error: {error}", 2)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (DivergedError, OSError) as error:
        fail(f"Error: {error}", 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns it into status 1
            sys.exit(130)
        raise
    except Exception as error:
        if type(error).__name__ == "MisconfigurationException" or _is_lightnings_refusal(error):
            fail(f"Error: {error}", 2)
        if _passed_through(error, "fsspec"):  # each store has errors of its own, as for a lost connection
            fail(f"Error: {error}", 1)
        starved = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and starved):
            fail(_MEMORY_ADVICE, 1)
        raise


def _passed_through(error: Exception, package: str) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith(f"{package}.") for frame in frames)


def _is_lightnings_refusal(error: Exception) -> bool:
    """Lightning checks some of the Trainer's settings only once it has the data."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return type(error) is ValueError and frame.f_globals.get("__name__", "").startswith("lightning.")
