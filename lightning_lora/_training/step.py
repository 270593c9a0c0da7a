"""One training step: split the batch, run each pass, take the loss, accumulate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lightning_lora._forward.batch import Batch, Row
from lightning_lora._forward.microbatches import EMPTY_PASS, Splitter
from lightning_lora._forward.runner import Runner
from lightning_lora._models.sharding import is_sharded
from lightning_lora._models.structure import has_dropout
from lightning_lora._objectives.base import Forward, Objective, Sums
from lightning_lora._system.devices import seed_device
from lightning_lora._training.accumulation import Accumulator, ValidationTotals, add_sums
from lightning_lora._training.auto_settings import MemoryConfig, MemorySettings
from lightning_lora.errors import UserError


@dataclass
class Step:
    """Built once for a run."""

    forward: Forward
    splitter: Splitter
    objective: Objective

    @classmethod
    def build(
        cls, module: LightningModule, runner: Runner, objective: Objective, config: MemoryConfig, memory: MemorySettings
    ) -> "Step":
        runner.checkpointing = memory["activation_checkpointing"]
        splitter = replace(config.splitter(memory, module.device), layout=runner.layout, alone_above=runner.alone_above)
        splitter = objective.restrict(splitter)
        may_share = config.share_prefixes and splitter.layout == "packed"
        return cls(Forward(module, runner, may_share, has_dropout(module.get_submodule("model"))), splitter, objective)

    def train(self, batch: Batch, trainer: Trainer, accumulator: Accumulator) -> Tensor:
        """Returns the batch's mean loss, on which Lightning calls backward for the last pass."""
        optimizer = trainer.optimizers[0]
        units = self.objective.count(batch.rows)
        if not accumulator.is_open:
            optimizer.zero_grad()
            accumulator.open(units, trainer.accumulate_grad_batches)

        totals: Sums = {}
        passes = self._split(batch)
        for number, rows in enumerate(passes, 1):
            sums = self._run(rows)
            if torch.is_grad_enabled() and not sums["loss"].requires_grad:
                raise UserError(f"{type(self.forward.model).__name__} passes no gradient to any of the adapted layers.")
            totals = add_sums(totals, sums)
            if number < len(passes):  # free its activations before the next pass
                with self.forward.phase("backward"):
                    trainer.strategy.backward(sums["loss"] / accumulator.divisor, optimizer)
        accumulator.add(totals, units, batch.tokens)

        # The value is the whole batch's. The gradient is the last pass's, which Lightning divides by the batches.
        last_gradient = (sums["loss"] - sums["loss"].detach()) / accumulator.batch_divisor
        return totals["loss"] / max(1, units) + last_gradient

    def validate(self, batch: Batch, totals: ValidationTotals) -> None:
        for rows in self._split(batch):
            totals.update(self._run(rows), self.objective.count(rows))

    def loss(self, batch: Batch) -> Tensor:
        """The batch's mean loss with the graph of all its passes, for a caller with no Trainer."""
        losses = [self._run(rows)["loss"] for rows in self._split(batch)]
        return torch.stack(losses).sum() / max(1, self.objective.count(batch.rows))

    def _split(self, batch: Batch) -> list[list[Row]]:
        passes = self.splitter.split(batch.rows, share=self.forward.shares_prefixes)
        if is_sharded(self.forward.model):  # each pass gathers the weights, so all ranks must make as many
            most = torch.tensor(len(passes), device=self.forward.device)
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
            passes += [EMPTY_PASS] * (int(most) - len(passes))
        return passes

    def _run(self, rows: list[Row]) -> Sums:
        # The weights are in the compute dtype already. Autocast would only make the Trainer's precision a second path.
        with torch.autocast(self.forward.device.type, enabled=False):
            return self.objective(self.forward, rows)


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Random numbers that depend on `key` alone, so that a resumed run draws what the uninterrupted one does."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type in ("cuda", "mps"):
            seed_device(device, seed)
        yield
