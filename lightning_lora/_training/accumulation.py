"""The mean over an objective's units: those between two optimizer steps, or of a validation, on all ranks."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_lora._adapters.inject import report_untrained_layers
from lightning_lora._objectives.base import Sums
from lightning_lora._system.lightning_internals import phase

_MIN_DIVISOR = 64


class Window(NamedTuple):
    """What one optimizer step trained on."""

    means: dict[str, Tensor]  # empty where there was nothing to learn
    tokens: int
    seconds: float


class Accumulator:
    """Lightning would average the batches' means, which overweights a batch with few units.

    Here each batch's summed loss is divided by one constant, and `backward_and_average` then replaces that constant
    with the true count.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.began = time.perf_counter()
        self._sums: Sums = {}
        self._units = self._tokens = 0
        self._has_checked_gradients = False

    def open(self, first_units: int, batches: int) -> None:
        # Near a batch's own count, so that fp16 gradients have the size of a mean's.
        self.batch_divisor = max(first_units, 1 if batches == 1 else _MIN_DIVISOR)
        self.divisor = self.batch_divisor * batches
        self.is_open = True

    def add(self, sums: Sums, units: int, tokens: int) -> None:
        self._sums = add_sums(self._sums, sums)
        self._units += units
        self._tokens += tokens

    def backward_and_average(self, module: LightningModule, last_batch: Callable[[], Tensor] | None) -> Tensor | None:
        """The optimizer's closure. It leaves the gradient of the mean in the parameters, the same on every rank."""
        trainer = module.trainer
        parallel = trainer.strategy if isinstance(trainer.strategy, ParallelStrategy) else None
        with parallel.block_backward_sync() if parallel else nullcontext():  # we sum over the ranks ourselves
            loss = last_batch() if last_batch else None
        if not self.is_open:  # a subclass's `training_step` has not called ours
            return loss
        if self._units and not self._has_checked_gradients:
            self._has_checked_gradients = True
            report_untrained_layers(module.get_submodule("model"))
        parameters = trained_parameters(module)
        with phase(trainer, "sync" if trainer.world_size > 1 else "unscale_clip"):
            if trainer.world_size > 1:
                self._average_over_ranks(parameters)
            elif self._units not in (0, self.divisor):
                for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
                    grad.mul_(self.divisor / self._units)
            if not self._units:
                module.zero_grad()  # to None, or momentum and weight decay would still move the weights
        return loss

    def close(self) -> Window:
        """After the optimizer's step."""
        now = time.perf_counter()
        means = {name: total / self._units for name, total in self._sums.items()} if self._units else {}
        window = Window(means, self._tokens, now - self.began)
        self.is_open, self.began = False, now
        self._sums, self._units, self._tokens = {}, 0, 0
        return window

    def _average_over_ranks(self, parameters: list[nn.Parameter]) -> None:
        """In one message, which every rank sends whatever it saw, and alike under DDP and FSDP2."""
        grads = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        counts = torch.tensor([self._units, self._tokens], dtype=torch.float32, device=grads[0].device)
        flat = torch.cat([*grads, torch.stack(list(self._sums.values())), counts])
        gradient, sums, counts = flat.split([len(flat) - len(self._sums) - 2, len(self._sums), 2])
        gradient.mul_(self.divisor)
        torch.distributed.all_reduce(flat)
        self._sums = dict(zip(self._sums, sums.clone(), strict=True))
        self._units, self._tokens = map(round, counts.tolist())
        means = gradient.div_(max(1, self._units)).split([p.numel() for p in parameters])
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean.view_as(parameter).to(parameter.dtype)


def add_sums(totals: Mapping[str, Tensor], sums: Mapping[str, Tensor]) -> Sums:
    return {name: totals.get(name, 0) + value.detach() for name, value in sums.items()}


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class ValidationTotals(Metric):
    full_state_update = False
    sums: Tensor
    units: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names
        self.add_state("sums", torch.zeros(len(names), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("units", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, sums: Mapping[str, Tensor], units: int) -> None:
        self.sums = self.sums + torch.stack([sums[name].float() for name in self.names])
        self.units = self.units + units

    def compute(self) -> dict[str, Tensor]:
        """The means."""
        return dict(zip(self.names, self.sums / self.units, strict=True))
