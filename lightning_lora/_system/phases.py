"""Naming a phase of a step for whichever profiler the Trainer has."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

PREFIX = "[lightning_lora]"


def phase(trainer: Any, name: str) -> AbstractContextManager[Any]:
    return nullcontext() if trainer is None else trainer.profiler.profile(PREFIX + name)
