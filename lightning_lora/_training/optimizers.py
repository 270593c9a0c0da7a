"""The optimizers and their parameter groups, gradient clipping, and changing the learning rate under a schedule."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lora._config import RunConfig
from lightning_lora._models.structure import adapter_layers, trained_parameters
from lightning_lora._system.logging import notice
from lightning_lora.errors import UserError, check_choice, check_number

ParamGroup = dict[str, Any]
_RATIO = "lr_ratio"  # a key of our groups: their rate over the module's
_RATIO_AT_ZERO = "lr_ratio_at_zero"  # the same for any group, while the rate is set to 0


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    lr: float
    weight_decay: float
    lora_plus_ratio: float
    default_lr: float  # the objective's
    create: Callable[[list[ParamGroup]], Optimizer] | None = None  # any other optimizer
    schedule: Callable[[Optimizer], LRSchedulerConfigType] | None = None
    description: str = ""  # of those two, by which a checkpoint knows them

    @classmethod
    def of(cls, config: RunConfig, default_lr: float) -> "OptimizerConfig":
        lr = default_lr if config.lr is None else config.lr
        return cls(config.optimizer, lr, config.weight_decay, config.lora_plus_ratio, default_lr)

    def __post_init__(self) -> None:
        check_choice("optimizer", self.name, ("adamw", "adamw_8bit", "paged_adamw_8bit"))
        check_number("lr", self.lr, at_least=0)
        check_number("weight_decay", self.weight_decay, at_least=0)
        check_number("lora_plus_ratio", self.lora_plus_ratio, above=0)

    @property
    def state_bytes(self) -> int:
        """Per trained parameter."""
        return 2 if self.name.endswith("adamw_8bit") and self.create is None else 8

    def build(self, module: nn.Module, lr: float, *, fused: bool) -> Optimizer:
        groups, weight_decay = self._groups(module, lr), float(self.weight_decay)
        if self.create is not None:
            return self.create(groups)
        if self.name == "adamw":
            return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=fused)
        if groups[0]["params"][0].device.type == "mps":
            raise UserError(f"bitsandbytes has no {self.name} for MPS. Use adamw.")
        from lightning_lora._training import adamw_8bit  # bitsandbytes is slow to import

        kind = adamw_8bit.AdamW8bit if self.name == "adamw_8bit" else adamw_8bit.PagedAdamW8bit
        return kind(groups, lr=lr, weight_decay=weight_decay)

    def check_used_by(self, trainer: Trainer) -> None:
        if self.lora_plus_ratio != 1 and all(len(optimizer.param_groups) == 1 for optimizer in trainer.optimizers):
            notice("lora_plus_ratio has no effect: your own configure_optimizers has one parameter group.")

    def _groups(self, module: nn.Module, lr: float) -> list[ParamGroup]:
        parameters = trained_parameters(module)
        if self.lora_plus_ratio == 1:
            return [{"params": parameters, "lr": lr}]
        layers = adapter_layers(module).values()
        faster = {layer.tensors()[name] for layer in layers for name in layer.adapter.lora_plus_names}
        ratio = float(self.lora_plus_ratio)
        return [
            {"params": [p for p in parameters if p not in faster], "lr": lr, _RATIO: 1.0},
            {"params": [p for p in parameters if p in faster], "lr": lr * ratio, _RATIO: ratio},
        ]


def clip_gradients(optimizer: Optimizer, limit: float | None, algorithm: str | None) -> Tensor | None:
    """Returns the norm before clipping, or None on a skipped step."""
    if not (parameters := [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]):
        return None
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
    if limit and algorithm == "value":
        torch.nn.utils.clip_grad_value_(parameters, limit)
    elif limit:
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    return norm


def move_peak(trainer: Trainer, old: float, new: float) -> None:
    """The groups keep their ratios. The one whose peak is `old`, or else the first, gets `new`."""
    for groups in (optimizer.param_groups for optimizer in trainer.optimizers):
        peaks = [_peak(group) for group in groups]
        reference = old if any(math.isclose(peak, old) for peak in peaks) else peaks[0]
        for group, peak in zip(groups, peaks, strict=True):
            ratio = group.get(_RATIO, peak / reference if reference else group.pop(_RATIO_AT_ZERO, 1))
            if not new:
                group[_RATIO_AT_ZERO] = ratio
            _set_peak(group, new * ratio)
    update_schedulers(trainer)


def update_schedulers(trainer: Trainer) -> None:
    """torch's schedulers have their own copy of the peaks."""
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [_peak(group) for group in scheduler.optimizer.param_groups]


def restore_ratios(trainer: Trainer) -> None:
    """The learning rate finder, and a scheduler that is given one number, set all groups to the same rate."""
    for groups in (optimizer.param_groups for optimizer in trainer.optimizers):
        if all(_RATIO in group and group["lr"] == groups[0]["lr"] for group in groups):
            for group in groups:
                group["lr"] *= group[_RATIO]


def take_new_settings(saved: Sequence[ParamGroup], fresh: Sequence[ParamGroup], changed: Collection[str]) -> None:
    """Give a checkpoint's groups the `lr` or `weight_decay` that each has in a freshly configured optimizer."""
    for group, new in zip(saved, fresh, strict=False):  # the optimizer itself refuses another number of groups
        if "lr" in changed:
            _set_peak(group, _peak(new))
        if "weight_decay" in changed and "weight_decay" in new:
            group["weight_decay"] = new["weight_decay"]


def _peak(group: ParamGroup) -> float:
    return group["initial_lr" if "initial_lr" in group else "lr"]


def _set_peak(group: ParamGroup, peak: float) -> None:
    """Under a schedule, `initial_lr` is the peak and `lr` keeps its share of it."""
    share = group["lr"] / group["initial_lr"] if group.get("initial_lr") else 1.0
    group["lr"] = peak * share
    if "initial_lr" in group:
        group["initial_lr"] = peak
