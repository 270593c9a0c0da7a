"""What an objective is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_lora._forward.batch import Row
from lightning_lora._forward.capture import Taps
from lightning_lora._forward.runner import Runner


@dataclass
class Student:
    """The model that is trained, and how it runs."""

    model: Any
    runner: Runner
    device: torch.device
    share: bool  # whether rows share their common prefixes
    trainer: Any  # None outside a run

    def run(self, rows: Sequence[Row], taps: Taps | None = None) -> Tensor:
        return self.runner.run(self.model, rows, self.device, share=self.share, taps=taps)


# From one pass's rows to sums over their supervised tokens. "loss" is minimised, and the others are logged.
Objective = Callable[[Student, Sequence[Row]], dict[str, Tensor]]
