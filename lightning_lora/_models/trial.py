"""Checking a fast form against the plain one: `attempt` it on a few numbers, and see whether the results `agree`.

Each caller chooses what to compare and how closely. A form that fails is left unused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lora._models.structure import embedding_rows

_Result = TypeVar("_Result")


class Unsupported(Exception):
    """The architecture asks for something that a fast form does not compute."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Failure:
    """An error in words for the user. The error itself would keep the trial's tensors alive."""

    error: str  # its repr
    first_line: str  # of its message
    unsupported: str | None  # the reason, if the fast form refused the model

    def reason(self, form: str) -> str:
        return self.unsupported or f"a trial of {form} failed with {self.error}"


def attempt(function: Callable[..., _Result], *args: object) -> _Result | Failure:
    """A model's code, a device and a compiler can fail in any way. Running out of memory says nothing about a form."""
    try:
        return function(*args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return Failure(repr(error), first_line, error.reason if isinstance(error, Unsupported) else None)


def agree(found: Tensor, expected: Tensor, tolerance: float, *, floor: float = 0.0) -> bool:
    """Whether the error's norm is within `floor` plus that share of the expected norm. NaN never agrees."""
    error = torch.linalg.vector_norm(found - expected, dtype=torch.float32)
    size = torch.linalg.vector_norm(expected, dtype=torch.float32)
    return bool(error <= tolerance * size + floor)


def has_exact_float32(device: torch.device) -> bool:
    """A GPU may multiply float32 as TF32, and a CPU as bf16 if it is allowed to."""
    return device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"


def trial_tokens(model: nn.Module, count: int, seed: int = 0) -> np.ndarray:
    """Away from both ends of the vocabulary, where the special and the untrained tokens are."""
    vocabulary = embedding_rows(model)
    return np.random.default_rng(seed).integers(vocabulary // 8, vocabulary // 2 + 1, count)
