"""Putting LoRA layers into a model, and reading them out."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_lora._notices import notice
from lightning_lora.errors import UserError, check_number
from lightning_lora.model._lora import LoRALinear
from lightning_lora.model._quantize import adopt_nf4
from lightning_lora.model._structure import lora_layers
from lightning_lora.model._targets import select_layers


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
    check_lora_settings(rank, alpha, dropout)
    refuse_adapted(model)
    adopt_nf4(model)
    add_layers(model, dict.fromkeys(select_layers(model, targets), (rank, alpha)), dropout=dropout, rslora=rslora)
    return model


def lora_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The adapters' entries of `model.state_dict()`, which `load_state_dict(..., strict=False)` puts back."""
    return {
        f"{path}.{name}.weight": layer.get_parameter(f"{name}.weight").detach()
        for path, layer in lora_layers(model).items()
        for name in ("lora_A", "lora_B")
    }


def add_layers(
    model: nn.Module,
    sizes: Mapping[str, tuple[int, float]],
    *,
    dropout: float,
    rslora: bool,
    generator: torch.Generator | None = None,
    freeze: bool = True,
) -> None:
    """`sizes` gives the rank and alpha for each path. With `freeze`, only these layers' adapters will train."""
    if freeze:
        model.requires_grad_(False)
    for path, (rank, alpha) in sizes.items():
        layer = LoRALinear(model.get_submodule(path), rank, alpha, dropout=dropout, rslora=rslora, generator=generator)
        model.set_submodule(path, layer)


def report_untrained_layers(model: nn.Module) -> None:
    """After a backward pass. An expert may only have been given no token."""
    layers = {path: layer.lora_B.weight for path, layer in lora_layers(model).items() if ".experts." not in path}
    idle = [path for path, weight in layers.items() if weight.requires_grad and weight.grad is None]
    if idle:
        notice(
            f"{len(idle)} adapted layers get no gradient, such as {idle[0]}: the model does not call them here. "
            "Their adapters will not change."
        )


def check_lora_settings(rank: int, alpha: float, dropout: float = 0.0) -> None:
    check_number("rank", rank, at_least=1, whole=True)
    check_number("alpha", alpha, above=0)
    check_number("dropout", dropout, at_least=0, below=1)


def refuse_adapted(model: nn.Module) -> None:
    if any(hasattr(module, "lora_A") for module in model.modules()):
        raise UserError(
            "This model already has LoRA layers. Give a fresh base; to train a saved adapter further, set `adapter`."
        )
