"""From a batch's rows to its summed losses, one pass at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lora._phases import phase
from lightning_lora.model._rows import Row, Rows
from lightning_lora.model._runner import Runner, next_tokens
from lightning_lora.model._splitting import IDLE, Splitter
from lightning_lora.model._shard import is_sharded
from lightning_lora.objectives._next_token import next_token_loss


@dataclass
class Passes:
    model: Any
    runner: Runner
    budget: int
    share: bool
    device: torch.device
    trainer: Any  # None outside a run

    def plan(self, rows: Rows) -> list[list[Row]]:
        passes = Splitter(self.budget, self.budget, self.share, self.runner.layout, self.runner.alone_above).split(rows.learnable)
        if is_sharded(self.model):  # each pass gathers the weights, so all ranks must make as many
            most = torch.tensor(len(passes), device=self.device)
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            passes += [IDLE] * (int(most) - len(passes))
        return passes

    def score(self, rows: list[Row]) -> tuple[Tensor, Tensor]:
        """The summed loss, and the number of right predictions."""
        # The weights are in the compute dtype already. Autocast would only make the Trainer's precision a second path.
        with torch.autocast(self.device.type, enabled=False):
            states, targets = self.runner.run(self.model, rows, self.device, share=self.share), next_tokens(rows, self.device)
            with phase(self.trainer, "loss"):
                return next_token_loss(states, targets, self.runner.head)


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
