"""The optimizers by name."""

from collections.abc import Iterable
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
    from lightning_lora._training import eight_bit  # bitsandbytes is slow to import

    kind = eight_bit.AdamW8bit if name == "adamw_8bit" else eight_bit.PagedAdamW8bit
    return kind(parameters, lr=lr, weight_decay=weight_decay)


def move_peak(groups: Iterable[dict[str, Any]], lr: float) -> None:
    """Under a schedule, `initial_lr` is the peak and `lr` keeps its share of it."""
    for group in groups:
        share = group["lr"] / group["initial_lr"] if group.get("initial_lr") else 1.0
        group["lr"] = lr * share
        if "initial_lr" in group:
            group["initial_lr"] = lr
