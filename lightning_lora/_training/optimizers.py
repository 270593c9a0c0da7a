"""The optimizers by name."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_lora.errors import UserError

OPTIMIZERS = ("adamw", "adamw_8bit", "paged_adamw_8bit")


def make_optimizer(
    name: str, parameters: list[nn.Parameter], lr: float, weight_decay: float, *, fused: bool
) -> Optimizer:
    if name == "adamw":
        return torch.optim.AdamW(parameters, lr=lr, weight_decay=weight_decay, fused=fused)
    if parameters[0].device.type == "mps":
        raise UserError(f"bitsandbytes has no {name} for MPS. Use adamw.")
    from lightning_lora._training import adamw_8bit  # bitsandbytes is slow to import

    kind = adamw_8bit.AdamW8bit if name == "adamw_8bit" else adamw_8bit.PagedAdamW8bit
    return kind(parameters, lr=lr, weight_decay=weight_decay)


def move_peak(groups: Sequence[dict[str, Any]], old: float, new: float) -> None:
    """The groups keep their ratios. The one whose peak is `old`, or else the first, gets `new`."""
    peaks = [_peak(group) for group in groups]
    reference = old if any(math.isclose(peak, old) for peak in peaks) else peaks[0]
    for group, peak in zip(groups, peaks, strict=True):
        _set_peak(group, new * (peak / reference) if reference else new)


def take_new_settings(
    saved: Sequence[dict[str, Any]], fresh: Sequence[dict[str, Any]], changed: Collection[str]
) -> None:
    """Give a checkpoint's groups the `lr` or `weight_decay` that each has in a freshly configured optimizer."""
    for group, new in zip(saved, fresh, strict=False):  # the optimizer itself refuses another number of groups
        if "lr" in changed:
            _set_peak(group, _peak(new))
        if "weight_decay" in changed and "weight_decay" in new:
            group["weight_decay"] = new["weight_decay"]


def _peak(group: Mapping[str, Any]) -> float:
    return group.get("initial_lr", group["lr"])


def _set_peak(group: dict[str, Any], peak: float) -> None:
    """Under a schedule, `initial_lr` is the peak and `lr` keeps its share of it."""
    share = group["lr"] / group["initial_lr"] if group.get("initial_lr") else 1.0
    group["lr"] = peak * share
    if "initial_lr" in group:
        group["initial_lr"] = peak
