"""Putting a saved adapter's matrices into a model."""

from typing import Any

import torch
from torch import nn

from lightning_lora._adapters.lora import LoRA
from lightning_lora._export.bundle import PeftAdapterBundle
from lightning_lora._models.linear import LINEAR_TYPES, features
from lightning_lora.errors import UserError


def fitted(bundle: PeftAdapterBundle, model: nn.Module) -> PeftAdapterBundle:
    """The bundle under the paths that `model` has for its layers."""
    return bundle._under_paths_of(model)


def saved_adapters(bundle: PeftAdapterBundle, model: nn.Module) -> dict[str, LoRA]:
    """The adapter of each layer, in the model's order, once all of them are known to fit it."""
    if not len(bundle):
        raise UserError("The adapter has no layers.")
    bundle = fitted(bundle, model)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, LINEAR_TYPES)}
    for path in bundle:
        wanted = (bundle[path].a.shape[1], bundle[path].b.shape[0])
        if path not in layers or features(layers[path]) != wanted:
            raise UserError(
                f"The adapter does not fit this base, which has no linear layer {path} from {wanted[0]} to {wanted[1]} "
                f"features. The adapter was made for {bundle.base_model or 'a base that it does not name'}."
            )
    entries = {path: bundle[path] for path in layers if path in bundle}
    return {path: LoRA(len(entry.a), entry.alpha, rslora=bundle.rslora) for path, entry in entries.items()}


@torch.no_grad()
def install(bundle: PeftAdapterBundle, model: nn.Module) -> None:
    bundle = fitted(bundle, model)
    for path in bundle:
        layer: Any = model.get_submodule(path)
        layer.lora_A.weight.copy_(bundle[path].a)
        layer.lora_B.weight.copy_(bundle[path].b)
