"""The errors that a caller can cause, as opposed to faults of the library."""

from collections.abc import Mapping
from typing import Any


class UserError(ValueError):
    """Bad input or settings. The message names the cause; the command line prints it and exits with status 2."""


class MissingFileError(UserError, FileNotFoundError):
    """A file or folder that the caller named does not exist."""


def refuse_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Stop a resume whose settings differ from the checkpoint's, naming each one."""
    changes = [
        f"{key} was {saved[key]!r} and is now {now[key]!r}" for key in now if saved.get(key, now[key]) != now[key]
    ]
    if changes:
        raise UserError(
            f"Cannot resume from this checkpoint: {'; '.join(changes)}. Change it back, or start a new run."
        )
