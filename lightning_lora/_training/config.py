"""Which adapter a module builds: the one that its arguments describe, or a saved one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_lora._adapters.inject import inject
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.targets import select_layers
from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._export.install import install, saved_adapters
from lightning_lora._export.peft_config import CONFIG_FILE, per_layer
from lightning_lora._export.record import Record
from lightning_lora._export.saved import Saved
from lightning_lora._hub.source import may_be_hub_id
from lightning_lora._system.files import local_copy
from lightning_lora.errors import UserError

_DEFAULTS = {"rank": 16, "alpha": 32, "rslora": False, "targets": "all-linear"}


@dataclass
class AdapterSettings:
    rank: int
    alpha: float
    rslora: bool
    targets: str | Sequence[str]
    rank_pattern: Mapping[str, int] | None
    alpha_pattern: Mapping[str, float] | None
    dropout: float
    saved: PeftAdapterBundle | None = None
    folder: Path | None = None  # the saved adapter's
    record: Record = field(default_factory=Record)

    def __post_init__(self) -> None:
        LoRA(self.rank, self.alpha, self.dropout)
        if not isinstance(self.targets, str):
            self.targets = list(self.targets)

    def start_from(self, folder: str | os.PathLike[str]) -> None:
        """`folder` may also be a hub id, as owner/name."""
        given = os.path.expanduser(folder)
        is_id = "/" in given and may_be_hub_id(given) and not os.path.exists(given)
        place = Saved(given).folder if is_id else local_copy(given)
        if is_id and not (place / CONFIG_FILE).is_file():
            raise UserError(f"{given} is a whole model, not an adapter. Give it as the base.")
        self.saved, self.folder = PeftAdapterBundle.load(place), place.absolute()
        self.record = Record.read(self.folder)
        for name in ("rank", "alpha", "rslora"):
            if getattr(self, name) not in (_DEFAULTS[name], own := getattr(self.saved, name)):
                raise UserError(
                    f"{name} is {getattr(self, name)}, but the adapter in {folder} has {own}. Leave {name} out."
                )
            setattr(self, name, own)

    def sizes(self, model: nn.Module) -> dict[str, tuple[int, float]]:
        """The rank and alpha of each layer to adapt, for a model that has no adapters yet."""
        asked = {
            path: (per_layer(self.rank_pattern, path, self.rank), per_layer(self.alpha_pattern, path, self.alpha))
            for path in select_layers(model, self.targets)
        }
        for rank, alpha in set(asked.values()):
            LoRA(rank, alpha)
        if self.saved is None:
            return asked
        saved = {path: adapter.peft_config() for path, adapter in saved_adapters(self.saved, model).items()}
        sizes = {path: (config["r"], config["lora_alpha"]) for path, config in saved.items()}
        if asked != sizes and (self.targets != _DEFAULTS["targets"] or self.rank_pattern or self.alpha_pattern):
            raise UserError("The saved adapter has other layers than targets and the patterns ask for. Leave them out.")
        return sizes

    def apply(self, model: nn.Module, sizes: Mapping[str, tuple[int, float]], seed: int) -> None:
        adapters = {path: LoRA(*size, self.dropout, self.rslora) for path, size in sizes.items()}
        inject(model.requires_grad_(False), adapters, torch.Generator().manual_seed(seed))
        if self.saved is not None:
            install(self.saved, model)

    def arguments(self, sizes: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
        """Arguments that build the same layers again, without the saved adapter's folder."""
        if self.saved is None:
            return {}
        return {
            "adapter": None,
            "rank": self.rank,
            "alpha": self.alpha,
            "rslora": self.rslora,
            "targets": list(sizes),
            "rank_pattern": {path: rank for path, (rank, _) in sizes.items() if rank != self.rank} or None,
            "alpha_pattern": {path: alpha for path, (_, alpha) in sizes.items() if alpha != self.alpha} or None,
        }
