"""Naming a phase of a step for whichever profiler the Trainer has."""

from contextlib import AbstractContextManager, nullcontext

from lightning import Trainer

from lightning_lora._system.lightning_internals import profiler_of

PREFIX = "[lightning_lora]"


def phase(trainer: Trainer | None, name: str) -> AbstractContextManager[object]:
    return nullcontext() if trainer is None else profiler_of(trainer).profile(PREFIX + name)
