"""One training step: split the batch, run each pass, take the loss, accumulate."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import Tensor

from lightning_lora._forward.batch import Batch, Row
from lightning_lora._forward.kernels.compiling import Compiler
from lightning_lora._forward.microbatches import EMPTY_PASS, as_many_on_each_rank
from lightning_lora._forward.runner import Runner
from lightning_lora._models.modes import set_eval_mode
from lightning_lora._models.structure import has_dropout, trained_parameters
from lightning_lora._objectives.base import Forward, Objective, Sums
from lightning_lora._objectives.custom import CustomLoss
from lightning_lora._objectives.router import RouterLoss
from lightning_lora._system.devices import forked_generators, seed_device
from lightning_lora._system.lightning_internals import compiler_of, trainer_of
from lightning_lora._system.logging import notice
from lightning_lora._training.accumulation import Accumulator, Totals, add_sums
from lightning_lora._training.auto_settings import MemoryChoice, MemoryConfig, savings_of
from lightning_lora._training.deferred import DeferredGradient
from lightning_lora.errors import UserError


@dataclass
class Step:
    """Built once for a run."""

    forward: Forward
    objective: Objective
    router_loss: RouterLoss | None
    turns_dropout_off: bool

    @classmethod
    def build(
        cls,
        module: LightningModule,
        runner: Runner,
        objective: Objective,
        custom_loss: CustomLoss | None,
        config: MemoryConfig,
        memory: MemoryChoice,
    ) -> "Step":
        savings, model = savings_of(config.over(memory)), module.get_submodule("model")
        runner.checkpointing, runner.offloading = savings.checkpointing, savings.offloading
        runner.use_tiles(savings.tiled)
        if savings.offloading and module.device.type == "cpu":
            notice("offload_activations has no effect on a CPU, where the activations are in host memory already.")
        runner.compiler = Compiler(compiler_of(module))
        if not runner.compiler.is_on and config.compiles(model, module.device):
            runner.compiler = Compiler.default()
        trainer = trainer_of(module)
        saves_in_a_thread = trainer is not None and isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO)
        runner.use_graphs(model, config.compile_kernels is not False and not saves_in_a_thread)
        splitter = replace(config.splitter(memory, module.device), layout=runner.layout, alone_above=runner.alone_above)
        splitter = objective.restrict(replace(splitter, has_mixers=runner.has_mixers))
        may_share = config.share_prefixes and splitter.layout == "packed"
        uses_dropout = has_dropout(model) and objective.uses_dropout
        forward = Forward(module, runner, splitter, may_share, uses_dropout, custom_loss)
        turns_dropout_off = has_dropout(model) and not objective.uses_dropout
        return cls(forward, objective, RouterLoss.of(forward.model), turns_dropout_off)

    def train(self, batch: Batch, trainer: Trainer, accumulator: Accumulator) -> Tensor:
        """The batch's mean loss. It has the gradient of all passes, though only the last keeps its activations."""
        batch = self._prepare(batch)
        units = self.objective.count(batch.rows)
        scale = accumulator.expected_gradient(units, trainer)
        *early_passes, last_pass = self._passes(batch, self.router_loss)

        totals = self.objective.tally(batch.rows, self.forward.device)
        early_gradient: Tensor | int = 0
        if early_passes:
            deferred = DeferredGradient(trained_parameters(self.forward.module), scale)
            for rows in early_passes:
                sums = self._run(batch, rows, self.router_loss)
                totals = add_sums(totals, sums)
                with self.forward.phase("backward"):
                    deferred.add(sums["loss"])
                del sums  # it would keep the memory of CUDA graphs, which a long pass may need
            early_gradient = deferred.as_loss()  # made first, so that backward reaches it after the activations

        sums = self._run(batch, last_pass, self.router_loss)
        totals = add_sums(totals, sums)
        accumulator.calls.append(Totals(totals, units, batch.tokens))
        last_gradient = sums["loss"] - sums["loss"].detach()
        return (totals["loss"] + early_gradient + last_gradient) / max(1, units)

    def evaluate(self, batch: Batch) -> Totals:
        """Without the routers' loss, so that `val/loss` does not depend on the batches or their passes."""
        batch = self._prepare(batch)
        totals = self.objective.tally(batch.rows, self.forward.device)
        for rows in self._passes(batch, None):
            totals = add_sums(totals, self._run(batch, rows, None))
        return Totals(totals, self.objective.count(batch.rows), batch.tokens)

    def loss(self, batch: Batch) -> Tensor:
        """The batch's mean loss with the graph of all its passes, for a caller outside the training loop."""
        batch = self._prepare(batch)
        losses = [self._run(batch, rows, self.router_loss)["loss"] for rows in self._passes(batch, self.router_loss)]
        return torch.stack(losses).sum() / max(1, self.objective.count(batch.rows))

    def _prepare(self, batch: Batch) -> Batch:
        if self.turns_dropout_off:  # and it stays off for the backward pass, which may run a block again
            set_eval_mode(self.forward.model)
        return self.objective.prepare(batch, self.forward)

    def _passes(self, batch: Batch, router_loss: RouterLoss | None) -> list[list[Row]]:
        if router_loss is None:
            rows = [row for row in batch.rows if self.objective.needs_pass(row)]
            passes = self.forward.splitter.split(rows, share=self.forward.shares_prefixes)
        else:
            passes = self.forward.splitter.split_whole(batch.all_rows)
        return as_many_on_each_rank(passes, self.forward.model)

    def _run(self, batch: Batch, rows: list[Row], router_loss: RouterLoss | None) -> Sums:
        forward = self.forward if router_loss is None else replace(self.forward, router_losses=[])
        if self.forward.custom_loss is not None:
            self.forward.custom_loss.batch = batch.inputs
        # The weights are in the compute dtype already. Autocast would only make the Trainer's precision a second path.
        with torch.autocast(self.forward.device.type, enabled=False):
            sums = self.objective(forward, rows)
        if router_loss is not None and forward.router_losses:
            # Each of the batch's tokens has an equal part in it, and the batch counts by its units.
            weight = 0.0 if rows is EMPTY_PASS else self.objective.count(batch.rows) / batch.tokens
            sums = router_loss.added_to(sums, weight * torch.stack(forward.router_losses).sum())
        if self.forward.module.training and torch.is_grad_enabled() and not sums["loss"].requires_grad:
            raise UserError(f"{type(self.forward.model).__name__} passes no gradient to any of the adapted layers.")
        return sums


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    """Random numbers that depend on `key` alone, so that a resumed run draws what the uninterrupted one does."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with forked_generators(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            seed_device(device, seed)
        yield
