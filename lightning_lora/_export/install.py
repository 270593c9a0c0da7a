"""Putting a saved adapter into a model."""

import torch
from torch import nn

from lightning_lora._adapters.base import Adapter
from lightning_lora._export.bundle import LayerWeights, PeftAdapterBundle
from lightning_lora._models.linear import LINEAR_TYPES
from lightning_lora._models.structure import adapter_layers, plain_path
from lightning_lora._models.wrappers import paths_in
from lightning_lora.errors import UserError


def layers_for(bundle: PeftAdapterBundle, model: nn.Module) -> dict[str, LayerWeights]:
    """The bundle's layers by their paths in `model`, which may have or lack the base's multimodal wrapper."""
    paths = paths_in(model, bundle)
    return {paths[path]: layer for path, layer in bundle.layers.items()}


def saved_adapters(bundle: PeftAdapterBundle, model: nn.Module) -> dict[str, Adapter]:
    """The adapter of each layer, in the model's order. Raises UserError if one does not fit the model."""
    saved = layers_for(bundle, model)
    if not saved:
        raise UserError("The adapter has no layers.")
    linear = {path: layer for path, layer in model.named_modules() if isinstance(layer, LINEAR_TYPES)}
    for path, (adapter, tensors) in saved.items():
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if path not in linear or adapter.shapes(linear[path]) != shapes:
            raise UserError(
                f"The adapter does not fit this base, which has no linear layer {path} for the shapes {shapes}. "
                f"The adapter was made for {bundle.base_model or 'a base that it does not name'}."
            )
    return {path: saved[path].adapter for path in linear if path in saved}


@torch.no_grad()
def install(bundle: PeftAdapterBundle, model: nn.Module) -> None:
    """Copy the weights into a model that has been given its `saved_adapters`."""
    layers = adapter_layers(model)
    for path, saved in layers_for(bundle, model).items():
        for name, parameter in layers[plain_path(path)].tensors().items():
            parameter.copy_(saved.tensors[name])
