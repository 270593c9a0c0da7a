"""Letting every rank know what each has found."""

from collections.abc import Callable
from typing import TypeVar

import torch

from lightning_lora._objectives.base import Forward
from lightning_lora._system.lightning_internals import trainer_of
from lightning_lora.errors import RewardError

_Value = TypeVar("_Value")


def world_size_of(forward: Forward) -> int:
    trainer = trainer_of(forward.module)
    return trainer.world_size if trainer is not None and torch.distributed.is_initialized() else 1


def gathered(own: _Value, world_size: int) -> list[_Value]:
    ranks = [own] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(ranks, own)
    return ranks


def failing_together(score: Callable[[], _Value], world_size: int) -> _Value:
    """If a reward fails on one rank, all raise its error, so that none waits for the others."""
    try:
        value = score()
    except RewardError as error:
        gathered(str(error), world_size)
        raise
    for failure in filter(None, gathered("", world_size)):
        raise RewardError(failure)
    return value
