"""The mean over an objective's units between two optimizer steps, on all ranks."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_lora._adapters.inject import report_untrained_layers
from lightning_lora._models.structure import trained_parameters
from lightning_lora._objectives.base import Sums
from lightning_lora._system.lightning_internals import callbacks_of, phase, scaler_of
from lightning_lora.callbacks import LossScaling

_MIN_DIVISOR = 64


@dataclass
class Totals:
    sums: Sums = field(default_factory=dict)
    units: int = 0
    tokens: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(add_sums(self.sums, other.sums), self.units + other.units, self.tokens + other.tokens)

    def means(self) -> dict[str, Tensor]:
        return {name: total / self.units for name, total in self.sums.items()}


class Window(NamedTuple):
    """What one optimizer step trained on."""

    means: dict[str, Tensor]  # empty where there was nothing to learn
    tokens: int
    seconds: float


class Accumulator:
    """Lightning would average the batches' losses, which overweights a batch with few units.

    Here whatever `training_step` returns is weighted by its batch's units over one constant, and
    `average` then replaces that constant with the true count.
    """

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.batch_idx = 0
        self.calls: list[Totals] = []  # of our training step in this batch. A subclass may make none, or several
        self._has_checked_gradients = False
        self._totals = Totals()
        self._batch_divisor = 0
        self._other_batches = 0  # whose loss did not come from our training step
        self.is_averaged = False

    def begin_batch(self, batch_idx: int, trainer: Trainer) -> None:
        self.batch_idx = batch_idx
        self.calls = []
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._clear()
            if trainer.lightning_module.automatic_optimization:
                trainer.optimizers[0].zero_grad()  # Lightning would hold the last step's through the forward pass

    def is_at_last_batch(self, trainer: Trainer) -> bool:
        """Of those that the next optimizer step takes."""
        return (self.batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch

    def expected_gradient(self, units: int, trainer: Trainer) -> float:
        """What the summed loss of a batch will get in backward, unless a subclass changes the loss."""
        if self.is_averaged:  # an optimizer such as LBFGS takes several gradients in a step
            self._clear()
        batches = trainer.accumulate_grad_batches
        if not self._batch_divisor:
            # Near a batch's own count, so that fp16 gradients have the size of a mean's.
            self._batch_divisor = max(units, 1 if batches == 1 else _MIN_DIVISOR)
        return _loss_scale(trainer) / (self._batch_divisor * batches)

    def weigh(self, loss: Tensor) -> None:
        """Before Lightning calls backward on `loss`. A batch that a subclass skips never gets here."""
        if self.is_averaged:
            self._clear()
        if not self.calls:
            self._other_batches += 1
            return
        batch, self.calls = sum(self.calls, Totals()), []
        self._totals += batch
        if (weight := batch.units / self._batch_divisor) != 1:
            loss.register_hook(lambda grad: grad * weight)

    def average(self, module: LightningModule) -> None:
        """After the last backward pass. It leaves the mean's gradient in the parameters, the same on every rank."""
        if self.is_averaged:
            return
        self.is_averaged = True
        trainer = module.trainer
        if self._totals.units and not self._has_checked_gradients:
            self._has_checked_gradients = True
            report_untrained_layers(module.get_submodule("model"))

        divisor = self._batch_divisor * trainer.accumulate_grad_batches
        weight = self._totals.units + self._other_batches * self._batch_divisor
        if not divisor:  # only a subclass's own losses, which keep Lightning's average
            divisor = weight = 1
        with phase(trainer, "sync" if trainer.world_size > 1 else "unscale_clip"):
            if trainer.world_size > 1:
                weight = self._average_over_ranks(trained_parameters(module), divisor, weight)
            elif weight not in (0, divisor):
                for grad in (one.grad for one in trained_parameters(module) if one.grad is not None):
                    grad.mul_(divisor / weight)
            if not weight:
                module.zero_grad()  # to None, or momentum and weight decay would still move the weights

    def close(self) -> Window:
        """After the optimizer's step."""
        now, totals = time.perf_counter(), self._totals
        window = Window(totals.means() if totals.units else {}, totals.tokens, now - self.began)
        self.began = now
        self._clear()
        return window

    def _clear(self) -> None:
        self._totals = Totals()
        self.is_averaged = False
        self._batch_divisor = self._other_batches = 0

    def _average_over_ranks(self, parameters: list[nn.Parameter], divisor: int, weight: int) -> int:
        """In one message, which every rank sends whatever it saw, and alike under DDP and FSDP2."""
        totals = self._totals
        grads = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        counts = torch.tensor([weight, totals.units, totals.tokens], dtype=torch.float32, device=grads[0].device)
        flat = torch.cat([*grads, *(total[None] for total in totals.sums.values()), counts])
        gradient, sums, counts = flat.split([len(flat) - len(totals.sums) - 3, len(totals.sums), 3])
        gradient.mul_(divisor)
        torch.distributed.all_reduce(flat)
        weight, units, tokens = map(round, counts.tolist())
        self._totals = Totals(dict(zip(totals.sums, sums.clone(), strict=True)), units, tokens)
        means = gradient.div_(max(1, weight)).split([p.numel() for p in parameters])
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean.view_as(parameter).to(parameter.dtype)
        return weight


def add_sums(totals: Mapping[str, Tensor], sums: Mapping[str, Tensor]) -> Sums:
    return {**totals, **{name: totals.get(name, 0) + value.detach() for name, value in sums.items()}}


def _loss_scale(trainer: Trainer) -> float:
    if (scaler := scaler_of(trainer)) is not None:
        return scaler.get_scale()
    return next((scaling.scale for scaling in callbacks_of(trainer, LossScaling) if scaling.enabled), 1.0)
