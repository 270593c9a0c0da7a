"""The table of adapter kinds."""

from torch import nn

from lightning_lora._adapters.dora import DoRA
from lightning_lora._adapters.experts import ExpertLoRA, RouterLoRA
from lightning_lora._adapters.lora import LoRA
from lightning_lora._models.experts.storage import layer_at
from lightning_lora._models.experts.weights import FloatExperts, NF4Experts
from lightning_lora._models.structure import LINEAR_TYPES
from lightning_lora._system.table import Table
from lightning_lora._system.types import Json
from lightning_lora.errors import UserError

ADAPTER_KINDS: Table[type[LoRA]] = Table("adapter_kind", {"lora": LoRA, "dora": DoRA})


def name_of(adapter: object) -> str:
    """LoRA on experts or on a router counts as LoRA."""
    return next((name for name, kind in ADAPTER_KINDS.items() if type(adapter) is kind), "lora")


def kind_in(peft_config: Json) -> type[LoRA]:
    """Of the kinds whose flags the config sets, the one that has the most."""
    kinds = [kind for _, kind in ADAPTER_KINDS.items() if all(peft_config.get(flag) for flag in kind.peft_flags)]
    return max(kinds, key=lambda kind: len(kind.peft_flags))


def adapter_for(model: nn.Module, path: str, lora: LoRA) -> LoRA:
    """These settings, in the kind that the layer takes."""
    layer = layer_at(model, path)
    if isinstance(layer, LINEAR_TYPES):
        return lora
    if lora.dropout or lora.peft_flags:
        setting = "dropout" if lora.dropout else name_of(lora)
        raise UserError(f"PEFT loads no adapter that has both {setting} and LoRA on {path}. Leave one of them out.")
    kind = ExpertLoRA if isinstance(layer, FloatExperts | NF4Experts) else RouterLoRA
    return kind(lora.rank, lora.alpha, rslora=lora.rslora)
