"""From a batch's rows to its summed losses, one pass at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_lora._forward.batch import Row, Rows
from lightning_lora._forward.microbatches import IDLE, Splitter
from lightning_lora._models.sharding import is_sharded
from lightning_lora._objectives.base import Objective, Student
from lightning_lora.errors import UserError


@dataclass
class Passes:
    student: Student
    splitter: Splitter
    objective: Objective

    def plan(self, rows: Rows) -> list[list[Row]]:
        passes = self.splitter.split(rows.learnable)
        if is_sharded(self.student.model):  # each pass gathers the weights, so all ranks must make as many
            most = torch.tensor(len(passes), device=self.student.device)
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            passes += [IDLE] * (int(most) - len(passes))
        return passes

    def score(self, rows: list[Row]) -> dict[str, Tensor]:
        # The weights are in the compute dtype already. Autocast would only make the Trainer's precision a second path.
        with torch.autocast(self.student.device.type, enabled=False):
            sums = self.objective(self.student, rows)
        trainer = self.student.trainer
        if trainer is not None and trainer.training and torch.is_grad_enabled() and not sums["loss"].requires_grad:
            raise UserError(f"{type(self.student.model).__name__} passes no gradient to any of the adapted layers.")
        return sums


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Random numbers that depend on `key` alone, so a resumed run draws what the unbroken one does."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
