"""The errors that a caller can cause, as opposed to faults of the library."""

import re
from collections.abc import Mapping, Sequence
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """So that a file's name or a row's text cannot act on a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


class UserError(ValueError):
    """Bad input or settings. The message names the cause; the command line prints it and exits with status 2.

    `setting` names the argument to change, where there is one.
    """

    def __init__(self, cause: object = "", *more: object, setting: str | None = None) -> None:
        super().__init__(cause, *more)
        self.setting = setting

    def __str__(self) -> str:
        return escape_controls(super().__str__())


class MissingFileError(UserError, FileNotFoundError):
    """A file or folder that the caller named does not exist."""


class RewardError(UserError):
    """A reward function has failed. Every rank raises it, between two updates, so the run can still be saved."""


class DivergedError(RuntimeError):
    """Training has failed: its loss or its gradients are no longer finite, or the model has got far worse."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a type for it only on CUDA."""
    mentions_memory = any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")
    )
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and mentions_memory)


def refuse_changes(saved: Mapping[str, object], now: Mapping[str, object], *, resuming: bool = True) -> None:
    """Stop a resume whose settings differ from the checkpoint's, naming each one."""
    changed = [key for key in now if saved.get(key, now[key]) != now[key]]
    if changes := "; ".join(f"{key} was {saved[key]!r} and is now {now[key]!r}" for key in changed):
        if not resuming:
            raise UserError(
                f"Cannot load this checkpoint: {changes}. Give the run's settings, or load it as `adapter`."
            )
        raise UserError(f"Cannot resume from this checkpoint: {changes}. Change it back, or start a new run.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        shown = [str(choice) for choice in choices if not (choice is None and "none" in choices)]
        raise UserError(f"Unknown {name} {value!r}. Use one of: {', '.join(shown)}.", setting=name)


def check_number(
    name: str, value: Any, *, at_least: float = -inf, above: float = -inf, below: float = inf, whole: bool = False
) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and at_least <= value < below and value > above):
        bounds = {"at least": at_least, "above": above, "below": below}
        wanted = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if isfinite(bound))
        raise UserError(f"{name} must be a {'whole ' if whole else ''}number {wanted}, not {value!r}.", setting=name)
