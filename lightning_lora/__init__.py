"""LoRA and NF4 QLoRA fine-tuning on the stock Lightning Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_lora.artifacts._bundle import PeftAdapterBundle
    from lightning_lora.data import InstructionDataModule
    from lightning_lora.model._adapters import apply_lora, lora_state_dict
    from lightning_lora.model._load import load_base
    from lightning_lora.model._teacher import SafeTensorsTeacher
    from lightning_lora.module import LoRAModule

__all__ = [
    "InstructionDataModule",
    "LoRAModule",
    "PeftAdapterBundle",
    "SafeTensorsTeacher",
    "apply_lora",
    "load_base",
    "lora_state_dict",
]

# Imported on first use: torch, Lightning and transformers take seconds, which not every command needs to wait for.
_HOMES = {
    "InstructionDataModule": "data",
    "LoRAModule": "module",
    "PeftAdapterBundle": "artifacts._bundle",
    "SafeTensorsTeacher": "model._teacher",
    "apply_lora": "model._adapters",
    "load_base": "model._load",
    "lora_state_dict": "model._adapters",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
