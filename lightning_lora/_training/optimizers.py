"""The optimizers by name, gradient clipping, and changing the learning rate under a schedule."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lora.errors import UserError, check_choice, check_number

ParamGroup = dict[str, Any]


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        check_choice("optimizer", self.name, ("adamw", "adamw_8bit", "paged_adamw_8bit"))
        check_number("lr", self.lr, at_least=0)
        check_number("weight_decay", self.weight_decay, at_least=0)

    @property
    def state_bytes(self) -> int:
        """Per trained parameter."""
        return 8 if self.name == "adamw" else 2

    def build(self, parameters: list[nn.Parameter], lr: float, *, fused: bool) -> Optimizer:
        weight_decay = float(self.weight_decay)
        if self.name == "adamw":
            return torch.optim.AdamW(parameters, lr=lr, weight_decay=weight_decay, fused=fused)
        if parameters[0].device.type == "mps":
            raise UserError(f"bitsandbytes has no {self.name} for MPS. Use adamw.")
        from lightning_lora._training import adamw_8bit  # bitsandbytes is slow to import

        kind = adamw_8bit.AdamW8bit if self.name == "adamw_8bit" else adamw_8bit.PagedAdamW8bit
        return kind(parameters, lr=lr, weight_decay=weight_decay)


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


def move_peak(groups: Sequence[ParamGroup], old: float, new: float) -> None:
    """The groups keep their ratios. The one whose peak is `old`, or else the first, gets `new`."""
    peaks = [_peak(group) for group in groups]
    reference = old if any(math.isclose(peak, old) for peak in peaks) else peaks[0]
    for group, peak in zip(groups, peaks, strict=True):
        _set_peak(group, new * (peak / reference) if reference else new)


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
