"""Putting adapters into a model, and working on all of them at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_lora._adapters.base import Adapter
from lightning_lora._adapters.lora import LoRA
from lightning_lora._adapters.targets import select_layers
from lightning_lora._models.nf4.quantize import adopt_nf4
from lightning_lora._models.structure import adapter_layers, refuse_adapted
from lightning_lora._system.logging import notice
from lightning_lora._system.types import Json

# A saved adapter is of the first kind whose `peft_flags` are all set in its config. LoRA has none, so it stays last.
KINDS: list[type[Adapter]] = [LoRA]


def adapter_kind(peft_config: Json) -> type[Adapter]:
    return next(kind for kind in KINDS if all(peft_config.get(flag) for flag in kind.peft_flags))


def apply_lora(
    model: nn.Module,
    *,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "all-linear",
    rslora: bool = False,
) -> nn.Module:
    """Freeze `model` and give its `targets` LoRA layers, in place. Returns the model."""
    lora = LoRA(rank, alpha, dropout, rslora)
    refuse_adapted(model)
    adopt_nf4(model)
    adapters = dict.fromkeys(select_layers(model, targets), lora)
    inject(model.requires_grad_(False), adapters)
    return model


def lora_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The adapters' entries of `model.state_dict()`, which `load_state_dict(..., strict=False)` puts back."""
    layers = adapter_layers(model).items()
    return {f"{path}.{name}": tensor.detach() for path, layer in layers for name, tensor in layer.tensors().items()}


def inject(model: nn.Module, adapters: Mapping[str, Adapter], generator: torch.Generator | None = None) -> None:
    """Wrap the layer at each path."""
    for path, adapter in adapters.items():
        model.set_submodule(path, adapter.build(model.get_submodule(path), generator))


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """The model answers as its base does, whether the adapters are ours or PEFT's."""
    with ExitStack() as undo:
        for layer in adapter_layers(model).values():
            undo.enter_context(layer.disabled())
        if disable_peft := getattr(model, "disable_adapter", None):
            for parameter in model.parameters():  # PEFT freezes and unfreezes them as it goes
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            undo.enter_context(disable_peft())
        yield


def report_untrained_layers(model: nn.Module) -> None:
    """Call it after a backward pass. Experts are left out, since one may simply have been routed no token."""
    layers = {path: one.tensors().values() for path, one in adapter_layers(model).items() if ".experts." not in path}
    idle = [path for path, tensors in layers.items() if any(t.requires_grad and t.grad is None for t in tensors)]
    if idle:
        notice(
            f"{len(idle)} adapted layers get no gradient, such as {idle[0]}: the model does not call them here. "
            "Their adapters will not change."
        )
