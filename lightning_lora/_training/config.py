"""Which adapters a module builds: those that its arguments describe, or a saved one's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.targets import select_layers
from lightning_lora._export.bundle import PeftAdapterBundle, saved_adapters
from lightning_lora._export.peft_config import CONFIG_FILE, per_layer
from lightning_lora._export.saved import ExportRecord, SavedModel
from lightning_lora._hub.source import may_be_hub_id
from lightning_lora._system.files import local_copy
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

_DEFAULTS = {"rank": 16, "alpha": 32, "rslora": False}


@dataclass(frozen=True)
class AdapterConfig:
    lora: LoRA  # for the layers that no pattern names
    targets: str | Sequence[str]
    rank_pattern: Mapping[str, int] | None
    alpha_pattern: Mapping[str, float] | None
    saved: PeftAdapterBundle | None = None  # the adapter to start from, with its folder and its record
    folder: Path | None = None
    record: ExportRecord = field(default_factory=ExportRecord)

    def starting_from(self, adapter: str | os.PathLike[str]) -> "AdapterConfig":
        """`adapter` is a folder, or a hub id as owner/name."""
        given = os.path.expanduser(adapter)
        is_hub_id = "/" in given and may_be_hub_id(given) and not os.path.exists(given)
        folder = SavedModel(given).folder if is_hub_id else local_copy(given)
        if is_hub_id and not (folder / CONFIG_FILE).is_file():
            raise UserError(f"{given} is a whole model, not an adapter. Give it as the base.")
        saved = PeftAdapterBundle.load(folder)
        for name, default in _DEFAULTS.items():
            asked, own = getattr(self.lora, name), getattr(saved, name)
            if asked not in (default, own):
                raise UserError(f"{name} is {asked}, but the adapter in {adapter} has {own}. Leave {name} out.")
        lora = replace(self.lora, rank=saved.rank, alpha=saved.alpha, rslora=saved.rslora)
        folder = folder.absolute()
        return replace(self, lora=lora, saved=saved, folder=folder, record=ExportRecord.read(folder))

    def adapters(self, model: nn.Module) -> dict[str, Adapter]:
        """By each layer's path, for a model that has no adapters yet."""
        asked: dict[str, Adapter] = {
            path: replace(
                self.lora,
                rank=per_layer(self.rank_pattern, path, self.lora.rank),
                alpha=per_layer(self.alpha_pattern, path, self.lora.alpha),
            )
            for path in select_layers(model, self.targets)
        }
        if self.saved is None:
            return asked
        own = saved_adapters(self.saved, model)
        saved = {path: adapter.with_dropout(self.lora.dropout) for path, adapter in own.items()}
        if asked != saved and (self.targets != "all-linear" or self.rank_pattern or self.alpha_pattern):
            raise UserError("The saved adapter has other layers than targets and the patterns ask for. Leave them out.")
        return saved

    def hyperparameters(self, adapters: Mapping[str, Adapter]) -> Json:
        """Arguments that build the same layers again, without the saved adapter's folder."""
        if self.saved is None:
            return {}
        rank, alpha = self.lora.rank, self.lora.alpha
        sizes = {path: adapter.rank_and_alpha for path, adapter in adapters.items()}
        return {
            "adapter": None,
            "rank": rank,
            "alpha": alpha,
            "rslora": self.lora.rslora,
            "targets": list(adapters),
            "rank_pattern": {path: own for path, (own, _) in sizes.items() if own != rank} or None,
            "alpha_pattern": {path: own for path, (_, own) in sizes.items() if own != alpha} or None,
        }
