"""A loss that a subclass of LoRAModule defines in `compute_loss`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_lora._forward.batch import Row, next_tokens, to_device
from lightning_lora.errors import UserError

TokenLosses: TypeAlias = Tensor | Mapping[str, Tensor]
_BUILT_IN = {"accuracy", "perplexity"}


@dataclass(frozen=True)
class Scores:
    """What `LoRAModule.compute_loss` is given: the supervised tokens of one pass, which holds whole rows."""

    log_probs: Tensor  # (tokens,): of each target, in fp32 and with a gradient
    targets: Tensor  # (tokens,): the targets' token ids
    rows: Tensor  # (tokens,): the index of each token's row in the batch
    batch: Mapping[str, Any]  # as the loader gave it


@dataclass
class CustomLoss:
    compute_loss: Callable[[Scores], TokenLosses]
    batch: Mapping[str, Any] = field(default_factory=dict)  # the one whose passes are running
    _names: list[str] | None = None

    def __call__(self, log_probs: Tensor, rows: Sequence[Row]) -> dict[str, Tensor]:
        """The sums of the loss and of any other metrics."""
        device = log_probs.device
        indices = np.repeat([row.index for row in rows], [len(row.supervised) for row in rows])
        result = self.compute_loss(Scores(log_probs, next_tokens(rows, device), to_device(indices, device), self.batch))
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        self._check(values, log_probs)
        metrics = {name: value.detach().float().sum() for name, value in values.items()}
        return metrics | {"loss": values["loss"].float().sum()}

    def _check(self, values: Mapping[str, object], log_probs: Tensor) -> None:
        if "loss" not in values:
            raise UserError(f'compute_loss returned a dict with {list(values)}. It needs the key "loss".')
        if taken := values.keys() & _BUILT_IN:
            raise UserError(
                f"compute_loss returned {min(taken)!r}, which is a built-in metric. Give yours another name."
            )
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.shape != log_probs.shape:
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
                raise UserError(
                    f"compute_loss must return one value for each supervised token, of shape {tuple(log_probs.shape)}, "
                    f"but its {name!r} has {found}. The module takes the mean itself."
                )
            if name == "loss" and log_probs.requires_grad and torch.is_grad_enabled() and not value.requires_grad:
                raise UserError(
                    "The loss that compute_loss returned has no gradient. Compute it from scores.log_probs."
                )
        self._names = self._names or list(values)
        if list(values) != self._names:
            raise UserError(f"compute_loss must always return the same keys: {self._names} first, now {list(values)}.")
