"""LoRA and NF4 QLoRA fine-tuning on the stock Lightning Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_lora._adapters.inject import apply_lora as apply_lora
    from lightning_lora._adapters.parts import lora_state_dict as lora_state_dict
    from lightning_lora._api.fit import fit as fit
    from lightning_lora._api.run import Run as Run
    from lightning_lora._api.run import load as load
    from lightning_lora._api.sweep import sweep as sweep
    from lightning_lora._export.from_checkpoint import PeftAdapterBundle as PeftAdapterBundle
    from lightning_lora._models.load import load_base as load_base
    from lightning_lora._objectives.custom import Scores as Scores
    from lightning_lora._objectives.distillation.teacher import SafeTensorsTeacher as SafeTensorsTeacher
    from lightning_lora.data import InstructionDataModule as InstructionDataModule
    from lightning_lora.module import LoRAModule as LoRAModule

# Imported on first use: torch, Lightning and transformers take seconds, which not every command needs to wait for.
_HOMES = {
    "InstructionDataModule": "data",
    "LoRAModule": "module",
    "PeftAdapterBundle": "_export.from_checkpoint",
    "Run": "_api.run",
    "SafeTensorsTeacher": "_objectives.distillation.teacher",
    "Scores": "_objectives.custom",
    "apply_lora": "_adapters.inject",
    "fit": "_api.fit",
    "load": "_api.run",
    "load_base": "_models.load",
    "lora_state_dict": "_adapters.parts",
    "sweep": "_api.sweep",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "commands", "errors"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
